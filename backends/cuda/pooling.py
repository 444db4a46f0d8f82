"""The kernel for pools, with the window's size as constants.

Small windows over aligned rows are done several to a thread, from 16-byte loads. A wide window is
shared by a warp, so that its reads are coalesced. Any other is done by one thread.
"""

import math

from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    WARP_THREADS,
    KernelSource,
    float_literal,
    indented,
    kernel,
    load_pack,
    pack_lanes,
    store_pack,
    thread_kernel,
    unrolled,
    within_warp,
)
from ggbench.ops.definitions.pooling import Pool, Window
from ggbench.ops.tensors import Tensor

_TAPS_PER_THREAD = 12
_MAX_UNROLLED_TAPS = 8  # along one axis


def pool_kernel(name: str, node: Tensor) -> KernelSource:
    op, (source,) = node.op, node.sources
    assert isinstance(op, Pool)
    window, lanes = op.columns, pack_lanes([source], source.shape[0])
    is_small = max(window.kernel, window.stride, window.padding) <= _MAX_UNROLLED_TAPS
    if lanes > 1 and window.stride % 2:
        lanes = 4  # so that a thread's results are 16 bytes
    # Packs of results that are not aligned are slow to write, but overlapping windows gain more.
    gains = node.shape[0] % 4 == 0 or window.kernel > window.stride
    if source.strides[0] == 1 and lanes > 1 and is_small and gains:
        return _packed(name, node, op, lanes)
    is_wide = source.strides[0] == 1 and min(window.kernel, source.shape[0]) >= WARP_THREADS
    return _each_alone(name, node, op, WARP_THREADS if is_wide else 1)


def _each_alone(name: str, node: Tensor, op: Pool, team: int) -> KernelSource:
    (source,) = node.sources
    tap = [
        f"const index at = (index)r * {source.strides[1]} + (index)c * {source.strides[0]};",
        f"const float other = widen_{source.dtype}(plane[at]);",
        f"total = {_combined(op, 'total')};",
    ]
    across = _taps("c", "column", op.columns, source.shape[0], tap, team)
    result = [
        *_place(node, "number", node.shape[0]),
        f"float total = {float_literal(op.start)};",
        *_taps("r", "row", op.rows, source.shape[1], across),
        *(within_warp("total", _combined(op, "total"), team) if team > 1 else []),
        f"results[turn] = {_result(node, op, 'total', 'column')};",
    ]
    # Small windows go several to a thread, so that enough of their loads are under way at once.
    turns = max(1, _TAPS_PER_THREAD // (op.columns.kernel * op.rows.kernel))
    teams, last = BLOCK_THREADS // team, node.elements - 1
    wanted = f"const index wanted = first + turn * {teams};"
    store = f"if (wanted <= {last}) out[wanted] = narrow_f32(results[turn]);"
    body = [
        f"const index first = (index)blockIdx.x * {teams * turns} + threadIdx.x / {team};",
        f"float results[{turns}];",
        *unrolled(
            "turn",
            turns,
            [wanted, f"const index number = wanted < {last} ? wanted : {last};", *result],
        ),
        f"if (threadIdx.x % {team}) return;",
        *unrolled("turn", turns, [wanted, store]),
    ]
    return kernel(name, node, (math.ceil(node.elements / (teams * turns)),), body)


def _packed(name: str, node: Tensor, op: Pool, lanes: int) -> KernelSource:
    """Generate a kernel that loads packs, each wholly inside its row or wholly in the padding."""
    (source,), window, width = node.sources, op.columns, node.shape[0]
    results = max(4, lanes // math.gcd(lanes, window.stride))
    span = (results - 1) * window.stride + window.kernel
    before = math.ceil(window.padding / lanes) * lanes
    skipped, packs = before - window.padding, math.ceil((before - window.padding + span) / lanes)
    down = f"columns[pack * {lanes} + lane]"
    fold = [f"const float other = widen_{source.dtype}(x.lanes[lane]);"]
    load = [
        f"const index c = column * {results * window.stride} - {before} + pack * {lanes};",
        f"if (c < 0 || c >= {source.shape[0]}) continue;",
        *load_pack("x", source, f"plane + (index)r * {source.strides[1]}", "c", lanes),
        *unrolled("lane", lanes, [*fold, f"{down} = {_combined(op, down)};"]),
    ]
    start = f"{skipped} + lane * {window.stride}"
    tap = [
        f"const float other = columns[{start} + 1 + tap];",
        f"totals[lane] = {_combined(op, 'totals[lane]')};",
    ]
    value = _result(node, op, "totals[lane]", "first + lane")
    scalar_store = f"if (first + lane < {width}) out[first + lane] = narrow_f32({value});"
    body = [
        *_place(node, "thread", math.ceil(width / results)),
        f"float columns[{packs * lanes}], totals[{results}];",
        *unrolled("n", packs * lanes, [f"columns[n] = {float_literal(_nothing(op))};"]),
        *_taps("r", "row", op.rows, source.shape[1], unrolled("pack", packs, load)),
        *unrolled(
            "lane",
            results,
            [f"totals[lane] = columns[{start}];", *unrolled("tap", window.kernel - 1, tap)],
        ),
        f"const index first = column * {results};",
        f"out += line * {width};",
        *(
            unrolled("lane", results, [scalar_store])
            if width % results
            else store_pack(node, "out + first", results, value)
        ),
    ]
    return thread_kernel(name, node, node.elements // width * math.ceil(width / results), body)


def _place(node: Tensor, number: str, per_row: int) -> list[str]:
    """Find a result's `column` and `row`, and point to the `plane` that it pools."""
    (_, height, depth, _), strides = node.shape, node.sources[0].strides
    return [
        f"const index column = {number} % {per_row}, line = {number} / {per_row};",
        f"const index row = line % {height}, z = line / {height};",
        f"const auto plane = in0 + z % {depth} * {strides[2]} + z / {depth} * {strides[3]};",
    ]


def _nothing(op: Pool) -> float:
    """The value that leaves a pooled result unchanged. The compiler drops an addition of -0."""
    return -0.0 if op.mode == "avg" else op.start


def _combined(op: Pool, total: str) -> str:
    if op.mode == "avg":
        return f"{total} + other"
    return f"other > {total} || other != other ? other : {total}"


def _result(node: Tensor, op: Pool, total: str, column: str) -> str:
    window = op.columns
    if op.mode == "max":
        return total
    if not (op.is_1d and window.padding):
        count = window.kernel * op.rows.kernel
        if count.bit_count() == 1:  # so the reciprocal is exact
            return f"{total} * {float_literal(1 / count)}"
        return f"{total} / {float_literal(count)}"
    left = f"(i64)({column}) * {window.stride} - {window.padding}"
    return f"{total} / in_bounds({left}, {window.kernel}, {node.sources[0].shape[0]})"


def _taps(
    position: str, output: str, window: Window, length: int, body: list[str], team: int = 1
) -> list[str]:
    """Runs `body` at each `position` of the window that is not padding. A team takes turns."""
    kind = "index" if length + 2 * window.padding <= 2**30 else "i64"
    start = f"{position}_start"
    lines = [f"const {kind} {start} = ({kind}){output} * {window.stride} - {window.padding};"]
    if window.kernel <= _MAX_UNROLLED_TAPS:
        lines += [
            "#pragma unroll",
            f"for (int {position}_tap = 0; {position}_tap < {window.kernel}; ++{position}_tap) {{",
            f"    const {kind} {position} = {start} + {position}_tap;",
        ]
        if window.padding:
            lines.append(f"    if ({position} < 0 || {position} >= {length}) continue;")
    else:
        lines.append(
            f"for ({kind} {position} = ({start} < 0 ? 0 : {start}) + threadIdx.x % {team}; "
            f"{position} < {start} + {window.kernel} && {position} < {length}; "
            f"{position} += {team}) {{"
        )
    return [*lines, *indented(body), "}"]
