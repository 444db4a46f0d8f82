"""Element-wise ops: a formula applied to operands that tile over the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ggbench.ops.declaration import Op
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.errors import InputError
from ggbench.ops.formula import Term
from ggbench.ops.tensors import Tensor, computed, format_shape
from ggbench.ops.tolerance import Tolerance

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference


class Elementwise(Op):
    """An op on each element. Operands widen to f32, and the formula's value is rounded once."""

    formula: Term
    tolerance: Tolerance | None = None  # None: exact

    def formula_for(self, dtype: DType) -> Term:
        """Give the formula, or a cheaper one that keeps the bound once it is rounded to `dtype`."""
        return self.formula

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        from ggbench.ops.bounds import expect_formula

        operands = [reference.tiled(source, indexes, node.shape) for source in node.sources]
        tolerance = reference.tolerances.get(node, self.tolerance)
        return expect_formula(self.formula, operands, node.dtype, tolerance)

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        return [axis] * len(node.sources)

    def flops(self, node: Tensor) -> int:
        return node.elements

    def __call__(self, *operands: Tensor, like: Tensor | None = None) -> Tensor:
        """The result has the shape and dtype of `like`, by default the first operand."""
        self.require_operands(operands)
        whole = like or operands[0]
        for tile in operands:
            _require_tiling(tile, whole)
        return computed(self, whole.dtype, whole.shape, *operands)


def _require_tiling(tile: Tensor, whole: Tensor) -> None:
    for axis, (length, period) in enumerate(zip(whole.shape, tile.shape, strict=True)):
        if length % period:
            raise InputError(
                f"shape {format_shape(tile.shape)} does not tile {format_shape(whole.shape)}: on "
                f"axis {axis}, {length} is no multiple of {period}. Choose lengths that divide "
                "the larger shape's; shapes go fastest axis first.",
                "b_shape",
            )
