"""The norms, softmax and the sum of each row."""

from __future__ import annotations

import math
import numbers
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ggbench.ops.declaration import Operand, Pattern, Trial, shuffled_view
from ggbench.ops.dtypes import FLOATS, Array, DType
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.formula import Term, call, constant, operand
from ggbench.ops.options import REALS, WORDS, Option
from ggbench.ops.rowwise import FACTOR, TOTAL, VALUE, Reduction, RowFormula, RowOp
from ggbench.ops.tensors import Params, Shape, Tensor, format_shape, tensor, transpose
from ggbench.ops.tolerance import Tolerance

if TYPE_CHECKING:
    import numpy as np

    from ggbench.ops.row_bounds import Ball, Rows

NO_MASK = "none"
_MASK = Option("mask", WORDS, "A causal mask's dtype, or none. Axes 2 and 3 share it.", NO_MASK)
# From this length on, the bound of a row's sum has room for the error of `rough_decay`.
_SHORTEST_ROUGH_ROW = 1024


def uneven_rows(length: int, tilt: float = 1, whole: bool = False) -> Pattern:
    """Make a pattern in which each row has its own spread, and a level up to `tilt` times that."""

    def values(offsets: Array, chance: np.random.Generator) -> Array:
        import numpy as np

        row = offsets // length
        spread, level = 2 ** (row * 0.618 % 1 * 3 - 1), tilt * np.sin(2.4 * row + 1)
        drawn: Array = spread * (level + chance.uniform(-1, 1, len(row)))
        return np.copysign(np.ceil(abs(drawn)), drawn) if whole else drawn

    return Pattern(values, min(length, 1 << 16))


def _first_operand(default_shape: str) -> Operand:
    return Operand("x", default_shape=default_shape, draw=lambda node: uneven_rows(node.shape[0]))


def _summands(node: Tensor) -> Pattern:
    """Draw rows whose sums stay in f16's range. Long rows hold whole numbers, which sum exactly."""
    length = node.sources[0].shape[0]
    return uneven_rows(length, tilt=4 / math.sqrt(length), whole=length > 8192)


def causal_mask(node: Tensor) -> Pattern:
    """Make a causal mask, whose last row sees every column.

    Visible places get a small bias, so that a kernel which ignores the mask's values is caught.
    """
    length, rows, _, _ = node.sources[-1].shape

    def values(offsets: Array, chance: np.random.Generator) -> Array:
        import numpy as np

        seen = offsets % length <= offsets // length % rows + max(0, length - rows)
        return np.where(seen, chance.integers(-8, 1, len(offsets)) / 8, -np.inf)

    return Pattern(values, node.sources[-1].elements)


def mask_dtype(word: str, choices: Sequence[DType]) -> DType | None:
    if word == NO_MASK:
        return None
    for dtype in (d for d in choices if word in (d, *d.other_names.split())):
        return dtype
    raise InputError(str(unknown("mask", word, [NO_MASK, *choices])), _MASK.name)


def real_number(name: str, value: float, low: float) -> float:
    if not isinstance(value, numbers.Real) or not low <= value <= 1e30:
        raise InputError(f"{name} must be a number from {low:g} to 1e30, not {value!r}.", name)
    return float(value)


def _row_trials(op: RowOp, chance: random.Random, dtype: DType) -> Iterator[Trial]:
    def of(*shape: int) -> Tensor:
        return op(tensor(dtype, shape))

    odd = chance.randrange(133, 999, 2)
    yield Trial("odd rows", of(odd, 5, 2))
    yield Trial("a model's rows", of(4096, 3))
    yield Trial("rows of one", of(1, odd))
    yield Trial("many short rows", of(chance.randint(2, 3), 66_000))
    yield Trial("view", op(shuffled_view(chance, dtype, (chance.randint(2, 90), 5, 3, 2))))
    yield Trial("a mean of 100", of(72, 9), values="near 100")
    yield Trial("special values", of(9, 99), values="special")
    yield Trial("rows of any scale", of(256, 40), values="any scale")
    yield Trial("rows too long for registers", of(17_000 + 8 * odd, 2))
    yield Trial("a row of millions", of(2_100_000 + odd))
    yield Trial("one long row", of(25_000 + odd))
    yield Trial("transposed", op(transpose(tensor(dtype, (chance.randint(33, 63), odd, 2)))))


@dataclass(eq=False)
class _Normalisation(RowOp):
    examples = ("--shape 4096x4096 --eps 1e-5", "--dtype f32,f16 --backend cpu,torch")
    operands = (_first_operand("4096x4096"),)
    parameters = (Option("eps", REALS, "Added before the root.", "1e-5"),)

    eps: float = 1e-5

    def __post_init__(self) -> None:
        self.eps = real_number("eps", self.eps, 0)

    def _scaling(self, length: int) -> Reduction:
        factor = constant(1) / call("sqrt", TOTAL / length + self.eps)
        return Reduction("sum", VALUE * VALUE, factor, VALUE * FACTOR)

    def _factors(
        self, rows: Rows, squares: Array, doubt: Array, more: Array | float = 0
    ) -> list[Array]:
        """Compute 1 / root, and the two ends of its interval.

        `doubt` is the sum of the squared radii, and `more` widens the mean square.
        """
        import numpy as np

        least = np.maximum(np.sqrt(squares) - np.sqrt(doubt), 0) ** 2
        most = (np.sqrt(squares) + np.sqrt(doubt)) ** 2
        error = rows.sum_error(most) + more * rows.length
        totals = squares, np.maximum(least - error, 0), most + error
        return [1 / np.sqrt(total / rows.length + self.eps) for total in totals]

    @staticmethod
    def _scaled(value: Array, radius: Array, factors: Sequence[Array]) -> list[Array]:
        ends = value - radius, value + radius
        return [value * factors[0], *(end * factor for end in ends for factor in factors[1:])]

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [cls()(x)]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        yield from _row_trials(cls(), chance, dtype)
        yield Trial("a large eps", cls(0.5)(tensor(dtype, (chance.randint(2, 99), 4))))


class RmsNorm(_Normalisation):
    name, summary = "rms-norm", "Divide each row by its root mean square."

    def formula(self, node: Tensor) -> RowFormula:
        return RowFormula(operand(0), [self._scaling(node.shape[0])], operand(1))

    def flops(self, node: Tensor) -> int:
        return 3 * node.elements

    def summarise(self, rows: Rows, tolerance: Tolerance) -> Sequence[Array]:
        return self._factors(rows, *rows.sums(lambda x, radius: (x * x, radius * radius)))

    def expect(self, x: Ball, summary: Sequence[Array]) -> Sequence[Array]:
        return self._scaled(*x, summary)


class Norm(_Normalisation):
    name, summary = "norm", "Give each row a mean of 0 and a variance of 1."

    def formula(self, node: Tensor) -> RowFormula:
        # Two passes: the mean square less the squared mean would cancel.
        centring = Reduction("sum", VALUE, TOTAL / node.shape[0], VALUE - FACTOR)
        return RowFormula(operand(0), [centring, self._scaling(node.shape[0])], operand(1))

    def flops(self, node: Tensor) -> int:
        return 5 * node.elements

    def summarise(self, rows: Rows, tolerance: Tolerance) -> Sequence[Array]:
        total, magnitude, doubt = rows.sums(lambda x, radius: (x, abs(x), radius))
        mean, drift = total / rows.length, (doubt + rows.sum_error(magnitude + doubt)) / rows.length
        rounding = 2**-23 * abs(mean[:, None])  # Welford's method rounds a running mean
        squares, doubt = rows.sums(lambda x, r: ((x - mean[:, None]) ** 2, (r + rounding) ** 2))
        more = drift**2 + tolerance.per_input * mean**2
        return mean, drift, *self._factors(rows, squares, doubt, more)

    def expect(self, x: Ball, summary: Sequence[Array]) -> Sequence[Array]:
        mean, drift, *factors = summary
        return self._scaled(x.value - mean, x.radius + drift, factors)


@dataclass(eq=False)
class SoftMax(RowOp):
    name, summary = "soft-max", "The softmax of scale * x + mask along each row."
    examples = ("--shape 512x512x32 --mask f16 --scale 0.125", "--shape 32000 --dtype f32,f16")
    operands = (
        _first_operand("512x512x32"),
        Operand("mask", option=_MASK, draw=causal_mask, is_data=False, changes="mask"),
    )
    parameters = (Option("scale", REALS, "Multiplies x before the mask is added.", "1"),)
    tolerance = Tolerance(ulps=8, absolute=1e-37)  # an exponential may flush to zero

    scale: float = 1.0

    def __post_init__(self) -> None:
        self.scale = real_number("scale", self.scale, -1e30)

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        x, mask = sources[0], sources[-1]
        if mask.shape[0] != x.shape[0] or any(map(int.__mod__, x.shape, mask.shape)):
            raise InputError(
                f"a mask of {format_shape(mask.shape)} does not fit {format_shape(x.shape)}. Give "
                "it rows of the same length, and other lengths that divide those of x."
            )
        return super().result(x)

    def formula(self, node: Tensor) -> RowFormula:
        logit: Term = operand(0) if self.scale == 1 else operand(0) * self.scale
        is_rough = node.dtype.itemsize == 2 and node.shape[0] >= _SHORTEST_ROUGH_ROW
        reductions = (
            Reduction(
                "max", VALUE, TOTAL, call("rough_decay" if is_rough else "decay", VALUE - FACTOR)
            ),
            Reduction("sum", VALUE, constant(1) / TOTAL, VALUE * FACTOR),
        )
        masked = logit + operand(1) if node.sources[1:] else logit
        return RowFormula(masked, reductions, operand(len(node.sources)))

    def flops(self, node: Tensor) -> int:
        return (4 + len(node.sources) + (self.scale != 1)) * node.elements

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        has_own_rows = any(mask.shape[axis] == node.shape[axis] for mask in node.sources[1:])
        # A mask that repeated would no longer be causal.
        return None if has_own_rows else super().repeats_with(node, axis)

    def values(self, operands: Sequence[Ball], tolerance: Tolerance) -> Ball:
        import numpy as np

        x, *masks = operands
        logit = x.value * self.scale
        radius, magnitude = x.radius * abs(self.scale), abs(logit)
        for mask in masks:
            logit, radius = logit + mask.value, radius + mask.radius
            magnitude = magnitude + abs(mask.value)
        rounding = {DType.F16: 2**-10, DType.BF16: 2**-7}.get(tolerance.precision or DType.F32)
        radius = radius + np.where(np.isfinite(logit), (rounding or 2**-22) * magnitude, 0)
        return x._replace(value=logit, radius=radius)

    def summarise(self, rows: Rows, tolerance: Tolerance) -> Sequence[Array]:
        import numpy as np

        top = rows.maximum()[:, None]
        rounding = 2**-23 * abs(top)
        total, most = rows.sums(lambda x, r: (np.exp(x - top), np.exp(x - top + r + rounding)))
        # By Cauchy and Schwarz, the sum can fall by no larger a factor than it can rise.
        return top[:, 0], total, (most + rows.sum_error(most)) / total

    def expect(self, x: Ball, summary: Sequence[Array]) -> Sequence[Array]:
        import numpy as np

        top, total, factor = summary
        value = np.exp(x.value - top) / total
        factor = factor * np.exp(x.radius + 2**-23 * abs(top))
        return value, value / factor, value * factor

    def operand_params(self, node: Tensor) -> Params:
        params = super().operand_params(node)
        for mask in node.sources[1:]:
            params |= {_MASK.name: mask.dtype.value, "mask_shape": list(mask.shape)}
            if mask.shape == (*node.shape[:2], 1, 1):  # the command's own
                del params["mask_shape"]
        return params

    @classmethod
    def inputs(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> list[Tensor]:
        x, mask = tensor(dtypes[0], shape), mask_dtype(options[_MASK.name], FLOATS)
        return [x, tensor(mask, shape[:2])] if mask else [x]

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [soft_max(x)]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        yield from _row_trials(cls(), chance, dtype)
        odd = chance.randrange(21, 199, 2)
        for level in ("near 500", "near -500"):
            yield Trial(f"logits {level}", soft_max(tensor(dtype, (odd, 6))), values=level)
        masked = soft_max(tensor(dtype, (256 + odd, 24, 2)), tensor("f16", (256 + odd, 24)))
        yield Trial("any mask", masked, values={"mask": "any mask"})
        for mask, shape, scale in (
            (tensor("f16", (128, 12)), (128, 12, 3), 0.125),
            (tensor("f32", (odd, odd)), (odd, odd, 2), -1.7),
            (tensor("f16", (odd, 3, 2)), (odd, 3, 4, 2), 1),
            (tensor(dtype, (40,)), (40, 5), 0.3),
        ):
            about = f"a mask of {format_shape(mask.shape)} in {mask.dtype}"
            yield Trial(about, soft_max(tensor(dtype, shape), mask, scale))


class SumRows(RowOp):
    name, summary = "sum-rows", "The sum of each row."
    examples = ("--shape 11008x512", "--shape 4096x16K --dtype f32,f16 --ceiling")
    operands = (Operand("x", default_shape="4096x4096", draw=_summands),)
    tolerance = Tolerance()
    collapses = mostly_reads = True

    def formula(self, node: Tensor) -> RowFormula:
        return RowFormula(operand(0), [Reduction("sum", VALUE, TOTAL, FACTOR)], None)

    def flops(self, node: Tensor) -> int:
        return node.sources[0].elements

    def summarise(self, rows: Rows, tolerance: Tolerance) -> Sequence[Array]:
        import numpy as np

        total, magnitude, doubt, fractions = rows.sums(lambda x, r: (x, abs(x), r, x != x.round()))
        is_exact = (fractions == 0) & (doubt == 0) & (magnitude <= 2**24)  # in any order
        return total, np.where(is_exact, 0, doubt + rows.sum_error(magnitude + doubt))

    def expect(self, x: Ball, summary: Sequence[Array]) -> Sequence[Array]:
        total, error = summary
        return total, total - error, total + error

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [sum_rows(x)]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        return _row_trials(cls(), chance, dtype)


def rms_norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    """x / sqrt(mean(x²) + eps) in each row."""
    return RmsNorm(eps)(x)


def norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    """(x - mean) / sqrt(variance + eps) in each row."""
    return Norm(eps)(x)


def soft_max(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """The softmax of scale * x + mask in each row. The mask tiles over axes 1 to 3."""
    return SoftMax(scale)(x) if mask is None else SoftMax(scale)(x, mask)


def sum_rows(x: Tensor) -> Tensor:
    """The sum of each row, as `[1, ...]`."""
    return SumRows()(x)
