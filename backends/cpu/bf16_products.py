"""Products of bf16 weights on x86, where many columns or a cached matrix are bound by arithmetic.

A 32-bit lane holds two weights. They stay in that lane, and a copy of the activations is laid out
to suit them.
"""

import math
from abc import abstractmethod
from dataclasses import replace

from llvmlite import ir

from ggbench.backends.cpu.code import I32, Cell, Value, resized, shuffle
from ggbench.backends.cpu.kernel import Kernel, Memory
from ggbench.backends.cpu.pieces import Piece, pieces
from ggbench.backends.cpu.products import CACHED_ACTIVATIONS, FloatTiles, columns_per_matrix
from ggbench.ops.dtypes import DType

_FEWEST_WIDENED_COLUMNS = 4  # fewer gain nothing
_FEWEST_ROWS = 32  # fewer would not repay copying the activations


def bf16_tiles(kernel: Kernel) -> FloatTiles | None:
    """Give the walker that works in pairs, if that is quicker for this product."""
    weights, columns = kernel.node.sources[0], columns_per_matrix(kernel.node)
    length, rows, _, _ = weights.shape
    if weights.dtype is not DType.BF16 or weights.strides[0] != 1 or not kernel.target.has("avx2"):
        return None
    if rows < _FEWEST_ROWS or length * columns > CACHED_ACTIVATIONS:
        return None
    is_bound_by_memory = columns == 1 and kernel.streams  # which dots would not speed up
    if kernel.target.has_quick_bf16_dots and not is_bound_by_memory:
        return _DottedPairs(kernel)
    return _WidenedPairs(kernel) if columns >= _FEWEST_WIDENED_COLUMNS else None


class _Pairs(FloatTiles):
    parts: int  # the vectors of activations that meet one vector of weights

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.width = 2 * self.lanes  # the weights in a vector
        self.paired = kernel.arithmetic(self.width)
        # An odd number of vectors spreads the columns over the sets of a cache.
        self.pitch = (math.ceil(self.length / self.width) | 1) * self.parts * self.lanes
        self.copies = kernel.scratch(self.columns * self.pitch, 4)

    @abstractmethod
    def laid_out(self, activations: Value) -> Value:
        """Give what to store for the activations that meet one vector of weights."""

    @abstractmethod
    def plus_products(self, total: Value, weights: Value, activations: Value, part: int) -> Value:
        """Add the products of one part. Both operands are as they were stored."""

    def begin_batch(self, x: Memory) -> None:
        with self.code.count(0, self.columns) as number:
            for piece in pieces(self.kernel, self.length, self.width):
                loaded = piece.load(self.column(x, number), stride=self.x.strides[0])
                stored = self.laid_out(resized(self.code, loaded, self.width))
                self._place(self.copies + number * self.pitch, piece).store(stored)
        self.activations = [self.copies + number * self.pitch for number in range(self.columns)]

    def add_products(
        self, stretch: Piece, rows: list[Memory], columns: list[Memory], sums: list[list[Cell]]
    ) -> None:
        for piece in stretch.split(self.width):
            for part in range(self.parts):
                # Weights are loaded again in each part, because keeping them would spill the sums.
                self.code.keep_order()
                xs = [(self._place(x, piece) + part * self.lanes).load(self.lanes) for x in columns]
                for lane, row in enumerate(rows):
                    loaded = replace(row + piece.column, constant=False).load(piece.count)
                    weights = resized(self.code, loaded, self.width)
                    for x, cells in zip(xs, sums, strict=True):
                        cells[lane].set(self.plus_products(cells[lane].get(), weights, x, part))

    def _place(self, column: Memory, piece: Piece) -> Memory:
        return column + piece.column // 2 * self.parts


class _WidenedPairs(_Pairs):
    """Multiplies the even weights, and then the odd ones."""

    parts = 2

    def laid_out(self, activations: Value) -> Value:
        order = [*range(0, self.width, 2), *range(1, self.width, 2)]
        return shuffle(self.code, activations, activations, order)

    def plus_products(self, total: Value, weights: Value, activations: Value, part: int) -> Value:
        both = self.paired.widen_pairs(weights)
        own = shuffle(self.code, both, both, range(part * self.lanes, (part + 1) * self.lanes))
        x = self.arithmetic.widen(activations, DType.F32)
        return self.arithmetic.multiply_add(own, x, total)


class _DottedPairs(_Pairs):
    """Uses AVX512-BF16's dot product. As in ggml, it needs the activations rounded to bf16."""

    parts = 1

    def laid_out(self, activations: Value) -> Value:
        return self.paired.narrow(activations, DType.BF16)

    def plus_products(self, total: Value, weights: Value, activations: Value, part: int) -> Value:
        pairs = self.builder.bitcast(weights, ir.VectorType(I32, self.lanes))
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return self.code.intrinsic(name, total.type, total, pairs, activations)
