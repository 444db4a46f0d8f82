"""Element-wise ops: a formula applied to operands that tile over the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggbench.ops.dtypes import Array
from ggbench.ops.errors import InputError
from ggbench.ops.formula import Term, operand
from ggbench.ops.recipe import Recipe
from ggbench.ops.tensors import Op, Tensor, computed, format_shape, require_tensors

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """Operands widen to f32, and the formula's value rounds once to the result's dtype."""

    name: str
    formula: Term

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        from ggbench.ops.bounds import expect_formula

        operands = [reference.tiled(source, indexes, node.shape) for source in node.sources]
        return expect_formula(self.formula, operands, node.dtype)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        require_tensors(self.name, a, b)
        require_tiling(b, a)
        return computed(self, a.dtype, a.shape, a, b)


def require_tiling(tile: Tensor, whole: Tensor) -> None:
    for axis, (length, period) in enumerate(zip(whole.shape, tile.shape, strict=True)):
        if length % period:
            raise InputError(
                f"shape {format_shape(tile.shape)} does not tile {format_shape(whole.shape)}: on "
                f"axis {axis}, {length} is no multiple of {period}. Choose lengths that divide "
                "the first operand's; shapes go fastest axis first."
            )


_A, _B = operand(0), operand(1)
_ADD = Elementwise("add", _A + _B)
_SUB = Elementwise("sub", _A - _B)
_MUL = Elementwise("mul", _A * _B)
_DIV = Elementwise("div", _A / _B)


def add(a: Tensor, b: Tensor) -> Tensor:
    """Add two tensors: a + b, with b tiled over a."""
    return _ADD(a, b)


def sub(a: Tensor, b: Tensor) -> Tensor:
    """Subtract two tensors: a - b, with b tiled over a."""
    return _SUB(a, b)


def mul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two tensors: a * b, with b tiled over a."""
    return _MUL(a, b)


def div(a: Tensor, b: Tensor) -> Tensor:
    """Divide two tensors: a / b, with b tiled over a."""
    return _DIV(a, b)


RECIPES = [
    Recipe(
        name=build.__name__,
        summary=build.__doc__ or "",
        build=build,
        operands=2,
        elementwise=True,
        examples=(
            "--dtype f16 --size 500M",
            "--dtype f32,f16,f16:f32 --size 500M",
            "--shape 4096x512 --b-shape 4096 --backend cpu,torch",
            "--size 4K..1G:4 -o sweep.csv",
        ),
    )
    for build in (add, sub, mul, div)
]
