"""The kernel for any formula over any strided, tiled operands."""

import math
from collections.abc import Sequence

from ggbench.backends.cpu.code import Index, Value, Variable
from ggbench.backends.cpu.kernel import MIN_STREAMED_ROW_BYTES, Kernel, Memory, Units
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.loops import loop_nest

_INTERLEAVED_REGISTERS = 4  # independent vectors per step, to hide latency
_MAX_CELL_ELEMENTS = 31


def elementwise_kernel(kernel: Kernel) -> Units:
    return _RowWalker(kernel).generate()


class _RowWalker:
    """Walks the result in order, row by row.

    The unit of work is a cell, normally one element. Inner loops too short to fill a vector
    are folded into the cell, so that a vector spans several short rows.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.code, self.node = kernel, kernel.code, kernel.node
        loops = loop_nest(self.node)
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
        itemsize = self.node.dtype.itemsize
        self.width = max(_INTERLEAVED_REGISTERS * kernel.target.lanes, CACHE_LINE_BYTES // itemsize)
        self.step = self.width // math.gcd(self.width, self.cell)  # cells that fill whole vectors
        self.rows_aligned = not self.outer or self.row.length % self.step == 0
        long_rows = self.row.length * self.cell * itemsize >= MIN_STREAMED_ROW_BYTES
        self.streams = kernel.streams and (self.rows_aligned or long_rows)

    def generate(self) -> Units:
        code, end = self.code, self.kernel.end
        cursor = code.variable(self.kernel.begin)
        with code.forever() as leave:
            leave.unless(cursor.get() < end)
            row = cursor.get() // self.row.length
            stop = ((row + 1) * self.row.length).at_most(end)
            origins = self._origins(row)
            if self.streams and not self.rows_aligned:
                self._edge(origins, cursor, cursor.get().rounded_up(self.step).at_most(stop))
            if self.row.length >= self.step:
                with code.advance(cursor, stop, self.step) as position:
                    self._prefetch(origins, position)
                    self._cells(origins, position, self.step, self.streams)
            if self.row.length % self.step:
                self._edge(origins, cursor, stop)
        return Units(self.node.elements // self.cell, granule=self.step)

    def _compute(self, operands: Sequence[Value], lanes: int) -> Value:
        """The result's stored values from the operands'."""
        if not isinstance(self.node.op, Elementwise):  # a plain copy
            return operands[0]
        arithmetic = self.kernel.arithmetic(lanes)
        pairs = zip(operands, self.node.sources, strict=True)
        widened = [arithmetic.widen(stored, source.dtype) for stored, source in pairs]
        (value,) = arithmetic.evaluate([self.node.op.formula], widened)
        return arithmetic.narrow(value, self.node.dtype)

    def _origins(self, row: Index) -> list[Memory]:
        """For each operand, the address from which this row's cell p lies p strides on."""
        origins = []
        for which, memory in enumerate(self.kernel.sources):
            offset, rest = row * (-self.row.length * self.row.strides[which]), row
            for loop in self.outer:
                coordinate = rest if loop is self.outer[-1] else rest % loop.length
                offset, rest = offset + coordinate * loop.strides[which], rest // loop.length
            origins.append(memory + offset)
        return origins

    def _edge(self, origins: list[Memory], cursor: Variable, stop: Index) -> None:
        """Less than a step: single vectors, then single cells."""
        for cells in sorted({max(1, self.kernel.target.lanes // self.cell), 1}, reverse=True):
            with self.code.advance(cursor, stop, cells) as position:
                self._cells(origins, position, cells, stream=False)

    def _cells(self, origins: list[Memory], position: Index, cells: int, stream: bool) -> None:
        elements = cells * self.cell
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
            destination = self.kernel.result + (position * self.cell + first)
            (destination.stream if stream else destination.store)(
                self._compute(operands, len(lanes))
            )

    def _prefetch(self, origins: list[Memory], position: Index) -> None:
        for source, origin, stride in zip(
            self.node.sources, origins, self.row.strides, strict=True
        ):
            ahead = self.kernel.tuning.prefetch_bytes(source)
            if ahead and stride == self.cell:
                for line in range(0, self.step * stride * origin.itemsize, CACHE_LINE_BYTES):
                    (origin + position * stride).prefetch(ahead + line)
