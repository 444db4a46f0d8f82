"""How an op presents itself to the command line and to the conformance run."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ggbench.ops.dtypes import DType
from ggbench.ops.tensors import Tensor, permute, tensor

DEFAULT_SIZE = "64M"


@dataclass(frozen=True)
class Parameter:
    """An option of one op, handed to `Recipe.build` under its name."""

    name: str
    kind: Literal["number", "pair", "axes", "word"]  # 3; 2x2 or 2; 1,0,2,3; avg
    default: str | None
    help: str


@dataclass(frozen=True)
class Trial:
    """One conformance case."""

    about: str
    outputs: Tensor | Sequence[Tensor]
    inplace: bool = False
    # special: infinities, NaN, zeros and subnormals too. extreme: also every magnitude.
    values: Literal["ordinary", "special", "extreme"] = "ordinary"


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    build: Callable[..., Tensor]  # from the input tensors, then the parameters by name
    trials: Callable[[random.Random, DType], Iterator[Trial]]
    examples: tuple[str, ...]  # options, as typed after the name
    parameters: tuple[Parameter, ...] = ()
    operands: int = 1
    elementwise: bool = False  # so it can run in place
    dtypes: tuple[DType, ...] = tuple(DType)
    default_shape: str = DEFAULT_SIZE


def shuffled_view(chance: random.Random, dtype: DType, shape: Sequence[int]) -> Tensor:
    """A tensor of four-axis `shape` whose memory is in another order."""
    axes = chance.sample(range(4), 4)
    return permute(tensor(dtype, [shape[axis] for axis in axes]), axes)
