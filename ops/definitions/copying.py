"""cont: a contiguous copy of a view, bit for bit."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ggbench.ops.declaration import Op, Operand, Trial
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.errors import blaming
from ggbench.ops.options import PERMUTATION, Option
from ggbench.ops.tensors import Shape, Tensor, permute, tensor, transpose

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference


_PERMUTE = Option("permute", PERMUTATION, "Where each axis moves to.", "1,0,2,3")


class Cont(Op):
    name, summary = "cont", "Copy a permuted tensor into contiguous memory."
    examples = "--shape 8192x8192", "--shape 256x256x1024 --permute 1,2,0,3 --dtype f32,f16"
    operands = (Operand("x", default_shape="8192x8192", option=_PERMUTE),)

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        return sources[0].dtype, sources[0].shape

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        return reference.at(node.sources[0], indexes)

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        return [axis]

    @classmethod
    def inputs(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> list[Tensor]:
        with blaming(_PERMUTE.name):
            return [permute(tensor(dtypes[0], shape), options[_PERMUTE.name])]

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [cont(x)]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        def transposed(*shape: int) -> Tensor:
            return cont(transpose(tensor(dtype, shape)))

        for axes in itertools.permutations(range(4)):
            x = tensor(dtype, [chance.choice((2, 3, 5, 8, 9, 17, 33)) for _ in range(4)])
            yield Trial(f"permutation {','.join(map(str, axes))}", cont(permute(x, axes)))
        yield Trial("two elements", transposed(2))
        yield Trial("whole tiles, special values", transposed(256, 256), values="extreme")
        yield Trial(
            "ragged tiles", transposed(chance.randrange(65, 399, 2), chance.randrange(513, 799, 2))
        )
        yield Trial("many small matrices", transposed(1, 2, 70001))
        yield Trial("larger than cache", transposed(3001, chance.randrange(2801, 2999, 2)))
        for head in (40, 64):
            heads = permute(tensor(dtype, (head, 12, 500_000 // head + 1)), (0, 2, 1, 3))
            few = permute(tensor(dtype, (head, 3, 31, 2)), (0, 2, 1, 3))
            yield Trial(f"heads of {head} swapped with tokens", cont(few))
            yield Trial(f"heads of {head} swapped with many tokens", cont(heads))
        sides = [transposed(side, 37 - side) for side in range(1, 37)]
        yield Trial("every side of a transpose up to 36", sides, systematic=True)


def cont(x: Tensor) -> Tensor:
    """A contiguous copy of `x`, which is usually a permuted view."""
    return Cont()(x)
