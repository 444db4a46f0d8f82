"""The kernel for a view whose rows do not stay contiguous: it transposes tile by tile."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ggbench.backends.cpu.code import Code, Index, Value, Variable
from ggbench.backends.cpu.elements import Elements
from ggbench.backends.cpu.kernel import MIN_STREAMED_ROW_BYTES, Kernel, Memory, Units, shuffle
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.loops import Transposition

SQUARE_BYTES = 16  # every vector unit shuffles quickly within this width
_READ_RUN_BYTES = 1024
_WRITTEN_RUN_BYTES = 512


def turns_tiles(kernel: Kernel, turn: Transposition) -> bool:
    return min(turn.written.length, turn.read.length) * kernel.result.itemsize >= SQUARE_BYTES


def transpose_kernel(kernel: Kernel, turn: Transposition) -> Units:
    return _TileWalker(kernel, turn).generate()


def turned_rows(code: Code, vectors: list[Value]) -> Iterator[tuple[int, Value]]:
    """Yield each lane's number, with that lane of all the vectors.

    Each square of the vectors is transposed by log2(side) rounds of interleaving.
    """
    side, width = len(vectors), vectors[0].type.count
    half = side // 2
    low, high = (
        [
            which * width + square + start + lane
            for square in range(0, width, side)
            for lane in range(half)
            for which in (0, 1)
        ]
        for start in (0, half)
    )
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffle(code, a, b, lanes) for a, b in pairs for lanes in (low, high)]
    for number, turned in enumerate(vectors):
        for square in range(0, width, side):
            yield square + number, shuffle(code, turned, turned, range(square, square + side))


class _Tile(NamedTuple):
    source: Memory
    target: Index  # of its first row, at column 0
    first_column: Index
    buffer: Memory


class _TileWalker:
    """Transposes each tile in registers into a buffer, which it leaves as whole cache lines.

    One tile is written out while the next is read, so that memory works in both directions.
    Columns run along the axis that is contiguous in the result, rows along the source's.
    """

    def __init__(self, kernel: Kernel, turn: Transposition) -> None:
        self.kernel, self.code, self.turn = kernel, kernel.code, turn
        self.compute, itemsize = Elements(kernel), kernel.node.dtype.itemsize
        self.side, self.line = SQUARE_BYTES // itemsize, CACHE_LINE_BYTES // itemsize
        self.columns, self.rows = turn.written.length, turn.read.length
        if kernel.target.has("avx512f") and min(self.columns, self.rows) >= kernel.target.lanes:
            self.side = kernel.target.lanes  # it shuffles across a whole register just as quickly
        aligned = self.columns % self.line == 0
        self.streams = kernel.streams and (
            aligned or self.columns * itemsize >= MIN_STREAMED_ROW_BYTES
        )
        # When rows start anywhere in a line, each row's share of a tile shifts to the next line.
        self.skew = self.line if self.streams and not aligned else 0
        self.tile_columns = _WRITTEN_RUN_BYTES // itemsize
        self.row_tiles = math.ceil(self.rows * itemsize / _READ_RUN_BYTES)
        self.tile_rows = min(
            self.rows, math.ceil(self.rows / self.row_tiles / self.line) * self.line
        )
        self.strip_rows = min(self.line, 1 << self.tile_rows.bit_length() - 1)
        # The line in front takes a last square that moved back, and keeps the pitch off 2^n.
        self.pitch = self.line + self.tile_columns + 2 * self.skew
        self.column_tiles = math.ceil(self.columns / self.tile_columns)
        self.buffers = kernel.scratch(2 * self.pitch * self.tile_rows, itemsize) + self.line

    def generate(self) -> Units:
        code, kernel = self.code, self.kernel
        rows_per_block = math.ceil(self.strip_rows * self.side / self.tile_columns)
        written = code.variable(self.tile_rows)  # rows of the last tile; at first there is none
        with code.count(kernel.begin, kernel.end + 1) as number:
            tile, last = self._tile(number), self._tile((number - 1).at_least(0))
            stop = (tile.first_column + (self.tile_columns + self.skew)).at_most(self.columns)
            with (
                code.when(number < kernel.end),
                code.cover(tile.first_column, stop, self.side) as column,
            ):
                coming = self._next_strip(number, column, stop)
                with code.cover(code.index(0), code.index(self.tile_rows), self.strip_rows) as row:
                    self._turn_block(tile, column, row, coming)
                    self._write_rows(last, written, written.get() + rows_per_block)
            self._write_rows(last, written, code.index(self.tile_rows))
            written.set(0)
        planes = math.prod(axis.length for axis in self.turn.others)
        return Units(self.row_tiles * self.column_tiles * planes)

    def _tile(self, number: Index) -> _Tile:
        row = (number % self.row_tiles * self.tile_rows).at_most(self.rows - self.tile_rows)
        column = number // self.row_tiles % self.column_tiles * self.tile_columns
        rest = number // (self.row_tiles * self.column_tiles)
        source, target = self.kernel.sources[0] + row, row * self.turn.read.result_stride
        for axis in self.turn.others:
            source += rest % axis.length * axis.source_stride
            target += rest % axis.length * axis.result_stride
            rest //= axis.length
        buffer = self.buffers + (number % 2 * (self.pitch * self.tile_rows) - column)
        return _Tile(source, target, column, buffer)

    def _next_strip(self, number: Index, column: Index, stop: Index) -> Memory:
        """Find the source of the columns that are turned next, in this tile or the one after."""
        own, after = self._tile(number), self._tile(number + 1)
        stride = self.turn.written.source_stride
        inside = own.source + (column + self.side) * stride
        outside = after.source + after.first_column * stride
        is_inside = column + self.side < stop
        pointer = self.code.builder.select(is_inside, inside.pointer, outside.pointer)
        return replace(inside, pointer=pointer)

    def _turn_block(self, tile: _Tile, column: Index, row: Index, coming: Memory) -> None:
        offsets = [row + n * self.turn.written.source_stride for n in range(self.side)]
        for offset in offsets if self.kernel.streams else ():
            (coming + offset).prefetch(0)
        source = tile.source + column * self.turn.written.source_stride
        loaded = [(source + offset).load(self.strip_rows) for offset in offsets]
        corner = tile.buffer + (row * self.pitch + column)
        for number, part in turned_rows(self.code, loaded):
            (corner + number * self.pitch).store(part)

    def _write_rows(self, tile: _Tile, written: Variable, stop: Index) -> None:
        with self.code.advance(written, stop.at_most(self.tile_rows)) as row:
            start = tile.target + row * self.turn.read.result_stride
            self._write_row(tile.buffer + row * self.pitch, start, tile.first_column)

    def _write_row(self, buffered: Memory, start: Index, first_column: Index) -> None:
        """Copy a buffered row to the result from `start` on. Both are indexed by column."""
        code, row = self.code, self.kernel.result + start
        shift = start.rounded_up(self.line) - start if self.skew else code.index(0)
        stop = (first_column + shift + self.tile_columns).at_most(self.columns)
        cursor = code.variable(first_column + shift)

        def copy_rest(until: Index) -> None:
            for count in (self.side, 1):
                with code.advance(cursor, until, count) as column:
                    (row + column).store(self.compute([(buffered + column).load(count)]))

        if self.skew:
            with code.when(first_column.equals(0)):
                cursor.set(0)
                copy_rest(shift)
        with code.advance(cursor, stop, self.line) as column:
            line = self.compute([(buffered + column).load(self.line)])
            ((row + column).stream if self.streams else (row + column).store)(line)
        if self.columns % self.line:
            copy_rest(stop)
