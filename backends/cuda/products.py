"""The kernel for a matrix times a few columns. A team of threads shares some rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    WARP_THREADS,
    KernelSource,
    indented,
    kernel,
    load_pack,
    pack_lanes,
    power_of_two_from,
    unrolled,
    wanted_threads,
)
from ggbench.backends.devices import Device
from ggbench.ops.tensors import Tensor


class ProductTuning(NamedTuple):
    """How a product fills a card. The values were chosen on an H100."""

    threads: int  # of a block
    resident: int  # blocks on a multiprocessor
    height: int  # a team's rows, which share the loads of the activations
    unrolled_steps: int
    blocks_stay: bool = False  # for more rows, because starting a block is costly


_ONE_COLUMN = ProductTuning(BLOCK_THREADS, resident=4, height=1, unrolled_steps=8)
_MORE_COLUMNS = ProductTuning(BLOCK_THREADS, resident=2, height=4, unrolled_steps=1)


def float_product_kernel(name: str, node: Tensor, card: Device) -> KernelSource:
    (weights, x), columns = node.sources, node.shape[1]
    lanes = pack_lanes([weights], weights.shape[0])
    tuning = _ONE_COLUMN if columns == 1 else _MORE_COLUMNS
    teams = RowTeams(node, card, lanes, tuning)
    one_column = load_pack("own", x, f"(in1 + (index)c * {x.strides[1]})", "column", lanes)
    weight, activation = f"widen_{weights.dtype}(w.lanes[lane])", "widen_f32(x[c].lanes[lane])"
    add = f"total[r][c] = fmaf({weight}, {activation}, total[r][c]);"
    each_row = [
        *load_pack("w", weights, "rows[r]", "column", lanes),
        *unrolled("c", columns, unrolled("lane", lanes, [add])),
    ]
    step = [
        f"const i64 column = turn * {teams.members * lanes} + member * {lanes};",
        f"Pack<u32, {lanes}> x[{columns}];",
        *unrolled("c", columns, [*one_column, "x[c] = own;"]),
        *unrolled("r", tuning.height, each_row),
    ]
    return teams.kernel(name, [], step)


class RowTeams:
    """Shares out the rows of a product. In each step, a thread takes `lanes` weights of a row.

    A team is a warp. It is smaller for short rows, and larger if the rows are too few for the card.
    """

    def __init__(self, node: Tensor, card: Device, lanes: int, tuning: ProductTuning) -> None:
        self.node, self.tuning = node, tuning
        self.rows, self.columns, *_ = node.shape
        self.steps, self.batches = node.sources[0].shape[0] // lanes, math.prod(node.shape[2:])
        resident_threads = wanted_threads(card, tuning.threads * tuning.resident)
        teams = math.ceil(self.rows / tuning.height) * self.batches
        # Where a block is costly to start, half as many blocks are better.
        busy_threads = resident_threads // 2 if tuning.blocks_stay else resident_threads
        wanted = power_of_two_from(max(WARP_THREADS, busy_threads // teams))
        self.members = min(tuning.threads, wanted, power_of_two_from(self.steps))
        self.block_rows = tuning.threads // self.members * tuning.height
        tiles = math.ceil(self.rows / self.block_rows)
        waves = math.ceil(tiles * self.batches * tuning.threads / resident_threads)
        self.laps = min(tiles, waves) if tuning.blocks_stay and self.members <= WARP_THREADS else 1
        self.blocks = math.ceil(tiles / self.laps)  # of one batch

    def kernel(
        self, name: str, prepare: Sequence[str], step: Sequence[str], scratch_bytes: int = 0
    ) -> KernelSource:
        """`step` adds a `member`'s products in one `turn` to `total[r][c]`, from `rows[r]`."""
        tuning, (turns, rest) = self.tuning, divmod(self.steps, self.members)
        to_row = [
            "// The last row stands in for those past the end.",
            f"const index row = first + r < {self.rows} ? first + r : {self.rows - 1};",
            f"rows[r] = in0 + row * {self.node.sources[0].steps[1]};",
        ]
        lap = [
            f"const index tile = lap * {self.blocks} + blockIdx.x % {self.blocks};",
            f"const index first = tile * {self.block_rows} + team * {tuning.height};",
            f"decltype(in0) rows[{tuning.height}];",
            *unrolled("r", tuning.height, to_row),
            f"float total[{tuning.height}][{self.columns}] = {{}};",
            "const auto step = [&](const i64 turn) {",
            *indented(step),
            "};",
            f"#pragma unroll {tuning.unrolled_steps}",
            f"for (index turn = 0; turn < {turns}; ++turn) step(turn);",
            *([f"if (member < {rest}) step({turns});"] if rest else []),
            *self._add_and_store(),
        ]
        body = [
            f"const u32 team = threadIdx.x / {self.members};",
            f"const u32 member = threadIdx.x % {self.members};",
            f"const index batch = blockIdx.x / {self.blocks};",
            *self._to_batch(),
            *prepare,
            "#pragma unroll 1",
            f"for (index lap = 0; lap < {self.laps}; ++lap) {{",
            *indented(lap),
            "}",
        ]
        grid = (self.blocks * self.batches,)
        return kernel(
            name, self.node, grid, body, "", tuning.threads, scratch_bytes, tuning.resident
        )

    def _to_batch(self) -> list[str]:
        """Move the three pointers to the product that the variable `batch` names."""
        (weights, x), across = self.node.sources, self.node.shape[2]
        lines = [f"out += batch * {self.rows * self.columns};"]
        for axis, number in ((2, f"batch % {across}"), (3, f"batch / {across}")):
            if x.shape[axis] > 1:
                group = x.shape[axis] // weights.shape[axis]
                lines.append(f"in0 += {number} / {group} * {weights.steps[axis]};")
                lines.append(f"in1 += {number} * {x.strides[axis]};")
        return lines

    def _add_and_store(self) -> list[str]:
        height, rows, columns = self.tuning.height, self.rows, self.columns
        count, width = height * power_of_two_from(columns), min(self.members, WARP_THREADS)
        gather = f"sums[c * {height} + r] = total[r][c];"
        other_warp = f"sums[0] += offered[threadIdx.x + (warp + 1) * {WARP_THREADS}];"
        across_warps = [
            f"__shared__ float offered[{self.tuning.threads}];",
            "offered[threadIdx.x] = sums[0];",
            "__syncthreads();",
            f"if (member >= {WARP_THREADS}) return;",
            *unrolled("warp", self.members // WARP_THREADS - 1, [other_warp]),
        ]
        store = [
            f"const int number = member * {count} / {width} + n;",
            f"const int c = number / {height}, r = number % {height};",
            f"if (member % {max(1, width // count)} == 0 && c < {columns} && first + r < {rows})",
            f"    out[(index)c * {rows} + first + r] = narrow_f32(sums[n]);",
        ]
        return [
            f"float sums[{count}] = {{}};",
            *unrolled("r", height, unrolled("c", columns, [gather])),
            f"spread_sums<{count}, {width}>(sums);",
            *(across_warps if self.members > WARP_THREADS else []),
            *unrolled("n", max(1, count // width), store),
        ]
