"""add, sub, mul and div. The result has a's shape and dtype, and is exact."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from ggbench.ops.declaration import Operand, Trial, every_view, shuffled_view
from ggbench.ops.dtypes import FLOATS, DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import operand
from ggbench.ops.options import SHAPE, Option
from ggbench.ops.tensors import Shape, Tensor, tensor


class Binary(Elementwise):
    operands = (
        Operand("a"),
        Operand("b", option=Option("b_shape", SHAPE, "The shape of b, which tiles over a.")),
    )
    examples = (
        "--dtype f16 --size 500M",
        "--dtype f32,f16,f16:f32 --size 500M",
        "--shape 4096x512 --b-shape 4096 --backend cpu,torch",
        "--size 4K..1G:4 -o sweep.csv",
    )

    @classmethod
    def inputs(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> list[Tensor]:
        return [tensor(dtypes[0], shape), tensor(dtypes[1], options["b_shape"] or shape)]

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [cls()(x, tensor(x.dtype, x.shape))]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        def of(*shape: int) -> Tensor:
            return tensor(dtype, shape)

        op, odd, rows = cls(), chance.randrange(33, 999, 2), chance.randint(2, 9)
        yield Trial("odd length", op(of(odd), of(odd)))
        yield Trial("in place", op(of(odd, rows), of(odd, rows)), inplace=True)
        yield Trial("special values", op(of(65536 + odd), of(65536 + odd)), values="extreme")
        yield Trial("row", op(of(64, rows), of(64)))
        yield Trial("odd row", op(of(odd, rows), of(odd)))
        yield Trial("column", op(of(odd, rows), of(1, rows)))
        yield Trial("one element", op(of(odd), of(1)))
        tile = [chance.randint(1, 5) for _ in range(4)]
        shape = [length * chance.randint(1, 3) for length in tile]
        yield Trial("tiling", op(of(*shape), of(*tile)))
        yield Trial(
            "views", op(shuffled_view(chance, dtype, shape), shuffled_view(chance, dtype, tile))
        )
        for other in FLOATS:
            if other is not dtype:
                yield Trial(f"b in {other}", op(of(odd, rows), tensor(other, (odd, rows))))
        other = DType.F16 if dtype is DType.F32 else DType.F32
        mixed = op(of(odd, 70), tensor(other, [odd]))
        yield Trial(f"special values, b a row in {other}", mixed, values="extreme")
        if cls is Add:
            yield Trial("larger than cache", op(of(8200 + odd, 1100), of(8200 + odd)))
        whole = 18, 6, 4, 6
        for about, smaller in (("broadcast", (1, 1, 1, 1)), ("tiling", (9, 3, 2, 2))):
            tiles = list(itertools.product(*zip(whole, smaller, strict=True)))[1:]
            outputs = [op(of(*whole), of(*lengths)) for lengths in tiles]
            yield Trial(f"{about} on every set of axes", outputs, systematic=True)
        for about, views in every_view(dtype, (9, 4, 3, 2)).items():
            yield Trial(f"b as {about}", [op(of(*b.shape), b) for b in views], systematic=True)


class Add(Binary):
    name, summary = "add", "Add two tensors: a + b, with b tiled over a."
    formula = operand(0) + operand(1)


class Sub(Binary):
    name, summary = "sub", "Subtract two tensors: a - b, with b tiled over a."
    formula = operand(0) - operand(1)


class Mul(Binary):
    name, summary = "mul", "Multiply two tensors: a * b, with b tiled over a."
    formula = operand(0) * operand(1)


class Div(Binary):
    name, summary = "div", "Divide two tensors: a / b, with b tiled over a."
    formula = operand(0) / operand(1)


def add(a: Tensor, b: Tensor) -> Tensor:
    """Add two tensors: a + b, with b tiled over a."""
    return Add()(a, b)


def sub(a: Tensor, b: Tensor) -> Tensor:
    """Subtract two tensors: a - b, with b tiled over a."""
    return Sub()(a, b)


def mul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two tensors: a * b, with b tiled over a."""
    return Mul()(a, b)


def div(a: Tensor, b: Tensor) -> Tensor:
    """Divide two tensors: a / b, with b tiled over a."""
    return Div()(a, b)
