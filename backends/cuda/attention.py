"""The kernels for attention of a few queries.

A block of the first reads a stretch of one head's cache, once for several rows. A row is one query
of one head, and a team of a warp's threads shares each token. The second merges the stretches.
"""

import math
from dataclasses import replace

from ggbench.backends.cuda.quantising import decoded_pack
from ggbench.backends.cuda.source import (
    WARP_THREADS,
    KernelSource,
    device_function,
    float_literal,
    indented,
    kernel,
    load_pack,
    thread_kernel,
    unrolled,
    wanted_blocks,
    within_warp,
)
from ggbench.backends.devices import Device
from ggbench.backends.lowering import LOWEST_LOGIT, SHARE_OF_LOGIT
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.tensors import Tensor

_THREADS = 128
_SHORTEST_STRETCH, _LONGEST_STRETCH = 64, 1024  # tokens
_MOST_ROWS, _MOST_SUMS = 8, 64  # in a thread's registers
# A row's partial result has its largest logit and the sum of its shares, and then its values.
_TOP, _TOTAL, _VALUES = 0, 1, 2


def attention_kernels(name: str, node: Tensor, card: Device) -> list[KernelSource]:
    attention = _AttentionKernels(name, node, card)
    return [attention.stretches(), attention.merge()]


class _AttentionKernels:
    def __init__(self, name: str, node: Tensor, card: Device) -> None:
        assert isinstance(node.op, FlashAttn)
        self.name, self.node, self.scale = name, node, node.op.scale
        self.size, self.heads, queries, _ = node.shape
        _, self.context, self.kv_heads, _ = node.sources[1].shape
        self.group = self.heads // self.kv_heads
        self.lanes = 1 if self.size % 8 else 8
        self.team = min(WARP_THREADS, 1 << (self.size // self.lanes - 1).bit_length())
        self.teams, self.packs = _THREADS // self.team, -(-self.size // (self.team * self.lanes))
        self.all_rows = self.group * queries
        most_rows = min(_MOST_ROWS, _MOST_SUMS // (self.packs * self.lanes))
        self.passes = math.ceil(self.all_rows / most_rows)
        self.rows = math.ceil(self.all_rows / self.passes)
        wanted = self.context * self.kv_heads * self.passes // wanted_blocks(card)
        limited = min(_LONGEST_STRETCH, max(_SHORTEST_STRETCH, wanted))
        self.stretch = math.ceil(limited / self.teams) * self.teams
        self.count, self.pitch = math.ceil(self.context / self.stretch), _VALUES + self.size
        self.scratch_bytes = 4 * self.all_rows * self.kv_heads * self.count * self.pitch

    def stretches(self) -> KernelSource:
        _, k, v, *_ = self.node.sources
        body = [
            f"const int team = threadIdx.x / {self.team}, member = threadIdx.x % {self.team};",
            f"const index first = (index)blockIdx.x * {self.stretch};",
            f"in1 += (index)blockIdx.y * {k.steps[2]}, in2 += (index)blockIdx.y * {v.steps[2]};",
            "float* const shared = dynamic_shared();",
            f"float held[{self.rows}][{self.packs}][{self.lanes}] = {{}};",
            *self._logits(),
            "__syncthreads();",
            *self._soften(),
            "__syncthreads();",
            *self._weighted_values(),
            "__syncthreads();",
            *self._add_teams(),
        ]
        words = self.rows * max(self.stretch, self.teams * self.size)
        share = device_function(f"{self.name}_share", SHARE_OF_LOGIT, 2)
        grid = self.count, self.kv_heads, self.passes
        made = kernel(self.name, self.node, grid, body, share, _THREADS, self.scratch_bytes)
        return replace(made, shared_bytes=4 * words)

    def merge(self) -> KernelSource:
        """Generate a kernel with a thread for each element of the result."""
        name, each = f"{self.name}_merge", f"for (index n = 0; n < {self.count}; ++n) {{"
        own = f"const float* own = partials + (i64)n * {self.pitch};"
        body = [
            f"const float* partials = scratch + (i64)(thread / {self.size}) * "
            f"{self.count * self.pitch};",
            f"float top = {float_literal(LOWEST_LOGIT)}, total = 0, value = 0;",
            each,
            *indented([own, f"top = fmaxf(top, own[{_TOP}]);"]),
            "}",
            each,
            f"    {own}",
            f"    const float weight = {name}_share(own[{_TOP}], top);",
            f"    total = fmaf(weight, own[{_TOTAL}], total);",
            f"    value = fmaf(weight, own[{_VALUES} + thread % {self.size}], value);",
            "}",
            "out[thread] = narrow_f32(value / total);",
        ]
        share = device_function(f"{name}_share", SHARE_OF_LOGIT, 2)
        return thread_kernel(name, self.node, self.node.elements, body, share, self.scratch_bytes)

    def _logits(self) -> list[str]:
        q = self.node.sources[0]
        row = f"(in0 + query * {q.strides[1]} + head * {q.strides[2]})"
        hold = unrolled("lane", self.lanes, ["held[r][pack][lane] = widen_f32(x.lanes[lane]);"])
        load_query = self._each_pack([*load_pack("x", q, row, "column", self.lanes), *hold])
        finish = [
            *(within_warp("dots[r]", "dots[r] + other", self.team) if self.team > 1 else []),
            f"if (!member) shared[r * {self.stretch} + token] = dots[r];",
        ]
        each_token = [
            f"float dots[{self.rows}] = {{}};",
            *self._each_element(1, "dots[r] = fmaf(element, held[r][pack][lane], dots[r]);"),
            *unrolled("r", self.rows, finish),
        ]
        queries = unrolled("r", self.rows, [*self._place(), *load_query])
        return [*queries, *self._each_token(each_token)]

    def _soften(self) -> list[str]:
        """Turn the logits into shares, with a warp for each row."""
        logit = f"shares[token] * {float_literal(self.scale)}"
        for mask in self.node.sources[3:]:
            place = f"query * {mask.strides[1]} + (first + token) * {mask.strides[0]}"
            logit += f" + widen_{mask.dtype}(in3[{place}])"
        each = (
            f"for (int token = threadIdx.x % {WARP_THREADS}; token < {self.stretch}; "
            f"token += {WARP_THREADS}) {{"
        )
        row = [
            *self._place(),
            f"float* const shares = shared + r * {self.stretch};",
            f"float top = {float_literal(LOWEST_LOGIT)}, total = 0;",
            each,
            f"    const bool is_inside = first + token < {self.context};",
            f"    shares[token] = is_inside ? {logit} : {float_literal(-math.inf)};",
            "    top = fmaxf(top, shares[token]);",
            "}",
            *within_warp("top", "fmaxf(top, other)", WARP_THREADS),
            each,
            f"    shares[token] = {self.name}_share(shares[token], top);",
            "    total += shares[token];",
            "}",
            *within_warp("total", "total + other", WARP_THREADS),
            f"if (threadIdx.x % {WARP_THREADS} == 0 && is_own) {{",
            f"    {self._partial}[{_TOP}] = top;",
            f"    {self._partial}[{_TOTAL}] = total;",
            "}",
        ]
        warps = _THREADS // WARP_THREADS
        head = f"for (int r = threadIdx.x / {WARP_THREADS}; r < {self.rows}; r += {warps}) {{"
        return [head, *indented(row), "}"]

    def _weighted_values(self) -> list[str]:
        share, total = f"shared[r * {self.stretch} + token]", "held[r][pack][lane]"
        clear = self._each_pack(unrolled("lane", self.lanes, [f"{total} = 0;"]))
        add = self._each_element(2, f"{total} = fmaf(element, {share}, {total});")
        return [*unrolled("r", self.rows, clear), *self._each_token(add)]

    def _add_teams(self) -> list[str]:
        words = self.rows * self.size
        place = f"team * {words} + r * {self.size} + column + lane"
        offer = unrolled("lane", self.lanes, [f"shared[{place}] = held[r][pack][lane];"])
        add = [
            f"const int r = n / {self.size};",
            *self._place(),
            "float sum = 0;",
            *unrolled("other", self.teams, [f"sum += shared[other * {words} + n];"]),
            f"if (is_own) {self._partial}[{_VALUES} + n % {self.size}] = sum;",
        ]
        return [
            *unrolled("r", self.rows, self._each_pack(offer)),
            "__syncthreads();",
            f"for (int n = threadIdx.x; n < {words}; n += {_THREADS}) {{",
            *indented(add),
            "}",
        ]

    def _place(self) -> list[str]:
        """Find the query and the head of the row `r`. The last pass may repeat a row."""
        return [
            f"const bool is_own = blockIdx.z * {self.rows} + r < {self.all_rows};",
            f"const index row = is_own ? blockIdx.z * {self.rows} + r : {self.all_rows - 1};",
            f"const index query = row / {self.group};",
            f"const index head = (index)blockIdx.y * {self.group} + row % {self.group};",
        ]

    @property
    def _partial(self) -> str:
        row = f"(i64)(query * {self.heads} + head)"
        return f"(scratch + ({row} * {self.count} + blockIdx.x) * {self.pitch})"

    def _each_token(self, body: list[str]) -> list[str]:
        last = self.context - 1
        return [
            "#pragma unroll 4",
            f"for (int token = team; token < {self.stretch}; token += {self.teams}) {{",
            "    // The last token stands in for those past the end, which get no share.",
            f"    const index inside = first + token < {last} ? first + token : {last};",
            *indented(body),
            "}",
        ]

    def _each_element(self, operand: int, statement: str) -> list[str]:
        """Run a statement for each row and each `element` that a thread has of a token."""
        cache = self.node.sources[operand]
        row = f"(in{operand} + inside * {cache.steps[1]})"
        if cache.dtype.is_quantised:
            lines, value = decoded_pack(cache.dtype, row)
        else:
            lines = load_pack("x", cache, row, "column", self.lanes)
            value = f"widen_{cache.dtype}(x.lanes[lane])"
        each_lane = [f"const float element = {value};", *unrolled("r", self.rows, [statement])]
        return self._each_pack([*lines, *unrolled("lane", self.lanes, each_lane)])

    def _each_pack(self, body: list[str]) -> list[str]:
        start = [
            f"const int column = (pack * {self.team} + member) * {self.lanes};",
            f"if (column >= {self.size}) continue;",
        ]
        return unrolled("pack", self.packs, [*start, *body])
