"""The kernel for operands whose rows do not stay contiguous: it transposes them tile by tile."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from llvmlite import ir

from ggbench.backends.cpu.code import Code, Index, Value, Variable, joined, shuffle
from ggbench.backends.cpu.elements import Elements
from ggbench.backends.cpu.kernel import MIN_STREAMED_ROW_BYTES, Kernel, Memory, Units, splat, spread
from ggbench.backends.cpu.pieces import Piece
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.loops import CopiedAxis, Transposition

SQUARE_BYTES = 16  # every vector unit shuffles quickly within this width
_READ_RUN_BYTES, _TILE_COLUMNS = 512, 128
_AHEAD_ROWS = 8
_FEWEST_SHARED_COLUMNS = 16  # with several operands, shorter rows are quicker without tiles
_FEWEST_GATHERED_COLUMNS = 64  # in a cache, a few f32 rows so long are quicker without tiles
_MAX_TURNED = 4  # operands, whose buffers share the second-level cache


def turns_tiles(kernel: Kernel, turn: Transposition) -> bool:
    if len(kernel.sources) > 1:
        is_small = kernel.node.sources[turn.turned[0]].size_bytes <= kernel.tuning.first_level_bytes
        if is_small or turn.written.length < _FEWEST_SHARED_COLUMNS:
            return False
    itemsize = min(_turned_itemsizes(kernel, turn).values())
    is_interleaved = turn.read.result_stride == turn.written.length
    fewest = kernel.target.prefers.fewest_tiled_f32_columns
    is_narrow = turn.written.length < fewest
    if itemsize == 4 and is_interleaved and is_narrow:
        return False
    is_flat = turn.read.length < min(fewest, kernel.target.lanes)
    is_long = turn.written.length >= _FEWEST_GATHERED_COLUMNS
    if itemsize == 4 and is_interleaved and is_flat and is_long and not kernel.streams:
        return False
    return min(turn.written.length, turn.read.length) * itemsize >= SQUARE_BYTES


def _turned_itemsizes(kernel: Kernel, turn: Transposition) -> dict[int, int]:
    return {which: kernel.sources[which].itemsize for which in turn.turned[:_MAX_TURNED]}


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
    sources: list[Memory]  # at its first row and column 0
    target: Index  # likewise
    first_column: Index
    repeated_rows: Index  # another tile has these too, and in place only one may compute them
    buffers: dict[int, Memory]  # where the strip of column 0 would lie, for each turned operand


def _moved(sources: list[Memory], axis: CopiedAxis, steps: Index) -> list[Memory]:
    return [source + steps * stride for source, stride in zip(sources, axis.strides, strict=True)]


class _TileWalker:
    """Transposes each tile in registers into a buffer, which it leaves as whole cache lines.

    One tile is written out while the next is read, so that memory works in both directions.
    Columns run along the axis that is contiguous in the result, rows along the source's.
    Other operands are read from their tensors as the result is written.

    A strip is `side` columns of every row. The buffer holds one strip after another, and a row is
    gathered from them all, because scattered loads cost much less than scattered stores.
    """

    def __init__(self, kernel: Kernel, turn: Transposition) -> None:
        self.kernel, self.code, self.turn = kernel, kernel.code, turn
        itemsizes = _turned_itemsizes(kernel, turn)
        self.compute, itemsize = Elements(kernel), min(itemsizes.values())
        self.side, self.line = SQUARE_BYTES // itemsize, CACHE_LINE_BYTES // itemsize
        self.result_line = CACHE_LINE_BYTES // kernel.result.itemsize
        self.columns, self.rows = turn.written.length, turn.read.length
        if kernel.target.has("avx512f") and min(self.columns, self.rows) >= kernel.target.lanes:
            self.side = kernel.target.lanes  # it shuffles across a whole register just as quickly
        aligned = self.columns % self.result_line == 0
        self.streams = kernel.streams and (
            aligned or self.columns * kernel.result.itemsize >= MIN_STREAMED_ROW_BYTES
        )
        # When rows start anywhere in a line, each row's share of a tile shifts to the next line.
        self.skew = self.result_line if self.streams and not aligned else 0
        self.is_large = kernel.tuning.streams(kernel.node)
        # Long runs suit memory. Other tiles gain more from leaving room in the second-level cache.
        run_bytes, self.tile_columns = _READ_RUN_BYTES, _TILE_COLUMNS
        prefers = kernel.target.prefers
        if self.skew:
            run_bytes = prefers.unaligned_run_bytes
        elif self.streams:
            run_bytes, self.tile_columns = prefers.aligned_run_bytes, prefers.aligned_tile_columns
        elif not self.is_large:  # then an operand's two buffers fit in the first-level cache
            run_bytes = CACHE_LINE_BYTES
        runs = math.ceil(self.rows * sum(itemsizes.values()) / run_bytes)
        self.tile_rows = min(self.rows, math.ceil(self.rows / runs / self.line) * self.line)
        self.row_tiles = math.ceil(self.rows / self.tile_rows)
        self.block_rows = min(self.line, 1 << self.tile_rows.bit_length() - 1)
        self.width = self.tile_columns + self.skew  # the columns that a tile reads
        self.column_tiles = math.ceil(self.columns / self.tile_columns)
        # An odd number of lines spreads the strips over all the sets of a cache.
        self.strip_pitch = (math.ceil(self.tile_rows * self.side / self.line) | 1) * self.line
        # The last piece of a shifted row looks into one strip more.
        self.buffer_length = (self.width // self.side + 1) * self.strip_pitch
        self.buffers = {
            n: kernel.scratch(2 * self.buffer_length, size) for n, size in itemsizes.items()
        }

    def generate(self) -> Units:
        code, kernel = self.code, self.kernel
        written = code.variable(self.tile_rows)  # rows of the previous tile; at first there is none
        with code.count(kernel.begin, kernel.end + 1) as number:
            tile, previous = self._tile(number), self._tile((number - 1).at_least(0))
            stop = (tile.first_column + self.width).at_most(self.columns)
            strips, turned = code.variable(tile.first_column), code.variable(0)
            with (
                code.when(number < kernel.end),
                code.advance(strips, stop + (self.side - 1), self.side) as column,
                code.cover(code.index(0), code.index(self.tile_rows), self.block_rows) as row,
            ):
                for which in self.buffers:
                    if self.is_large:
                        self._prefetch(which, number, column, row, stop)
                    self._turn_block(which, tile, column, row)
                # The previous tile is written at the pace at which this one is turned.
                turned.set(turned.get() + self.block_rows * self.side)
                self._write_rows(previous, written, turned.get() // min(self.columns, self.width))
            self._write_rows(previous, written, code.index(self.tile_rows))
            written.set(tile.repeated_rows)
        planes = math.prod(axis.length for axis in self.turn.others)
        return Units(self.row_tiles * self.column_tiles * planes)

    def _tile(self, number: Index) -> _Tile:
        if self.is_large:  # memory is quickest if the next tile reads on where this one ends
            down, across = number, number // self.row_tiles
        else:  # in a cache it matters more that no two threads write to one row
            down, across = number // self.column_tiles, number
        own_row = down % self.row_tiles * self.tile_rows
        row = own_row.at_most(self.rows - self.tile_rows)
        column = across % self.column_tiles * self.tile_columns
        rest = number // (self.row_tiles * self.column_tiles)
        sources = _moved(self.kernel.sources, self.turn.read, row)
        target = row * self.turn.read.result_stride
        for axis in self.turn.others:
            sources = _moved(sources, axis, rest % axis.length)
            target += rest % axis.length * axis.result_stride
            rest //= axis.length
        start = number % 2 * self.buffer_length - column // self.side * self.strip_pitch
        buffers = {which: buffer + start for which, buffer in self.buffers.items()}
        return _Tile(sources, target, column, own_row - row, buffers)

    def _prefetch(self, which: int, number: Index, column: Index, row: Index, stop: Index) -> None:
        """Prefetch a coming block. It lies in this strip, in the next, or in the next tile."""
        tile, after = self._tile(number), self._tile(number + 1)
        stride = self.turn.written.strides[which]

        def either(condition: Value, first: Memory, second: Memory) -> Memory:
            pointer = self.code.builder.select(condition, first.pointer, second.pointer)
            return replace(first, pointer=pointer)

        strip = tile.sources[which] + column * stride
        next_tile = after.sources[which] + after.first_column * stride
        next_strip = either(column + self.side < stop, strip + self.side * stride, next_tile)
        lines = math.ceil(self.kernel.target.prefers.tile_ahead_lines / self.side)
        ahead = row + min(self.tile_rows, lines * self.line)
        block = either(ahead < self.tile_rows, strip, next_strip + -self.tile_rows) + ahead
        for n in range(self.side):
            Piece(self.kernel, self.code.index(n * stride), self.line).prefetch(block)

    def _turn_block(self, which: int, tile: _Tile, column: Index, row: Index) -> None:
        stride, strip = self.turn.written.strides[which], self._strip(tile.buffers[which], column)
        corner = tile.sources[which] + (column * stride + row)

        def turn(columns: int) -> None:
            loaded = [(corner + n * stride).load(self.block_rows) for n in range(columns)]
            padded = loaded + loaded[-1:] * (self.side - columns)
            for number, piece in sorted(turned_rows(self.code, padded)):  # in the order of memory
                (strip + (row + number) * self.side).store(piece)

        if self.columns % self.side == 0:
            turn(self.side)
            return
        with self.code.builder.if_else(column + self.side <= self.columns) as (whole, last):
            with whole:
                turn(self.side)
            with last:
                turn(self.columns % self.side)

    def _strip(self, buffer: Memory, column: Index) -> Memory:
        return buffer + column // self.side * self.strip_pitch

    def _write_rows(self, tile: _Tile, written: Variable, stop: Index) -> None:
        with self.code.advance(written, stop.at_most(self.tile_rows)) as row:
            self._prefetch_others(tile, row + _AHEAD_ROWS)
            self._write_row(tile, row)

    def _prefetch_others(self, tile: _Tile, row: Index) -> None:
        """Prefetch a row of the other operands. It is too short for the processor to foresee."""
        for which, source in enumerate(_moved(tile.sources, self.turn.read, row)):
            is_walked = self.turn.written.strides[which] == 1 and self.turn.read.strides[which]
            if self.is_large and is_walked:
                piece = Piece(self.kernel, tile.first_column, min(self.columns, self.width))
                piece.prefetch(source)

    def _write_row(self, tile: _Tile, number: Index) -> None:
        """Compute a tile's share of one of its rows."""
        code, first_column, line = self.code, tile.first_column, self.result_line
        start = tile.target + number * self.turn.read.result_stride
        row, sources = self.kernel.result + start, _moved(tile.sources, self.turn.read, number)
        shift = start.rounded_up(line) - start if self.skew else code.index(0)
        stop = (first_column + shift + self.tile_columns).at_most(self.columns)
        cursor = code.variable(first_column + shift)

        def computed(column: Index, offset: int, within: Index, count: int) -> Value:
            """Give the results that start `offset` columns after `column`."""
            operands = []
            for which, stride in enumerate(self.turn.written.strides):
                if which in tile.buffers:
                    strip = self._strip(tile.buffers[which] + number * self.side, column)
                    strip += offset // self.side * self.strip_pitch
                    operands.append(self._gather(strip, within, count))
                else:
                    first = sources[which] + (column + offset) * stride
                    operands.append(self._load(first, stride, count))
            return self.compute(operands)

        def write_lines(count: int) -> None:
            with code.advance(cursor, stop, count) as column:
                for offset in range(0, count, line):
                    stored = computed(column, offset, shift % self.side, line)
                    destination = row + (column + offset)
                    (destination.stream if self.streams else destination.store)(stored)

        def write_rest(until: Index) -> None:
            # Without a skew, what is left is the whole of the last strip.
            last = 1 if self.skew else self.columns % self.side
            for count in filter(None, (self.side, last)):
                with code.advance(cursor, until, count) as column:
                    (row + column).store(computed(column, 0, column % self.side, count))

        if self.skew:
            with code.when(first_column.equals(0)):
                cursor.set(0)
                write_rest(shift)
        if isinstance(self.kernel.node.op, Cont):  # an unrolled formula would compile slowly
            write_lines(self.tile_columns)
        with code.when(cursor.get() < stop):
            write_lines(line)
            if self.columns % line:
                write_rest(stop)

    def _load(self, first: Memory, stride: int, count: int) -> Value:
        """Load from an operand that is not turned. Unrolled, scattered loads compile slowly."""
        if stride <= 1:
            return first.gather([n * stride for n in range(count)])
        collected = self.kernel.scratch(count, first.itemsize)
        with self.code.count(0, count) as n:
            (collected + n).store((first + n * stride).load(1))
        return collected.load(count)

    def _gather(self, strip: Memory, within: Index, count: int) -> Value:
        """Load `count` elements of a buffered row, from its column `within` that strip on."""
        code, builder, side = self.code, self.code.builder, self.side

        def pieces(first: Memory) -> Value:
            starts = (first + n * self.strip_pitch for n in range(count // side))
            return joined(code, [start.load(side) for start in starts])

        if count < side:
            return (strip + within).load(count)
        if not self.skew:
            return pieces(strip)
        # Each piece ends in the next strip. Both parts are loaded into their lanes, and blended.
        early, late = pieces(strip + within), pieces(strip + within + (self.strip_pitch - side))
        shift = builder.trunc(within.value, early.type.element)
        shifts = spread(code, builder.bitcast(shift, ir.VectorType(shift.type, 1)), count)
        places = builder.add(shifts, ir.Constant(early.type, [n % side for n in range(count)]))
        is_early = builder.icmp_signed("<", places, splat(early.type, side))
        return builder.select(is_early, early, late)
