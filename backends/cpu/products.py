"""Kernels for a matrix times a few columns. The unit of work is a tile of the matrix's rows."""

import math
from abc import ABC, abstractmethod
from itertools import product
from typing import TypeVar

from ggbench.backends.cpu.code import Cell, Index, Value, resized
from ggbench.backends.cpu.kernel import Kernel, Memory, Units, fold_each
from ggbench.backends.cpu.pieces import Piece, pieces
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.backends.lowering import ProductLowering
from ggbench.ops.dtypes import DType
from ggbench.ops.tensors import Tensor

Item = TypeVar("Item")
_AHEAD_BYTES = 8192  # at least
_LONG_ROW = 1024
_FORESEEN_ROW_BYTES = 4096  # the processor follows one row in each page
CACHED_ACTIVATIONS = 1 << 17  # so many should stay in the second-level cache


def _share(items: list[Item], part: int, parts: int) -> list[Item]:
    return items[part * len(items) // parts : (part + 1) * len(items) // parts]


def columns_per_matrix(node: Tensor) -> int:
    """Batches that share a matrix count as more columns, so that it is read once for several."""
    (length, tokens, heads, _), matrices = node.sources[1].shape, node.sources[0].shape[2]
    room = max(1, min(ProductLowering.MAX_COLUMNS, CACHED_ACTIVATIONS // length) // tokens)
    return tokens * max(n for n in range(1, room + 1) if heads // matrices % n == 0)


class TileWalker(ABC):
    """Walks a matrix in tiles. It is read once and cold, so each tile prefetches the next."""

    def __init__(self, kernel: Kernel, height: int) -> None:
        self.kernel, self.code, self.builder = kernel, kernel.code, kernel.code.builder
        self.weights, self.x = kernel.node.sources
        self.length, self.columns = self.x.shape[0], columns_per_matrix(kernel.node)
        self.height = min(height, self.weights.shape[1])
        self.steps = self.weights.steps
        self.prefetch_spacing = 1  # of so many lines, one is prefetched

    def begin_batch(self, x: Memory) -> None:
        self.activations = [self.column(x, number) for number in range(self.columns)]

    def column(self, x: Memory, number: Index | int) -> Memory:
        _, tokens, _, _ = self.x.shape
        return x + number % tokens * self.x.strides[1] + number // tokens * self.x.strides[2]

    @abstractmethod
    def multiply(self, rows: list[Memory]) -> list[Value]:
        """Multiply a tile of rows. Gives a vector for each column, with a lane for each row."""

    def generate(self) -> Units:
        kernel, code, (rows, tokens, heads, deep) = self.kernel, self.code, self.kernel.node.shape
        tiles, joined = math.ceil(rows / self.height), self.columns // tokens
        across = heads // joined
        with code.count(kernel.begin // tiles, (kernel.end - 1) // tiles + 1) as batch:
            matrix, x = self._operands(batch % across * joined, batch // across)
            self.begin_batch(x)
            begin, end = (edge - batch * tiles for edge in (kernel.begin, kernel.end))
            with code.count(begin.at_least(0), end.at_most(tiles)) as tile:
                first = (tile * self.height).at_most(rows - self.height)  # the last moves back
                start = matrix + first * self.steps[1]
                totals = self.multiply([start + n * self.steps[1] for n in range(self.height)])
                for column, total in enumerate(totals):
                    out = kernel.result + ((batch * self.columns + column) * rows + first)
                    out.store(resized(code, total, self.height))
        return Units(tiles * across * deep)

    def fetch_ahead(
        self, rows: list[Memory], start: Index, count: int, part: int = 0, parts: int = 1
    ) -> None:
        """Prefetch the next tile's `count` items of each row from `start` on, or a part of them.

        Only in the order of memory, and a few lines at a time, is it as fast as a plain read.
        """
        itemsize, tile = rows[0].itemsize, self.height * self.steps[1]
        tile *= math.ceil(_AHEAD_BYTES / (tile * itemsize))
        if self.weights.strides[1] == self.length:
            starts, count = [rows[0] + start * self.height], count * self.height
        else:
            starts = [row + start for row in rows]
        burst_bytes = rows[0].pages_at_once * CACHE_LINE_BYTES
        offsets = range(0, count * itemsize, burst_bytes * self.prefetch_spacing)
        bursts = [*product(offsets, starts)]
        for offset, memory in _share(bursts, part, parts):
            (memory + tile).sweep(burst_bytes, offset, self.kernel.target.prefers.stream_level)

    def _operands(self, *batch: Index) -> tuple[Memory, Memory]:
        matrix, x = self.kernel.sources
        for axis, number in enumerate(batch, 2):
            matrix += number // (self.x.shape[axis] // self.weights.shape[axis]) * self.steps[axis]
            x += number * self.x.strides[axis]
        return matrix, x


class FloatTiles(TileWalker):
    """Keeps a vector of sums for each row and column, in as many passes as the registers need."""

    def __init__(self, kernel: Kernel) -> None:
        weights, prefers = kernel.node.sources[0], kernel.target.prefers
        length, columns = weights.shape[0], columns_per_matrix(kernel.node)
        is_plain_read = columns <= 2 and length >= _LONG_ROW
        row_bytes = weights.dtype.size_bytes(length)
        is_foreseen = prefers.reads_unaided and row_bytes >= _FORESEEN_ROW_BYTES
        self.prefetches = not (is_plain_read and is_foreseen)
        # With prefetches, fewer rows at once read faster. Short ones share the folding of sums.
        # More rows also share the loads of two columns that overflow the first-level cache.
        is_near = columns == 1 or 4 * columns * length < kernel.tuning.first_level_bytes
        is_followed = is_plain_read and prefers.follows_f32_rows and weights.dtype is DType.F32
        is_low = is_plain_read and is_near and self.prefetches and not is_followed
        super().__init__(kernel, height=2 if is_low else 4)
        if is_followed and weights.is_contiguous and not kernel.streams:
            self.prefetch_spacing = self.height  # more would slow a matrix that is in the cache
        self.lanes, self.arithmetic = kernel.target.lanes, kernel.arithmetic(kernel.target.lanes)

    def multiply(self, rows: list[Memory]) -> list[Value]:
        passes = math.ceil(self.columns / (self.kernel.target.registers // (self.height + 1)))
        return [total for number in range(passes) for total in self._pass(rows, number, passes)]

    def _pass(self, rows: list[Memory], number: int, passes: int) -> list[Value]:
        columns = _share(self.activations, number, passes)
        line = CACHE_LINE_BYTES // self.weights.dtype.itemsize
        zeros = self.arithmetic.constant(0)
        sums = [[self.code.cell(zeros) for _ in rows] for _ in columns]
        for stretch in pieces(self.kernel, self.length, line):
            if self.prefetches and self.steps[0] == 1:
                # Each pass fetches its own stretch of the next tile.
                start = (stretch.column + number * self.length) // passes
                self.fetch_ahead(rows, start, math.ceil(stretch.count / passes))
            self.add_products(stretch, rows, columns, sums)
        return [fold_each(self.code, [c.get() for c in cells], self.builder.fadd) for cells in sums]

    def add_products(
        self, stretch: Piece, rows: list[Memory], columns: list[Memory], sums: list[list[Cell]]
    ) -> None:
        for piece in stretch.split(self.lanes):
            xs = [piece.load(x, stride=self.x.strides[0]) for x in columns]
            for lane, row in enumerate(rows):
                weights = piece.load(row, self.weights.dtype, self.weights.strides[0])
                for x, cells in zip(xs, sums, strict=True):
                    a, b = (resized(self.code, each, self.lanes) for each in (weights, x))
                    cells[lane].set(self.arithmetic.multiply_add(a, b, cells[lane].get()))
