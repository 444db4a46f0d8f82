"""The kernel for pools. Kernel, stride and padding are constants of the generated code."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

from ggbench.backends.cpu.arithmetic import F32
from ggbench.backends.cpu.code import I32, Code, Index, Value, resized, shuffle
from ggbench.backends.cpu.kernel import Kernel, Memory, Units, padded_length, spread
from ggbench.backends.cpu.pool_arithmetic import Pooler
from ggbench.backends.cpu.short_pools import has_short_rows, short_pool_kernel
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.definitions.pooling import Pool, Window
from ggbench.ops.dtypes import DType
from ggbench.ops.tensors import Tensor, tensor, transpose

_LINE = CACHE_LINE_BYTES // 4  # results
_BATCH = 256  # results; longer bursts of writing would stall the reading
_LONG_ROW = 256  # results; in a shorter row, a wide last block would repeat too much
_PREFETCH_BYTES = 8192
_MAX_BAND_BYTES = 128 << 10  # what can wait in a second-level cache
_MAX_PREFETCHED_BYTES = 4096  # per block
_MAX_UNROLLED_ROWS, _MAX_UNROLLED_EDGE = 4, 3
_MAX_SHUFFLED_STRIDE = 8
_MAX_SHUFFLED_KERNEL = 16
_MAX_JOINED_ROW = 64  # elements; longer rows fill vectors on their own
_MAX_TURNED_PITCH = 4  # elements; rows further apart would be fetched one by one


def pool_kernel(kernel: Kernel) -> Units:
    node, op, (x,) = kernel.node, kernel.node.op, kernel.node.sources
    assert isinstance(op, Pool)
    if not op.is_1d and node.shape[0] == 1 < node.shape[1] and x.strides[1] <= _MAX_TURNED_PITCH:
        # A column of results lies in memory as a row does, and a row fills vectors.
        kernel.node = op.over(op.mode, op.rows, op.columns)(transpose(x))
    elif op.is_1d and x.is_contiguous and (joined := _over_joined_rows(op, x)):
        kernel.node = joined
    elif has_short_rows(op, x):
        return short_pool_kernel(kernel, op)
    return _WindowWalker(kernel).generate()


def _over_joined_rows(op: Pool, x: Tensor) -> Tensor | None:
    """Give the same pool over one long row, if its windows lie evenly along that."""
    window, width = op.columns, x.shape[0]
    outputs = window.outputs(width)
    stride = width if outputs == 1 else window.stride
    if window.padding or outputs * stride != width or width > _MAX_JOINED_ROW:
        return None
    return op.over(op.mode, Window(window.kernel, stride), op.rows)(tensor(x.dtype, [x.elements]))


@dataclass(frozen=True)
class _Band:
    """The input rows under one row of results, without any that are padding."""

    first: Memory
    count: Index | int


class _WindowWalker:
    """Windows clear of the left and right padding are done in blocks of neighbouring results.

    A block combines the window's rows first and then its columns, which shuffles bring
    together. Windows that are wide and far apart are vectorised along their own length instead.
    """

    def __init__(self, kernel: Kernel) -> None:
        assert isinstance(kernel.node.op, Pool)
        self.kernel, self.code, self.op = kernel, kernel.code, kernel.node.op
        (self.source,), self.pooler = kernel.node.sources, Pooler(kernel)
        self.window, self.step = self.op.columns, self.source.strides[0]
        self.inner = self.window.inner_outputs(self.source.shape[0])
        size, stride = self.window.kernel, self.window.stride
        self.shuffles = (
            self.step == 1 and stride <= _MAX_SHUFFLED_STRIDE and size <= _MAX_SHUFFLED_KERNEL
        )
        wide = self.step == 1 and size >= 8 and stride > 2 and not self.shuffles
        # At a long stride, a block of a whole line would not fit in registers.
        most = 1 if wide else 4 if self.shuffles and stride > 4 else _LINE
        if self.shuffles and stride <= 2:  # the span's odd end then wastes less of a vector
            most = 2 * _LINE if stride == 1 else max(most, 2 * kernel.target.lanes)
        if self.shuffles and stride == 1 and len(self.inner) >= _LONG_ROW:
            most = max(most, kernel.width)
        self.lanes = min(most, 1 << max(1, len(self.inner)).bit_length() - 1)
        self.prefetches = self.step == 1 and kernel.tuning.exceeds_cache(self.source.size_bytes)

    def generate(self) -> Units:
        node, rows, strides = self.kernel.node, self.op.rows, self.source.strides
        width, height, depth, _ = node.shape
        batch, margin = _BATCH, max(2 * _LINE, self.lanes)
        if self.prefetches and self.source.dtype is DType.F32 and self.window.stride > 1:
            batch = self.kernel.target.prefers.f32_pool_batch
        with (
            self.kernel.staged(1, batch, margin) as (result, begin, end),
            self.code.count(begin // width, (end - 1) // width + 1) as row,
        ):
            top, plane = row % height * rows.stride - rows.padding, row // height
            first, stop = top.at_least(0), (top + rows.kernel).at_most(self.source.shape[1])
            offset = first * strides[1] + plane % depth * strides[2] + plane // depth * strides[3]
            band = _Band(
                self.kernel.sources[0] + offset, stop - first if rows.padding else rows.kernel
            )
            start = row * width
            self._row(
                band, result + start, (begin - start).at_least(0), (end - start).at_most(width)
            )
        return Units(node.elements, granule=_LINE)

    def _row(self, band: _Band, result: Memory, first: Index, stop: Index) -> None:
        code, rows, width = self.code, self.op.rows.kernel, self.kernel.node.shape[0]
        if self.inner:
            inner = first.at_least(self.inner.start), stop.at_most(self.inner.stop)
            if isinstance(band.count, int) or rows > _MAX_UNROLLED_ROWS:
                self._blocks(band, result, *inner)
            else:
                with code.builder.if_else(band.count.equals(rows)) as (whole, cut_by_padding):
                    with whole:
                        self._blocks(_Band(band.first, rows), result, *inner)
                    with cut_by_padding:
                        self._blocks(band, result, *inner)
        for edge in (range(self.inner.start), range(self.inner.stop, width)):
            self._edge(band, result, edge, first, stop)

    def _edge(self, band: _Band, result: Memory, columns: range, first: Index, stop: Index) -> None:
        """Compute those of the columns that lie from `first` to `stop`, one at a time."""
        code, has_few = self.code, len(columns) <= _MAX_UNROLLED_EDGE
        if has_few and self.shuffles and self.window.padding < self.window.kernel:
            for known in columns:
                with code.when(code.builder.and_(first <= known, code.index(known) < stop)):
                    (result + known).store(self._known_edge(band, known))
        elif columns:
            with code.count(first.at_least(columns.start), stop.at_most(columns.stop)) as column:
                (result + column).store(self._clipped(band, column))

    def _blocks(self, band: _Band, result: Memory, first: Index, stop: Index) -> None:
        cursor = self.code.variable(first)
        with self.code.advance(cursor, stop + (self.lanes - 1), self.lanes) as position:
            column = position.at_most(self.inner.stop - self.lanes)
            self._prefetch(band, column)
            (result + column).store(self._block(band, column))

    def _prefetch(self, band: _Band, column: Index) -> None:
        """Prefetch a coming band. Its rows are too many and short for the processor to foresee."""
        rows, itemsize = self.op.rows, self.source.dtype.itemsize
        pitch, new_rows = self.source.strides[1] * itemsize, min(rows.kernel, rows.stride)
        run = self.lanes * self.window.stride * itemsize
        if not self.prefetches or run * new_rows > _MAX_PREFETCHED_BYTES:
            return
        if self.window.stride * itemsize > max(CACHE_LINE_BYTES, 2 * self.window.kernel * itemsize):
            return  # most lines are never read
        next_band = rows.stride * pitch
        bands = math.ceil(_PREFETCH_BYTES / next_band)
        ahead = bands * next_band if next_band <= _MAX_BAND_BYTES else _PREFETCH_BYTES
        # Rows that lie together are fetched as one, since memory is quickest in its own order.
        together = new_rows if self.source.is_contiguous and next_band <= _MAX_BAND_BYTES else 1
        start = band.first + column * (self.window.stride * together)
        if together < new_rows:  # the rows are several pages already
            start = replace(start, pages_at_once=1)
        for row in range(rows.kernel - new_rows, rows.kernel, together):
            start.sweep(run * together, row * pitch + ahead)

    def _block(self, band: _Band, column: Index) -> Value:
        size, stride, lanes = self.window.kernel, self.window.stride, self.lanes
        left = (column * stride - self.window.padding) * self.step
        if lanes == 1:
            total = self._along_window(band, left)
        elif self.shuffles:
            span = (lanes - 1) * stride + size
            if stride == self.op.rows.kernel == 1:  # loading again is cheaper than shifting
                taps = [self._down(band, lanes, left + tap) for tap in range(size)]
            else:
                rows = self._down(band, span, left)
                starts = [range(tap, tap + lanes * stride, stride) for tap in range(size)]
                taps = [shuffle(self.code, rows, rows, lanes) for lanes in starts]
            total = reduce(self.pooler.combine, taps)
        else:
            offsets = [lane * stride * self.step for lane in range(lanes)]
            running = self._accumulator(lanes)
            with self._each_row(band) as row, self.code.count(0, size) as tap:
                running.add(self.pooler.widen((row + (left + tap * self.step)).gather(offsets)))
            total = running.get()
        return self._finish(total, self.code.index(size))

    def _down(self, band: _Band, count: int, left: Index) -> Value:
        """`count` neighbouring columns, each combined over the band's rows."""

        def load(row: Memory) -> Value:
            return self.pooler.widen((row + left).load(count))

        if isinstance(band.count, int) and band.count <= _MAX_UNROLLED_ROWS:
            rows = (band.first + n * self.source.strides[1] for n in range(band.count))
            return reduce(self.pooler.combine, map(load, rows))
        running = self._accumulator(count)
        with self._each_row(band) as row:
            running.add(load(row))
        return running.get()

    def _along_window(self, band: _Band, left: Index) -> Value:
        size = self.window.kernel
        width = min(size, 4 * self.kernel.target.lanes)
        parts = []
        for start, stop, count in (
            (0, size - size % width, width),
            (size - size % width, size, size % width),
        ):
            if count:
                running = self._accumulator(count)
                with (
                    self._each_row(band) as row,
                    self.code.advance(self.code.variable(start), stop, count) as tap,
                ):
                    offsets = [lane * self.step for lane in range(count)]
                    running.add(self.pooler.widen((row + (left + tap * self.step)).gather(offsets)))
                parts.append(self._across_lanes(running.get()))
        return reduce(self.pooler.combine, parts)

    def _known_edge(self, band: _Band, column: int) -> Value:
        left = column * self.window.stride - self.window.padding
        first, stop = max(0, left), min(left + self.window.kernel, self.source.shape[0])
        total = self._across_lanes(self._down(band, stop - first, self.code.index(first)))
        return self._finish(total, self.code.index(stop - first))

    def _clipped(self, band: _Band, column: Index) -> Value:
        """One result, whose window may reach into the padding."""
        left = column * self.window.stride - self.window.padding
        first, stop = left.at_least(0), (left + self.window.kernel).at_most(self.source.shape[0])
        counts = [8, 1] if self.step == 1 and self.window.kernel > 8 else [1]
        totals = [self._accumulator(count) for count in counts]
        with self._each_row(band) as row:
            cursor = self.code.variable(first)
            for count, running in zip(counts, totals, strict=True):
                with self.code.advance(cursor, stop, count) as tap:
                    running.add(self.pooler.widen((row + tap * self.step).load(count)))
        total = reduce(
            self.pooler.combine, [self._across_lanes(running.get()) for running in totals]
        )
        return self._finish(total, (stop - first).at_least(1))

    def _finish(self, total: Value, columns_in_bounds: Index) -> Value:
        builder = self.code.builder
        count = builder.insert_element(total, builder.sitofp(columns_in_bounds.value, F32), I32(0))
        return self.pooler.finish(total, spread(self.code, count, total.type.count))

    def _across_lanes(self, vector: Value) -> Value:
        start = self.kernel.arithmetic(vector.type.count).constant(self.op.start)
        while (count := vector.type.count) > 1:
            half = 1 << (count - 1).bit_length() - 1
            upper = [min(lane, count) for lane in range(half, 2 * half)]  # lane `count` is `start`
            halves = (shuffle(self.code, vector, start, lanes) for lanes in (range(half), upper))
            vector = start = self.pooler.combine(*halves)  # now the count is a power of two
        return vector

    @contextmanager
    def _each_row(self, band: _Band) -> Iterator[Memory]:
        with self.code.count(0, band.count) as n:
            yield band.first + n * self.source.strides[1]

    def _accumulator(self, lanes: int) -> "_Accumulator":
        start = self.kernel.arithmetic(padded_length(lanes)).constant(self.op.start)
        return _Accumulator(self.code, start, lanes, self.pooler.combine)


class _Accumulator:
    """A vector that is carried through a loop.

    It is padded to a power of two, because LLVM would carry any other length lane by lane.
    """

    def __init__(
        self, code: Code, start: Value, lanes: int, combine: Callable[[Value, Value], Value]
    ) -> None:
        self._code, self._type, self._lanes, self._combine = code, start.type, lanes, combine
        self._slot = code.stack(start.type)
        code.builder.store(start, self._slot)

    def get(self) -> Value:
        padded = self._code.builder.load(self._slot, typ=self._type)
        return resized(self._code, padded, self._lanes)

    def add(self, value: Value) -> None:
        padded = resized(self._code, value, self._type.count)
        total = self._combine(self._code.builder.load(self._slot, typ=self._type), padded)
        self._code.builder.store(total, self._slot)
