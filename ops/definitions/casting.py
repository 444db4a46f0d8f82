"""cast: the same values in another dtype, rounded to nearest even, or quantised as ggml does."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ggbench.ops.declaration import Op, Operand, Trial, in_blocks, shuffled_view
from ggbench.ops.definitions.reductions import uneven_rows
from ggbench.ops.dtypes import FLOATS, QUANTISED, Array, DType, any_of
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.errors import InputError
from ggbench.ops.formula import operand
from ggbench.ops.tensors import Shape, Tensor, computed, require_tensors, tensor

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

ENCODED = DType.Q8_0, DType.Q4_0  # the others need a search, whose result nothing defines


@dataclass(eq=False)
class Conversion(Op):
    """Converts between dtypes. They are a setting, not a parameter, so that casts are compared."""

    name = "cast"

    to: DType

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        return self.to, sources[0].shape

    def flops(self, node: Tensor) -> int:
        return 0

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        return [axis]

    def dtypes(self, node: Tensor) -> list[DType]:
        return [node.sources[0].dtype, self.to]


class Quantise(Conversion):
    """Converts floats to blocks. With a tolerance, a value between two levels may take either."""

    operands = (Operand("x", draw=lambda node: uneven_rows(node.dtype.block_elements, tilt=0.3)),)

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        import numpy as np

        from ggbench.ops.bounds import Expected, wide
        from ggbench.ops.row_bounds import Ball

        length = self.to.block_elements
        found = reference.at(
            node.sources[0], (indexes[:, None] * length + np.arange(length)).ravel()
        )
        x, radius = (part.reshape(-1, length) for part in Ball.around(found))
        value, peak = self.to.encoded(x), abs(x).max(axis=1, keepdims=True)
        if radius.any():  # then even the scale is open, and only the step is known
            step = (peak + radius.max(axis=1, keepdims=True)) / (
                100 if self.to is DType.Q8_0 else 7
            )
            return Expected(value, (x - radius - step - 2**-17, x + radius + step + 2**-17))
        if node not in reference.tolerances:
            return Expected(value)
        nudge = np.where(abs(x) < 0.999 * peak, 2**-18, 0)  # the peak sets the scale
        ends = [wide(self.to.encoded(x * (1 + sign * nudge))) for sign in (-1, 1)]
        return Expected(value, (np.minimum(*ends), np.maximum(*ends)))


class Dequantise(Conversion):
    operands = (Operand("x", QUANTISED),)

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        from ggbench.ops.bounds import expect_formula

        decoded = reference.at(node.sources[0], indexes)
        return expect_formula(operand(0), [decoded], self.to, reference.tolerances.get(node))


class Cast(Conversion, Elementwise):
    """Converts between floats. It also declares the command for the two other conversions."""

    summary = "Convert to another dtype, given as --dtype FROM:TO."
    examples = "--shape 4096x4096 --dtype f32:f16,f32:q8_0", "--dtype q4_K:f32,q6_K:f32"
    operands = (Operand("x", FLOATS + QUANTISED, "4096x4096"),)
    default_dtype = "f32:f16"
    formula = operand(0)

    def __call__(self, *operands: Tensor, like: Tensor | None = None) -> Tensor:
        self.require_operands(operands)
        return computed(self, self.to, operands[0].shape, *operands)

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
            view = shuffled_view(chance, dtype, (in_blocks(dtype, 19), 5, 3, 2))
            yield Trial(f"to {to}", cast(tensor(dtype, (in_blocks(dtype, odd), 3)), to))
            yield Trial(f"a view to {to}", cast(view, to))
            if not dtype.is_quantised:
                special = cast(tensor(dtype, [65536 + odd]), to)
                yield Trial(f"special values to {to}", special, values="extreme")
        if dtype.is_quantised:
            yield Trial("many rows", cast(tensor(dtype, (1024, 77)), DType.F32))
            yield Trial("any scale", cast(tensor(dtype, (1024, 19)), DType.F32), values="any scale")
        for to in () if dtype.is_quantised else ENCODED:
            yield Trial(f"to {to}", cast(tensor(dtype, (in_blocks(to, odd), 3)), to))
            yield Trial(f"a view to {to}", cast(shuffled_view(chance, dtype, (96, 5, 3, 2)), to))
            yield Trial(f"many rows to {to}", cast(tensor(dtype, (2080, 1013)), to), threads=3)
            blocks = cast(tensor(dtype, (256, 99)), to)
            yield Trial(f"blocks of any scale to {to}", blocks, values="any scale")


def cast(x: Tensor, dtype: str) -> Tensor:
    """A contiguous copy of `x` in `dtype`: a float, or from a float also q8_0 or q4_0."""
    require_tensors("cast", x)
    to, targets = DType.parse(dtype), FLOATS if x.dtype.is_quantised else FLOATS + ENCODED
    if to not in targets:
        raise InputError(
            f"from {x.dtype}, cast gives {any_of(targets)}, not {to}. Change it, as in "
            f"{f'{x.dtype}:f32' if x.dtype.is_quantised else 'f32:q8_0'}.",
            "dtype",
        )
    if to.is_quantised:
        return Quantise(to)(x)
    return Dequantise(to)(x) if x.dtype.is_quantised else Cast(to)(x)
