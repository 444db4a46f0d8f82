"""add, sub, mul and div. The result has a's shape and dtype, and is exact."""

import random
from collections.abc import Iterator
from functools import partial

from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import call, operand
from ggbench.ops.recipe import Recipe, Trial, shuffled_view
from ggbench.ops.tensors import Tensor, tensor

BINARY = {
    name: Elementwise(name, call(name, operand(0), operand(1)))
    for name in ("add", "sub", "mul", "div")
}


def add(a: Tensor, b: Tensor) -> Tensor:
    """Add two tensors: a + b, with b tiled over a."""
    return BINARY["add"](a, b)


def sub(a: Tensor, b: Tensor) -> Tensor:
    """Subtract two tensors: a - b, with b tiled over a."""
    return BINARY["sub"](a, b)


def mul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two tensors: a * b, with b tiled over a."""
    return BINARY["mul"](a, b)


def div(a: Tensor, b: Tensor) -> Tensor:
    """Divide two tensors: a / b, with b tiled over a."""
    return BINARY["div"](a, b)


def _trials(op: Elementwise, chance: random.Random, dtype: DType) -> Iterator[Trial]:
    def of(*shape: int) -> Tensor:
        return tensor(dtype, shape)

    odd, rows = chance.randrange(33, 999, 2), chance.randint(2, 9)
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
    for other in DType:
        if other is not dtype:
            yield Trial(f"b in {other}", op(of(odd, rows), tensor(other, (odd, rows))))
    if op.name == "add":
        yield Trial("larger than cache", op(of(8200 + odd, 1100), of(8200 + odd)))


RECIPES = [
    Recipe(
        name=build.__name__,
        summary=build.__doc__ or "",
        build=build,
        trials=partial(_trials, BINARY[build.__name__]),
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
