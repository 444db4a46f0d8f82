"""The kernel for a pool of rows too short to fill vectors.

Several rows are loaded at once, and one shuffle gives a tap of all their windows. The unit of work
is a plane, which for a 1-D pool is one row.
"""

from functools import reduce
from itertools import product

from llvmlite import ir

from ggbench.backends.cpu.code import Index, Value, resized, shuffle
from ggbench.backends.cpu.kernel import Kernel, Units, padded_length
from ggbench.backends.cpu.pieces import Piece
from ggbench.backends.cpu.pool_arithmetic import Pooler
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.definitions.pooling import Pool, Window
from ggbench.ops.tensors import Tensor

_MAX_WIDTH, _MAX_TAPS, _MAX_AREA = 24, 8, 9  # beyond these the usual kernel is as quick
_MAX_LANES = 32
_MAX_BANDS = 16  # each has code of its own, so more would compile slowly
_ALIGNED_PLANES = CACHE_LINE_BYTES // 4  # so many planes of f32 fill whole lines
_BATCH_RESULTS, _AHEAD_BYTES = 256, 2048


def has_short_rows(op: Pool, x: Tensor) -> bool:
    width, columns, rows = x.shape[0], op.columns, op.rows
    is_short = max(width, columns.outputs(width)) <= _MAX_WIDTH and columns.kernel <= _MAX_TAPS
    window_fits = columns.kernel * rows.kernel <= _MAX_AREA and width * rows.kernel <= _MAX_LANES
    if not (x.is_contiguous and is_short and window_fits and rows.padding < rows.kernel):
        return False
    planes = _Planes(op, x)
    return planes.result_rows <= _MAX_BANDS * planes.rows_per_band


def short_pool_kernel(kernel: Kernel, op: Pool) -> Units:
    code, planes = kernel.code, _Planes(op, kernel.node.sources[0])
    results = planes.result_rows * planes.result_width
    together = _MAX_LANES // padded_length(max(planes.height * planes.width, results))
    batch = _ALIGNED_PLANES * max(2, _BATCH_RESULTS // (_ALIGNED_PLANES * results))
    with kernel.staged(results, batch, margin=_MAX_LANES) as (result, first, stop):
        cursor = code.variable(first)
        for count in sorted({max(1, together), 1}, reverse=True):
            with code.advance(cursor, stop, count) as plane:
                for band in planes.bands(count):
                    place = result + (plane * results + band.start * planes.result_width)
                    # What follows overwrites the spare lanes.
                    place.store(planes.pooled(kernel, plane, band))
    return Units(kernel.node.elements // results, granule=_ALIGNED_PLANES)


class _Planes:
    """A band is a range of result rows, which are counted on through the following planes."""

    def __init__(self, op: Pool, x: Tensor) -> None:
        self.op, self.width, self.height = op, x.shape[0], 1 if op.is_1d else x.shape[1]
        self.result_width = op.columns.outputs(self.width)
        self.result_rows = op.rows.outputs(self.height)
        loadable = (_MAX_LANES // self.width - op.rows.kernel) // op.rows.stride + 1
        self.rows_per_band = min(loadable, _MAX_LANES // self.result_width)

    def bands(self, planes: int) -> list[range]:
        rows = range(planes * self.result_rows)
        step = len(rows) if planes > 1 else self.rows_per_band
        return [rows[first : first + step] for first in rows[::step]]

    def pooled(self, kernel: Kernel, plane: Index, band: range) -> Value:
        code, pooler, op = kernel.code, Pooler(kernel), self.op
        windows = [self._window(row, n) for row, n in product(band, range(self.result_width))]
        used = [place for window in windows for place in window if place is not None] or [0]
        first, stop = min(used) // self.width, max(used) // self.width + 1
        piece = Piece(
            kernel, (plane * self.height + first) * self.width, (stop - first) * self.width
        )
        if kernel.streams:
            piece.sweep(kernel.sources[0], _AHEAD_BYTES)
        loaded = (kernel.sources[0] + piece.column).load(piece.count)
        values = pooler.widen(resized(code, loaded, piece.lanes))
        windows += [[None] * len(windows[0])] * (padded_length(len(windows)) - len(windows))
        start, taps = piece.arithmetic.constant(op.start), []
        for places in zip(*windows, strict=True):
            # Padding takes the lane after those of `values`.
            lanes = [piece.lanes if at is None else at - first * self.width for at in places]
            taps.append(shuffle(code, values, start, lanes))
        counts = [max(1.0, float(len(window) - window.count(None))) for window in windows]
        return pooler.finish(reduce(pooler.combine, taps), ir.Constant(taps[0].type, counts))

    def _window(self, result_row: int, result_column: int) -> list[int | None]:
        """Give the offsets of a window's elements, with None for padding."""
        plane, within = divmod(result_row, self.result_rows)
        places = product(_covered(self.op.rows, within), _covered(self.op.columns, result_column))
        return [
            (plane * self.height + row) * self.width + column
            if 0 <= row < self.height and 0 <= column < self.width
            else None
            for row, column in places
        ]


def _covered(window: Window, output: int) -> range:
    first = output * window.stride - window.padding
    return range(first, first + window.kernel)
