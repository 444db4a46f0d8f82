"""timestep-embedding: each timestep becomes a row of cosines, then sines."""

from __future__ import annotations

import numbers
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggbench.ops.declaration import Op, Operand, Trial, ValueRange
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.errors import InputError
from ggbench.ops.options import COUNTS, REALS, Option
from ggbench.ops.tensors import Tensor, format_shape, tensor

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

MAX_DIM = 1 << 20  # kernels carry the frequencies as a table
_BOUND, _BOUND_PER_RADIAN = 1e-6, 2.5e-7  # the angle itself is only an f32


@dataclass(eq=False)
class TimestepEmbedding(Op):
    name, summary = "timestep-embedding", "Cosines and sines of each timestep."
    examples = ("--size 64K --dim 320 --max-period 10000",)
    operands = (Operand("t", (DType.F32,), "64K", draw=lambda node: ValueRange(0, 1000)),)
    parameters = (
        Option("dim", COUNTS, "Values per timestep.", "320"),
        Option("max_period", REALS, "Sets the lowest frequency.", "10000"),
    )
    verified_by = "row"
    compute_bound = True

    dim: int
    max_period: float

    def __post_init__(self) -> None:
        dim, period = self.dim, self.max_period
        if not isinstance(dim, numbers.Integral) or not 1 <= dim <= MAX_DIM:
            raise InputError(
                f"dim must be a whole number from 1 to {MAX_DIM:,}, not {dim!r}.", "dim"
            )
        if not isinstance(period, numbers.Real) or not 1e-30 < period < 1e30:
            raise InputError(
                f"the period must be positive and below 1e30, not {period!r}. Try 10000.",
                "max_period",
            )
        self.dim = int(dim)
        self.max_period = int(period) if period % 1 == 0 and period < 2**53 else float(period)

    @property
    def half(self) -> int:
        return self.dim // 2

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        (t,) = sources
        if t.elements != t.shape[0]:
            raise InputError(
                f"timesteps are one axis, not {format_shape(t.shape)}. Use a plain size.", "shape"
            )
        return DType.F32, (self.dim, t.elements)

    def frequencies(self) -> Array:
        """The frequency of each cosine and sine pair, in f64."""
        import numpy as np

        exponents: Array = -np.arange(self.half) / max(1, self.half)
        return float(self.max_period) ** exponents

    def as_sines(self) -> tuple[Array, Array]:
        """Give each column's frequency and phase, with which it is sin(t * frequency + phase)."""
        import numpy as np

        frequencies = np.concatenate([self.frequencies(), self.frequencies(), [0]])[: self.dim]
        return frequencies, np.where(np.arange(self.dim) < self.half, np.pi / 2, 0)

    def bytes_moved(self, node: Tensor) -> int:
        return super().bytes_moved(node) if self.half else node.size_bytes

    def flops(self, node: Tensor) -> int:
        return 3 * self.half * node.shape[1]

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        return [0] if axis == 1 else None

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        import numpy as np

        from ggbench.ops.bounds import bounded, wide

        row, column = np.divmod(indexes, self.dim)
        timesteps = reference.at(node.sources[0], row)
        frequency, tolerance = self.as_sines()[0][column], reference.tolerances.get(node)
        per_radian = _BOUND_PER_RADIAN + (tolerance.per_input if tolerance else 0)
        t, padding = wide(timesteps.value), column == 2 * self.half
        with np.errstate(invalid="ignore"):
            value = np.where(column < self.half, np.cos(t * frequency), np.sin(t * frequency))
            # An f32 exponential loses precision in proportion to its exponent.
            exponent = np.abs(np.log(frequency, where=~padding, out=np.zeros(len(t))))
            error = _BOUND + per_radian * np.abs(t) * frequency * (1 + exponent)
            error += (timesteps.ends[-1] - timesteps.ends[0]) * frequency
        value[padding] = error[padding] = 0
        return bounded(value, value - error, value + error, node.dtype, tolerance)

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        """Make a result of x's shape, since the timesteps themselves have no rows."""
        dim, timesteps, *_ = x.shape
        return [] if x.base else [cls(dim, 10000)(tensor(x.dtype, [timesteps]))]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        for dim in (
            1,
            2,
            3,
            15,
            320,
            chance.randrange(33, 199, 2),
            chance.randrange(1000, 1300, 2),
        ):
            t = tensor(dtype, (chance.randint(1, 70),))
            yield Trial(f"dim {dim}", timestep_embedding(t, dim, chance.choice((100, 10000))))
        yield Trial(
            "special values", timestep_embedding(tensor(dtype, (999,)), 33), values="special"
        )
        yield Trial("larger than cache", timestep_embedding(tensor(dtype, (27001,)), 320))
        yield Trial("more timesteps than a grid's y", cls(2, 100)(tensor(dtype, (65537,))))


def timestep_embedding(t: Tensor, dim: int, max_period: float = 10000) -> Tensor:
    """f32 timesteps `[N]` give `[dim, N]`: cosines, sines, and a zero if `dim` is odd."""
    return TimestepEmbedding(dim, max_period)(t)
