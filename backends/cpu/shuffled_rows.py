"""The kernel for a large view that moves short rows whole, as swapping heads and tokens does.

In the result's order such reads would be scattered. So a unit takes a few rows that are neighbours
in the result, and the next unit takes those that follow them in the source.
"""

import math

from ggbench.backends.cpu.code import Index
from ggbench.backends.cpu.elements import Elements
from ggbench.backends.cpu.kernel import Kernel, Memory, Units
from ggbench.backends.cpu.pieces import fills_lines, pieces
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.loops import copied_axes

_AHEAD_BYTES = 256
_ROW_BYTES = range(32, 4096)  # shorter rows share vectors, and longer ones are no longer scattered


def shuffles_rows(kernel: Kernel) -> bool:
    row, *others = copied_axes(kernel.node)
    is_short = kernel.node.dtype.size_bytes(row.length) in _ROW_BYTES
    return kernel.streams and row.source_stride == 1 and len(others) > 1 and is_short


def shuffled_rows_kernel(kernel: Kernel) -> Units:
    code, dtype, (row, written, *rest) = kernel.code, kernel.node.dtype, copied_axes(kernel.node)
    read, *others = sorted(rest, key=lambda axis: axis.source_stride)
    row_bytes, is_aligned = dtype.size_bytes(row.length), fills_lines(dtype, row.length)
    together = min(written.length, math.ceil(kernel.target.prefers.written_run_bytes / row_bytes))
    runs = math.ceil(written.length / together)
    buffer = kernel.scratch(together * row.length, dtype.itemsize)
    compute = Elements(kernel)
    with code.count(kernel.begin, kernel.end) as unit:
        first, number = unit // read.length % runs * together, unit // (read.length * runs)
        source = first * written.source_stride + unit % read.length * read.source_stride
        target = first * row.length + unit % read.length * read.result_stride
        for axis in others:
            source += number % axis.length * axis.source_stride
            target += number % axis.length * axis.result_stride
            number //= axis.length
        count = (code.index(written.length) - first).at_most(together)
        with code.count(0, count) as n:
            origin = kernel.sources[0] + (source + n * written.source_stride)
            destination = (kernel.result + target if is_aligned else buffer) + n * row.length
            for piece in pieces(kernel, row.length):
                piece.prefetch(origin, max(row_bytes, _AHEAD_BYTES))
                place = destination + piece.column
                write = place.stream if is_aligned else place.store
                write(compute([(origin + piece.column).load(piece.count)]))
        if not is_aligned:
            _write_out(kernel, buffer + target * -1, target, target + count * row.length)
    return Units(read.length * runs * math.prod(axis.length for axis in others))


def _write_out(kernel: Kernel, buffer: Memory, start: Index, stop: Index) -> None:
    """Copy `buffer`, which is indexed as the result is, to the result. Whole lines are streamed."""
    line, cursor = CACHE_LINE_BYTES // buffer.itemsize, kernel.code.variable(start)
    aligned = start.rounded_up(line).at_most(stop)
    for until, count in ((aligned, 4), (aligned, 1), (stop, line), (stop, 4), (stop, 1)):
        with kernel.code.advance(cursor, until, count) as position:
            place = kernel.result + position
            (place.stream if count == line else place.store)((buffer + position).load(count))
