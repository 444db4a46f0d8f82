"""rope: turns pairs of each head's elements by angles that grow with the token's position."""

from __future__ import annotations

import numbers
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ggbench.ops.declaration import Op, Operand, Trial, ValueRange, shuffled_view
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.options import COUNTS, REALS, WORDS, Option
from ggbench.ops.tensors import Params, Shape, Tensor, format_shape, require_tensors, tensor

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

MODES = "normal", "neox"
MAX_DIMS = 1 << 15  # kernels keep a token's cosines and sines on the stack
_CONTEXT = 4096  # generated positions lie below this, or below the number of tokens


@dataclass(eq=False)
class Rope(Op):
    name, summary = "rope", "Rotary position embedding of [head size, heads, tokens]."
    examples = ("--shape 128x32x512 --mode neox --n-dims 128 --freq-base 10000",)
    operands = (
        Operand("x", default_shape="128x32x512"),
        Operand(
            "positions",
            (DType.I32,),
            draw=lambda node: ValueRange(0, max(_CONTEXT, node.shape[2])),
            changes="ids",
        ),
    )
    parameters = (
        Option("n_dims", COUNTS, "How many of a head's elements turn. [default: all]"),
        Option("mode", WORDS, "normal pairs neighbours, and neox the two halves.", "normal"),
        Option("freq_base", REALS, "Sets the lowest frequency.", "10000"),
    )

    n_dims: int
    mode: str
    freq_base: float

    def __post_init__(self) -> None:
        dims, base = self.n_dims, self.freq_base
        if not isinstance(dims, numbers.Integral) or dims % 2 or not 2 <= dims <= MAX_DIMS:
            raise InputError(
                f"rope turns an even number of a head's elements, from 2 to {MAX_DIMS:,}, not "
                f"{dims!r}. Set --n-dims, or use a shape such as 128x32x512.",
                "n_dims",
            )
        if self.mode not in MODES:
            raise InputError(str(unknown("mode", str(self.mode), MODES)), "mode")
        if not isinstance(base, numbers.Real) or not 1 <= base < 1e30:
            raise InputError(
                f"the base must be from 1 to 1e30, not {base!r}. Try 10000.", "freq_base"
            )
        self.n_dims = int(dims)
        self.freq_base = int(base) if base % 1 == 0 and base < 2**53 else float(base)

    @property
    def half(self) -> int:
        return self.n_dims // 2

    def frequencies(self) -> Array:
        """The frequency of each pair, in f64."""
        import numpy as np

        exponents: Array = -np.arange(self.half) / self.half
        return float(self.freq_base) ** exponents

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        x, positions = sources
        if self.n_dims > x.shape[0]:
            raise InputError(
                f"n_dims is {self.n_dims}, but a head has {x.shape[0]} elements. Lower it.",
                "n_dims",
            )
        if positions.shape != (x.shape[2], 1, 1, 1):
            raise InputError(
                f"{format_shape(x.shape)} has {x.shape[2]} tokens on axis 2, so it needs that many "
                f"positions, not {format_shape(positions.shape)}."
            )
        return x.dtype, x.shape

    def flops(self, node: Tensor) -> int:
        return 3 * self.n_dims * node.elements // node.shape[0]

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        return [axis, 0 if axis == 2 else None] if axis else None

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        import numpy as np

        from ggbench.ops.bounds import bounded, wide
        from ggbench.ops.row_bounds import Ball

        (x, positions), (length, heads, tokens, _) = node.sources, node.shape
        column = indexes % length
        turns, distance = column < self.n_dims, self.half if self.mode == "neox" else 1
        pair = column % self.half if self.mode == "neox" else column // 2 % self.half
        side = np.where(column // distance % 2, 1, -1) * turns  # -1 for the first of a pair
        position = wide(reference.at(positions, indexes // (length * heads) % tokens).value)
        angle = position * (frequency := self.frequencies()[pair])
        with np.errstate(all="ignore"):
            other = Ball.around(reference.at(x, indexes - side * distance))
            own = Ball.around(reference.at(x, indexes))
            turned = own.value * np.cos(angle) + side * other.value * np.sin(angle)
            # The angle is an f32, from an exponential or from a running product.
            slip = 1e-6 + 2**-23 * abs(angle) * (2 + abs(np.log(frequency)) + pair)
            slip += getattr(reference.tolerances.get(node), "per_input", 0)
            size = abs(own.value) + abs(other.value)
            error = np.where(np.isfinite(size), slip * size + 2**-148, 0) + other.radius
            value, error = (
                np.where(turns, turned, own.value),
                np.where(turns, error, 0) + own.radius,
            )
            return bounded(value, value - error, value + error, node.dtype, None)

    def operand_params(self, node: Tensor) -> Params:
        params = super().operand_params(node)
        params.pop("positions_shape", None)
        return params

    @classmethod
    def from_options(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> Tensor:
        return rope(tensor(dtypes[0], shape), tensor(DType.I32, [shape[2]]), **options)

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        dims = min(x.shape[0] // 2 * 2, 256)
        return [_at_any_positions(x, dims, mode) for mode in MODES if dims]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        for mode in MODES:
            dims = chance.randrange(6, 99, 4)
            for about, x, turned, base in (
                ("a model's heads", tensor(dtype, (128, 9, 5)), 128, 10_000),
                ("part of each head", tensor(dtype, (dims + 10, 3, 4, 2)), dims, 500_000),
                ("one pair", tensor(dtype, (2, 1, 40_000)), 2, 10_000),
                ("view", shuffled_view(chance, dtype, (24, 5, 3, 2)), 16, 77.5),
            ):
                yield Trial(f"{about}, {mode}", _at_any_positions(x, turned, mode, base))
            special = _at_any_positions(tensor(dtype, (12, 4, 9)), 8, mode)
            yield Trial(f"special values, {mode}", special, values="special")
            far = _at_any_positions(tensor(dtype, (64, 2, 50)), 64, mode, 500_000)
            yield Trial(f"far and negative positions, {mode}", far, values={"positions": "far"})


def _at_any_positions(x: Tensor, n_dims: int, mode: str, freq_base: float = 10000) -> Tensor:
    return rope(x, tensor(DType.I32, [x.shape[2]]), n_dims, mode, freq_base)


def rope(
    x: Tensor,
    positions: Tensor,
    n_dims: int | None = None,
    mode: str = "normal",
    freq_base: float = 10000.0,
) -> Tensor:
    """Rotate pairs in `x` `[head size, heads, tokens]` by the i32 `positions` `[tokens]`."""
    require_tensors("rope", x)
    return Rope(x.shape[0] if n_dims is None else n_dims, mode, freq_base)(x, positions)
