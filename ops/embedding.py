"""timestep-embedding: each timestep becomes a row of cosines, then sines."""

from __future__ import annotations

import numbers
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggbench.ops.dtypes import Array, DType
from ggbench.ops.errors import InputError
from ggbench.ops.recipe import Parameter, Recipe, Trial
from ggbench.ops.tensors import (
    Op,
    Params,
    Tensor,
    ValueRange,
    computed,
    format_shape,
    require_tensors,
    tensor,
)

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

MAX_DIM = 1 << 20  # kernels carry the frequencies as a table
_BOUND, _BOUND_PER_TIMESTEP = 1e-6, 2.5e-7  # the angle itself is only an f32


@dataclass(frozen=True, eq=False)
class TimestepEmbedding(Op):
    dim: int
    max_period: float

    name = "timestep-embedding"
    compute_bound = True

    @property
    def half(self) -> int:
        return self.dim // 2

    @property
    def params(self) -> Params:
        return {"dim": self.dim, "max_period": self.max_period}

    @property
    def input_range(self) -> ValueRange:
        return ValueRange(0, 1000)

    def frequencies(self) -> Array:
        """In f64."""
        import numpy as np

        exponents: Array = -np.arange(self.half) / max(1, self.half)
        return float(self.max_period) ** exponents

    def bytes_moved(self, node: Tensor) -> int:
        return super().bytes_moved(node) if self.half else node.size_bytes

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        import numpy as np

        from ggbench.ops.bounds import bounded, wide

        row, column = np.divmod(indexes, self.dim)
        timesteps = reference.at(node.sources[0], row)
        frequency = np.concatenate([self.frequencies(), self.frequencies(), [0]])[column]
        t, padding = wide(timesteps.value), column == 2 * self.half
        with np.errstate(invalid="ignore"):
            value = np.where(column < self.half, np.cos(t * frequency), np.sin(t * frequency))
            error = _BOUND + _BOUND_PER_TIMESTEP * np.abs(t) * np.maximum(frequency, 1)
            error += (timesteps.ends[-1] - timesteps.ends[0]) * frequency
        value[padding] = error[padding] = 0
        return bounded(
            value, value - error, value + error, node.dtype, reference.tolerances.get(node)
        )


def timestep_embedding(t: Tensor, dim: int, max_period: float = 10000) -> Tensor:
    """f32 timesteps `[N]` give `[dim, N]`: cosines, sines, and a zero if `dim` is odd."""
    require_tensors("timestep_embedding", t)
    if t.dtype is not DType.F32 or t.elements != t.shape[0]:
        raise InputError(
            f"timesteps are one axis of f32, not {t.dtype} of shape {format_shape(t.shape)}. "
            "Use dtype f32 and a plain size."
        )
    if not isinstance(dim, numbers.Integral) or not 1 <= dim <= MAX_DIM:
        raise InputError(f"dim must be a whole number from 1 to {MAX_DIM:,}, not {dim!r}.")
    if not isinstance(max_period, numbers.Real) or not 1e-30 < max_period < 1e30:
        raise InputError(
            f"the period must be positive and below 1e30, not {max_period!r}. Try 10000."
        )
    period = int(max_period) if max_period % 1 == 0 and max_period < 2**53 else float(max_period)
    return computed(TimestepEmbedding(int(dim), period), DType.F32, (dim, t.elements), t)


def _trials(chance: random.Random, dtype: DType) -> Iterator[Trial]:
    for dim in (1, 2, 3, 15, 320, chance.randrange(33, 199, 2), chance.randrange(1000, 1300, 2)):
        t = tensor(dtype, (chance.randint(1, 70),))
        yield Trial(f"dim {dim}", timestep_embedding(t, dim, chance.choice((100, 10000))))
    yield Trial("special values", timestep_embedding(tensor(dtype, (999,)), 33), values="special")
    yield Trial("larger than cache", timestep_embedding(tensor(dtype, (27001,)), 320))


RECIPES = [
    Recipe(
        name="timestep-embedding",
        summary="Cosines and sines of each timestep.",
        build=timestep_embedding,
        trials=_trials,
        examples=("--size 64K --dim 320 --max-period 10000",),
        parameters=(
            Parameter("dim", "number", "320", "Values per timestep."),
            Parameter("max_period", "number", "10000", "Sets the lowest frequency."),
        ),
        dtypes=(DType.F32,),
        default_shape="64K",
    )
]
