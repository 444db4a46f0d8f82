"""The kernel for any formula over any strided, tiled operands."""

import math

from ggbench.backends.cpu.code import Index, Variable
from ggbench.backends.cpu.elements import Elements
from ggbench.backends.cpu.kernel import Kernel, Memory, Units
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.approximations import cost
from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import terms
from ggbench.ops.loops import loop_nest
from ggbench.ops.tensors import Tensor

_MAX_CELL_ELEMENTS = 31
_MAX_UNROLLED_COST = 400  # of all the copies of a formula in one step; more would compile slowly
_STAGED_BYTES = _MAX_PREFETCHED_ROW_BYTES = 4096
_MIN_UNSTAGED_ROW_BYTES = 1536  # shorter rows, unless aligned, are mostly edges
_MAX_CHEAP_COST = 4  # more arithmetic is slower in short steps, or in two places at once
_MIN_HALVED_ROW = 1 << 17
_STAGGER = 768  # elements, which keep the halves from lying a power of two apart


def elementwise_kernel(kernel: Kernel) -> Units:
    return _RowWalker(kernel).generate()


def _is_f16_activation(node: Tensor) -> bool:
    steps = terms(node.op.formula) if isinstance(node.op, Elementwise) else []
    return node.dtype is DType.F16 and any("logistic" in step.primitive for step in steps)


class _RowWalker:
    """Walks the result in order, row by row.

    The unit of work is a cell, normally one element. Inner loops too short to fill a vector
    are folded into the cell, so that a vector spans several short rows.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.code, self.node = kernel, kernel.code, kernel.node
        self.compute, loops = Elements(kernel), loop_nest(self.node)
        self.cell_offsets = [[0] for _ in self.node.sources]
        self.cell = 1
        while len(loops) > 1 and self.cell * loops[0].length <= _MAX_CELL_ELEMENTS:
            inner = loops.pop(0)
            self.cell *= inner.length
            self.cell_offsets = [
                [step * stride + offset for step in range(inner.length) for offset in offsets]
                for offsets, stride in zip(self.cell_offsets, inner.strides, strict=True)
            ]
        self.row, *self.outer = loops
        op, itemsize, self.width = self.node.op, self.node.dtype.itemsize, kernel.width
        if not self.outer and self.cell == 1 and _is_f16_activation(self.node):
            self.width *= kernel.target.prefers.f16_activation_unrolling
        work = cost(op.formula) if isinstance(op, Elementwise) else 0
        # A plain store must read its line first, which the cache may have lost.
        self.fetches_result = kernel.tuning.is_partly_cached(self.node) and not kernel.streams
        if self.fetches_result and work <= _MAX_CHEAP_COST:  # then shorter steps are quicker
            self.width = max(kernel.width // 2, CACHE_LINE_BYTES // itemsize)
        self.step = self.width // math.gcd(self.width, self.cell)  # cells that fill whole vectors
        for stride, offsets in zip(self.row.strides, self.cell_offsets, strict=True):
            work += self.width * (stride > self.cell or max(offsets) > self.width)  # a gather
        if work * self.step * self.cell > _MAX_UNROLLED_COST * self.width:
            self.step = max(1, self.width // self.cell)
        line = CACHE_LINE_BYTES // itemsize
        self.granule = line // math.gcd(line, self.cell)  # cells that fill whole lines
        self.rows_aligned = not self.outer or self.row.length % self.granule == 0
        long_rows = self.row.length * self.cell * itemsize >= _MIN_UNSTAGED_ROW_BYTES
        steps_aligned = self.step % self.granule == 0
        self.streams = kernel.streams and steps_aligned and (self.rows_aligned or long_rows)
        is_plain = self.cell == 1 and work <= _MAX_CHEAP_COST and len(kernel.sources) <= 2
        self.can_halve = self.streams and is_plain and self.row.length >= _MIN_HALVED_ROW

    def generate(self) -> Units:
        kernel, cells = self.kernel, self.node.elements // self.cell
        if self.streams or not kernel.streams:
            self._walk(kernel.result, kernel.begin, kernel.end)
            return Units(cells, granule=max(self.granule, self.step))
        cell_bytes = self.cell * self.node.dtype.itemsize
        is_short = self.row.length * cell_bytes < _MIN_UNSTAGED_ROW_BYTES
        batch = math.lcm(self.row.length if is_short else self.step, self.granule)
        batch *= max(1, _STAGED_BYTES // (batch * cell_bytes))
        with kernel.staged(self.cell, batch) as (result, first, stop):
            self._walk(result, first, stop)
        return Units(cells, granule=batch)

    def _walk(self, result: Memory, begin: Index, end: Index) -> None:
        code, cursor, self.result = self.code, self.code.variable(begin), result
        with code.forever() as leave:
            leave.unless(cursor.get() < end)
            row = cursor.get() // self.row.length
            stop = ((row + 1) * self.row.length).at_most(end)
            origins = self._origins(row)
            if self.streams and not self.rows_aligned:
                self._edge(origins, cursor, cursor.get().rounded_up(self.granule).at_most(stop))
            if self.can_halve and self.kernel.tuning.reads_in_halves:
                self._walk_both_halves(origins, cursor, stop)
            if self.row.length >= self.step:
                with code.advance(cursor, stop, self.step) as position:
                    self._cells(origins, position, self.step, self.streams)
            if self.streams and not self.rows_aligned:
                with code.advance(cursor, stop, self.granule) as position:
                    self._cells(origins, position, self.granule, stream=True)
            elif rest := self.row.length % self.step:  # a row's usual end, all at once
                with code.when((stop - cursor.get()).equals(rest)):
                    whole_lines = self.streams and rest % self.granule == 0
                    self._cells(origins, cursor.get(), rest, whole_lines)
                    cursor.set(stop)
            self._edge(origins, cursor, stop)

    def _walk_both_halves(self, origins: list[Memory], cursor: Variable, stop: Index) -> None:
        """Read at two distant places at once, for each of which the processor fetches ahead.

        That leaves a short tail for the caller.
        """
        step = self.granule if self.kernel.target.prefers.halves_by_lines else self.step
        half = ((stop - cursor.get()) // 2 - _STAGGER).at_least(0) // self.step * self.step
        with self.code.advance(cursor, cursor.get() + half, step) as position:
            self._cells(origins, position, step, stream=True)
            self._cells(origins, position + half, step, stream=True)
        cursor.set(cursor.get() + half)

    def _origins(self, row: Index) -> list[Memory]:
        """For each operand, find the address from which this row's cell p lies p strides on."""
        origins = []
        for which, memory in enumerate(self.kernel.sources):
            offset, rest = row * (-self.row.length * self.row.strides[which]), row
            for loop in self.outer:
                coordinate = rest if loop is self.outer[-1] else rest % loop.length
                offset, rest = offset + coordinate * loop.strides[which], rest // loop.length
            origins.append(memory + offset)
        return origins

    def _edge(self, origins: list[Memory], cursor: Variable, stop: Index) -> None:
        """Compute what is too short for a full step: in short vectors, then in single cells."""
        for cells in sorted({max(1, 4 // self.cell), 1}, reverse=True):
            with self.code.advance(cursor, stop, cells) as position:
                self._cells(origins, position, cells, stream=False)

    def _cells(self, origins: list[Memory], position: Index, cells: int, stream: bool) -> None:
        elements = cells * self.cell
        if elements >= self.kernel.target.lanes:
            self._prefetch(origins, position, cells)
        for first in range(0, elements, self.width):
            lanes = range(first, min(first + self.width, elements))
            operands = [
                (origin + position * stride).gather(
                    [lane // self.cell * stride + offsets[lane % self.cell] for lane in lanes]
                )
                for origin, stride, offsets in zip(
                    origins, self.row.strides, self.cell_offsets, strict=True
                )
            ]
            destination = self.result + (position * self.cell + first)
            (destination.stream if stream else destination.store)(self.compute(operands))

    def _prefetch(self, origins: list[Memory], position: Index, cells: int) -> None:
        tuning = self.kernel.tuning
        if self.fetches_result:
            written_bytes = cells * self.cell * self.result.itemsize
            (self.result + position * self.cell).sweep(written_bytes, tuning.ahead_bytes)
        for which, (source, origin) in enumerate(zip(self.node.sources, origins, strict=True)):
            stride = self.row.strides[which]
            ahead = tuning.prefetch_bytes(self.node, source)
            if not ahead or stride != self.cell:
                continue
            row_bytes = self.row.length * stride * origin.itemsize
            has_scattered_rows = self.outer and not source.is_contiguous
            if has_scattered_rows and row_bytes <= _MAX_PREFETCHED_ROW_BYTES:  # the next is far
                ahead = self._distance(which, math.ceil(4 * ahead / row_bytes)) * origin.itemsize
            (origin + position * stride).sweep(cells * stride * origin.itemsize, ahead)

    def _distance(self, which: int, rows: int) -> int:
        """The offset to an operand's row at least `rows` later, along an axis that is so long."""
        for loop in self.outer:
            if 2 * rows <= loop.length or loop is self.outer[-1]:
                break
            rows = math.ceil(rows / loop.length)
        return rows * loop.strides[which]
