"""cast: the same values in another dtype, rounded to nearest even."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ggbench.ops.declaration import Operand, Trial, shuffled_view
from ggbench.ops.dtypes import FLOATS, DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.errors import InputError
from ggbench.ops.formula import operand
from ggbench.ops.tensors import Shape, Tensor, computed, tensor


@dataclass(eq=False)
class Cast(Elementwise):
    """The dtypes are a setting and no parameter, so that casts of one shape are compared."""

    name, summary = "cast", "Convert to another dtype, given as --dtype FROM:TO."
    examples = ("--shape 4096x4096 --dtype f32:f16,f32:bf16",)
    operands = (Operand("x", default_shape="4096x4096"),)
    default_dtype = "f32:f16"
    formula = operand(0)

    to: DType

    def __call__(self, *operands: Tensor, like: Tensor | None = None) -> Tensor:
        self.require_operands(operands)
        if self.to not in FLOATS:
            raise InputError(
                f"cast gives {' or '.join(FLOATS)}, not {self.to}. Change it.", "dtype"
            )
        return computed(self, self.to, operands[0].shape, *operands)

    def flops(self, node: Tensor) -> int:
        return 0

    def dtypes(self, node: Tensor) -> list[DType]:
        return [node.sources[0].dtype, self.to]

    @classmethod
    def dtype_count(cls) -> int:
        return 2

    @classmethod
    def from_options(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> Tensor:
        return cast(tensor(dtypes[0], shape), dtypes[1])

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [cast(x, DType.F16 if x.dtype is DType.F32 else DType.F32)]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        odd = chance.randrange(33, 999, 2)
        for to in FLOATS:
            yield Trial(f"to {to}", cast(tensor(dtype, (odd, 3)), to))
            yield Trial(f"a view to {to}", cast(shuffled_view(chance, dtype, (19, 5, 3, 2)), to))
            special = cast(tensor(dtype, [65536 + odd]), to)
            yield Trial(f"special values to {to}", special, values="extreme")


def cast(x: Tensor, dtype: str) -> Tensor:
    """A contiguous copy of `x` in `dtype`."""
    return Cast(DType.parse(dtype))(x)
