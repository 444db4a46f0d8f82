"""cont: a contiguous copy of a view, bit for bit."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ggbench.ops.dtypes import Array, DType
from ggbench.ops.recipe import Parameter, Recipe, Trial
from ggbench.ops.tensors import Op, Tensor, computed, permute, require_tensors, tensor, transpose

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference


class Cont(Op):
    name = "cont"

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        return reference.at(node.sources[0], indexes)


def cont(x: Tensor) -> Tensor:
    """A contiguous copy of `x`, which is usually a permuted view."""
    require_tensors("cont", x)
    return computed(Cont(), x.dtype, x.shape, x)


def _permuted_copy(x: Tensor, **options: tuple[int, ...]) -> Tensor:
    return cont(permute(x, options["permute"]))


def _trials(chance: random.Random, dtype: DType) -> Iterator[Trial]:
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


RECIPES = [
    Recipe(
        name="cont",
        summary="Copy a permuted tensor into contiguous memory.",
        build=_permuted_copy,
        trials=_trials,
        examples=("--shape 8192x8192", "--shape 256x256x1024 --permute 1,2,0,3 --dtype f32,f16"),
        parameters=(Parameter("permute", "axes", "1,0,2,3", "Where each axis moves to."),),
        default_shape="8192x8192",
    )
]
