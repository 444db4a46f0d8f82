"""The kernels for a quantised matrix times a few columns, in integers.

In each step, a thread takes a pair of runs. The activations are quantised first, and stored in
those pairs. For one column each block does that for itself. Otherwise another kernel does it once.
"""

import math

from ggbench.backends.blocks import FORMATS, GROUP, RUN, BlockFormat
from ggbench.backends.cuda.decoding import ChosenRun
from ggbench.backends.cuda.products import ProductTuning, RowTeams, float_product_kernel
from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    KernelSource,
    indented,
    kernel,
    load_pack,
    row_start,
    unrolled,
    within_warp,
)
from ggbench.backends.devices import Device
from ggbench.ops.tensors import Tensor

_PAIR = "struct alignas(16) Pair { u32 levels[2][4]; float scales[2], sums[2]; };"
_PAIR_BYTES, _LANES = 48, 4  # a thread quantises so many activations
_LONGEST_SHARED_COLUMN = 16384
_ONE_COLUMN = ProductTuning(512, resident=2, height=1, unrolled_steps=4, blocks_stay=True)
_SMALL_BLOCKS = ProductTuning(BLOCK_THREADS, resident=2, height=4, unrolled_steps=1)
_LARGE_BLOCKS = _SMALL_BLOCKS._replace(height=2)  # decoding them takes more registers


def product_kernels(name: str, node: Tensor, card: Device) -> list[KernelSource]:
    weights, x = node.sources
    if not weights.dtype.is_quantised:
        return [float_product_kernel(name, node, card)]
    length, columns, *_ = x.shape
    if columns == 1 and length <= _LONGEST_SHARED_COLUMN:
        teams, threads = RowTeams(node, card, GROUP, _ONE_COLUMN), _ONE_COLUMN.threads
        quantise = _quantise(node, f"turn * {threads} + threadIdx.x", length, "0")
        prepare = [
            _PAIR,
            f"__shared__ Pair pairs[{length // GROUP}];",
            *unrolled("turn", math.ceil(length / _LANES / threads), quantise),
            "__syncthreads();",
        ]
        return [teams.kernel(name, prepare, _multiply(teams))]
    tuning = _SMALL_BLOCKS if weights.dtype.block_elements == GROUP else _LARGE_BLOCKS
    teams, first = RowTeams(node, card, GROUP, tuning), _quantising_kernel(name, node)
    own_pairs = f"const auto pairs = (const Pair*)scratch + batch * {length // GROUP * columns};"
    return [first, teams.kernel(name, [_PAIR, own_pairs], _multiply(teams), first.scratch_bytes)]


def _distance_in_pair(layout: BlockFormat) -> int:
    """Pair runs that share a scale, or else runs whose levels lie in the same bytes."""
    if layout.runs_per_scale == 2:
        return 1
    first, *others = ([bits.byte for bits in run.level] for run in layout.runs)
    return 1 + others.index(first)


def _quantising_kernel(name: str, node: Tensor) -> KernelSource:
    x, thread = node.sources[1], f"(index)blockIdx.x * {BLOCK_THREADS} + threadIdx.x"
    start_of_row = row_start(x, x.shape, f"(element / {x.shape[0]})")
    body = [
        _PAIR,
        "const auto pairs = (Pair*)scratch;",
        *_quantise(node, thread, x.elements, start_of_row),
    ]
    grid = (math.ceil(x.elements / _LANES / BLOCK_THREADS),)
    scratch_bytes = x.elements // GROUP * _PAIR_BYTES
    return kernel(f"{name}_quantise", node, grid, body, scratch_bytes=scratch_bytes)


def _quantise(node: Tensor, thread: str, count: int, start_of_row: str) -> list[str]:
    """Quantise a thread's activations. Peaks are compared as integers, so that no NaN is lost."""
    weights, x = node.sources
    distance = _distance_in_pair(FORMATS[weights.dtype])
    larger = "narrow_f32({0}) > narrow_f32(peak) ? {0} : peak"
    own_peak = f"peak = {larger.format('fabsf(widen_f32(x.lanes[lane]))')};"
    rounding = [
        "// Beside this number f32 counts in ones, so the adder rounds.",
        "const float level = fmaf(widen_f32(x.lanes[lane]), factor, 12582912.f);",
        "levels |= (narrow_f32(level) & 255) << 8 * lane;",
    ]
    store = [
        f"const index run = element / {RUN}, side = run / {distance} % 2;",
        f"Pair& pair = pairs[run / {2 * distance} * {distance} + run % {distance}];",
        "pair.levels[side][threadIdx.x % 4] = levels;",
        "if (threadIdx.x % 4 == 0) pair.scales[side] = scale, pair.sums[side] = sum;",
    ]
    return [
        f"const index wanted = {_LANES} * (index)({thread});",
        f"const index element = wanted < {count} ? wanted : 0;",
        *load_pack("x", x, f"(in1 + {start_of_row})", f"element % {x.shape[0]}", _LANES),
        "float peak = 0;",
        *unrolled("lane", _LANES, [own_peak]),
        *within_warp("peak", larger.format("other"), GROUP // _LANES),
        "const float scale = peak * (1.f / 127), factor = scale ? 1 / scale : 0;",
        "u32 levels = 0;",
        *unrolled("lane", _LANES, rounding),
        "float sum = dot4(levels, 0x01010101, 0);",
        *within_warp("sum", "sum + other", RUN // _LANES),
        "if (element == wanted) {",
        *indented(store),
        "}",
    ]


def _multiply(teams: RowTeams) -> list[str]:
    weights, x = teams.node.sources
    dtype, layout = weights.dtype, FORMATS[weights.dtype]
    distance, pairs = _distance_in_pair(layout), dtype.block_elements // GROUP
    each_row = [
        f"const u8* block = rows[r] + offset + turn * {dtype.size_bytes(teams.members * GROUP)};",
        "float scales[2];",
    ]
    for side in range(2):
        runs = [run for n, run in enumerate(layout.runs) if n // distance % 2 == side]
        chosen = ChosenRun(weights, runs, "pair")
        each_row += chosen.load_levels(f"levels{side}", "0", RUN)
        each_row.append(f"scales[{side}] = {chosen.scale};")
    if layout.minimum_byte is not None:
        each_row.append(f"const float minimum = {chosen.minimum};")
    dots = [f"dots[{s}] = dot4(levels{s}[n], x[c].levels[{s}][n], dots[{s}]);" for s in range(2)]
    each_column = ["int dots[2] = {};", *unrolled("n", RUN // 4, dots), *_add_scaled(layout)]
    own = f"x[c] = (pairs + member)[c * {x.shape[0] // GROUP} + turn * {teams.members}];"
    return [
        f"const u32 offset = member / {pairs} * {dtype.block_bytes}, pair = member % {pairs};",
        f"Pair x[{teams.columns}];",
        *unrolled("c", teams.columns, [own]),
        *unrolled("r", teams.tuning.height, each_row + unrolled("c", teams.columns, each_column)),
    ]


def _add_scaled(layout: BlockFormat) -> list[str]:
    """Add the two runs' `dots` to the total. Runs that share their scales are added first."""

    def add(side: int, dot: str, sum_of_levels: str) -> str:
        centred = f"fmaf({sum_of_levels}, -{layout.zero}, {dot})" if layout.zero else dot
        value = f"scales[{side}] * {centred}"
        if layout.minimum_byte is not None:
            value = f"fmaf(-minimum, {sum_of_levels}, {value})"
        return f"total[r][c] = fmaf({value}, x[c].scales[{side}], total[r][c]);"

    if layout.runs_per_scale == 2:
        return [add(0, "(dots[0] + dots[1])", "x[c].sums[0] + x[c].sums[1]")]
    return [add(side, f"dots[{side}]", f"x[c].sums[{side}]") for side in range(2)]
