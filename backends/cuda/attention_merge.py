"""The results of attention over stretches of the cache, and the kernel that merges them."""

import math
from dataclasses import dataclass

from ggbench.backends.cuda.source import (
    WARP_THREADS,
    KernelSource,
    device_function,
    float_literal,
    indented,
    kernel,
    unrolled,
    within_warp,
)
from ggbench.backends.lowering import LOWEST_LOGIT, SHARE_OF_LOGIT
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.tensors import Tensor

# A row's partial result has its largest logit and the sum of its shares, and then its values.
TOP, TOTAL, VALUES = 0, 1, 4
_WARPS = 8


def rows_per_cache_head(node: Tensor) -> int:
    """A row is one query of one head."""
    _, heads, queries, _ = node.shape
    return heads // node.sources[1].shape[2] * queries


def logit(node: Tensor, dot: str, stored_bias: str, token: str) -> str:
    """Write a token's logit, with its bias if there is a mask. Past the cache's end it is -inf."""
    assert isinstance(node.op, FlashAttn)
    value = f"{dot} * {float_literal(node.op.scale)}"
    for mask in node.sources[3:]:
        value += f" + widen_{mask.dtype}({stored_bias})"
    return f"{token} < {node.sources[1].shape[1]} ? {value} : {float_literal(-math.inf)}"


@dataclass(frozen=True)
class Partials:
    """The scratch, which holds a partial result for each row and each of `count` stretches."""

    node: Tensor
    count: int

    @property
    def size(self) -> int:
        return self.node.shape[0]

    @property
    def pitch(self) -> int:
        return VALUES + self.size

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.node.elements // self.size * self.count * self.pitch

    def find_row(self, number: str, cache_head: str) -> list[str]:
        """Define the `query` and `head` of a row. Past the end, the last row repeats."""
        rows = rows_per_cache_head(self.node)
        group = rows // self.node.shape[2]
        return [
            f"const bool is_own = {number} < {rows};",
            f"const index row = is_own ? {number} : {rows - 1};",
            f"const index query = row / {group}, head = {cache_head} * {group} + row % {group};",
        ]

    def of(self, stretch: str) -> str:
        """Write a pointer to the partial result of the variables `query` and `head`."""
        row = f"(i64)(query * {self.node.shape[1]} + head)"
        return f"(scratch + ({row} * {self.count} + {stretch}) * {self.pitch})"

    def merge(self, name: str) -> KernelSource:
        """Generate a kernel with a warp for each pack of the result. It shares the stretches."""
        lanes = 1 if self.size % 4 else 4
        turns = math.ceil(self.count / WARP_THREADS)

        def each_stretch(body: list[str]) -> list[str]:
            start = [
                f"const index wanted = turn * {WARP_THREADS} + member;",
                f"const bool is_inside = wanted < {self.count};",
                f"const float* own = partials + (i64)(is_inside ? wanted : 0) * {self.pitch};",
            ]
            head = f"for (index turn = 0; turn < {turns}; ++turn) {{"
            return ["#pragma unroll 8", head, *indented([*start, *body]), "}"]

        add = [
            f"const float weight = {name}_share(own[{TOP}], top) * is_inside;",
            f"Pack<float, {lanes}> part;",
            f"part.load(own + {VALUES} + element % {self.size});",
            f"total = fmaf(weight, own[{TOTAL}], total);",
            *unrolled("lane", lanes, ["sums[lane] = fmaf(weight, part.lanes[lane], sums[lane]);"]),
        ]
        sharers = WARP_THREADS // lanes
        body = [
            f"const index warp = (index)blockIdx.x * {_WARPS} + threadIdx.x / {WARP_THREADS};",
            f"const index element = warp * {lanes};",
            f"if (element >= {self.node.elements}) return;",
            f"const int member = threadIdx.x % {WARP_THREADS};",
            f"const float* partials = scratch + (i64)(element / {self.size}) * "
            f"{self.count * self.pitch};",
            f"float top = {float_literal(LOWEST_LOGIT)}, total = 0, sums[{lanes}] = {{}};",
            *each_stretch([f"top = fmaxf(top, own[{TOP}]);"]),
            *each_stretch(add),
            "// The threads agree on the largest logit only now, so that no load waits for that.",
            "const float own_top = top;",
            *within_warp("top", "fmaxf(top, other)", WARP_THREADS),
            f"const float weight = {name}_share(own_top, top);",
            "total *= weight;",
            *unrolled("lane", lanes, ["sums[lane] *= weight;"]),
            *within_warp("total", "total + other", WARP_THREADS),
            f"spread_sums<{lanes}, {WARP_THREADS}>(sums);",
            f"if (member % {sharers}) return;",
            f"out[element + member / {sharers}] = narrow_f32(sums[0] / total);",
        ]
        share = device_function(f"{name}_share", SHARE_OF_LOGIT, 2)
        grid, threads = (math.ceil(self.node.elements / lanes / _WARPS),), _WARPS * WARP_THREADS
        return kernel(name, self.node, grid, body, share, threads, self.scratch_bytes, resident=1)
