"""swiglu and geglu: an activation of a, times b, rounded once."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from ggbench.ops.declaration import Operand, Trial, ValueRange, shuffled_view
from ggbench.ops.definitions.unary import Gelu, Silu, Unary
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import operand
from ggbench.ops.tensors import Tensor, tensor
from ggbench.ops.tolerance import Tolerance

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference


class Gated(Elementwise):
    """An activation of a, times b. Its tolerance, also on a peer, is that of the activation."""

    activation: ClassVar[type[Unary]]
    operands = (
        Operand("a", default_shape="11008x512", draw=lambda _: ValueRange(0.125, 4, signed=True)),
        Operand("b"),
    )
    examples = "--shape 11008x512", "--dtype f32,f16 --backend cpu,torch"

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        from ggbench.ops.bounds import expect_formula

        a, b = (reference.tiled(source, indexes, node.shape) for source in node.sources)
        tolerance = reference.tolerances.get(node) or self.tolerance or Tolerance()
        unrounded = replace(tolerance, may_stay_wide=tolerance.precision is not None)
        active = expect_formula(self.activation.formula, [a], DType.F32, unrounded)
        product = Tolerance(ulps=1, may_stay_wide=tolerance.may_stay_wide)
        return expect_formula(operand(0) * operand(1), [active, b], node.dtype, product)

    def flops(self, node: Tensor) -> int:
        return 2 * node.elements

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [cls()(x, tensor(x.dtype, x.shape))]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        op, odd = cls(), chance.randrange(33, 999, 2)

        def of(*shape: int) -> Tensor:
            return op(tensor(dtype, shape), tensor(dtype, shape))

        yield Trial("odd rows", of(odd, 3))
        yield Trial("in place", of(odd, 2), inplace=True)
        yield Trial("views", op(*(shuffled_view(chance, dtype, (17, 5, 3, 2)) for _ in "ab")))
        yield Trial("b is a row", op(tensor(dtype, (odd, 4)), tensor(dtype, [odd])))
        yield Trial("special values", of(65536 + odd), values="special")
        yield Trial("a of every magnitude", of(65536 + odd), values={"a": "extreme"})


class Swiglu(Gated):
    """The activation is not rounded before the product, so it needs silu's formula for f32."""

    name, summary = "swiglu", "Gated SiLU: silu(a) * b."
    activation, formula, tolerance = Silu, Silu.formula * operand(1), Silu.tolerance


class Geglu(Gated):
    name, summary = "geglu", "Gated GELU: gelu(a) * b."
    activation, formula, tolerance = Gelu, Gelu.formula * operand(1), Gelu.tolerance


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    """silu(a) * b, with b tiled over a."""
    return Swiglu()(a, b)


def geglu(a: Tensor, b: Tensor) -> Tensor:
    """gelu(a) * b, with b tiled over a."""
    return Geglu()(a, b)
