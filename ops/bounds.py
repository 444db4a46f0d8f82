"""Right values, and the interval around each that still counts as right.

An inexact step widens the interval by its tolerance. Every later step carries it on, and every
rounding to a dtype rounds both ends, so a 16-bit chain usually admits a single value again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ggbench.ops.dtypes import Array, DType, bits
from ggbench.ops.formula import Term, evaluate
from ggbench.ops.tolerance import INPUT_CAP, Tolerance

wide = DType.decoded


@dataclass(frozen=True)
class Expected:
    value: Array  # in the tensor's dtype; quantised blocks have a line of the interval each
    # As f64; None when only `value` is right. From NaN to infinity admits anything.
    interval: tuple[Array, Array] | None = None
    copied: bool = False  # no arithmetic was done, so even a NaN's payload must survive

    @property
    def ends(self) -> Sequence[Array]:
        return self.interval or [wide(self.value)]

    def accepts(self, actual: Array) -> Array:
        accepted: Array = bits(actual) == bits(self.value)
        if self.copied or accepted.all():
            return accepted
        found, value = wide(actual), wide(self.value)
        close = np.isnan(found) & np.isnan(value)
        if self.interval:
            low, high = self.interval
            close |= ((low <= found) & (found <= high)) | self.admits_anything
        accepted |= close.all(axis=1) if actual.dtype.names else close
        return accepted

    @property
    def admits_anything(self) -> Array | bool:
        return bool(self.interval) and np.isnan(self.ends[0]) & ~np.isnan(self.ends[-1])

    def take(self, positions: Array) -> Expected:
        interval = self.interval and (self.interval[0][positions], self.interval[1][positions])
        return Expected(self.value[positions], interval, self.copied)

    def followed_by(self, other: Expected) -> Expected:
        low, high = (np.concatenate([self.ends[end], other.ends[end]]) for end in (0, -1))
        interval = (low, high) if self.interval or other.interval else None
        return Expected(np.concatenate([self.value, other.value]), interval, self.copied)


def ulp(values: Array) -> Array:
    """The spacing of f32 at `values`."""
    _, exponents = np.frexp(np.clip(np.abs(values), 2.0**-126, 2.0**127))
    spacing: Array = np.ldexp(1.0, exponents - 24)
    return spacing


def bounded(
    value: Array, low: Array, high: Array, dtype: DType, tolerance: Tolerance | None
) -> Expected:
    """Turn true values in f64 into the expected results and their bounds in `dtype`.

    `low` and `high` are the interval that the inputs and the order of summation allow.
    """
    precision = dtype
    if tolerance:
        low = low - tolerance.ulps * ulp(low) - tolerance.absolute
        high = high + tolerance.ulps * ulp(high) + tolerance.absolute
        precision = tolerance.precision or dtype
    lowest, highest = (wide(dtype.encoded(precision.encoded(end))) for end in (low, high))
    if tolerance and tolerance.may_stay_wide:
        in_f32 = (wide(DType.F32.encoded(end)) for end in (low, high))
        ends = [low, high, lowest, highest, *in_f32]
        lowest, highest = np.min(ends, axis=0), np.fmax.reduce(ends)
    return Expected(dtype.encoded(value), (lowest, highest))


def expect_formula(
    formula: Term, operands: Sequence[Expected], dtype: DType, tolerance: Tolerance | None
) -> Expected:
    with np.errstate(all="ignore"):
        # For + - * / and sqrt, rounding f64 to f32 gives exactly what f32 arithmetic gives.
        values = [wide(operand.value) for operand in operands]
        value = true_value(formula, values)
        if tolerance is None and all(operand.interval is None for operand in operands):
            return Expected(dtype.encoded(value))
        # Between its operands' ends a step is monotonic, but for a turn or a pole at zero.
        points = [_ends_and_zero(operand) for operand in operands]
        results = [true_value(formula, corner) for corner in itertools.product(*points)]
        low, high = np.min([value, *results], axis=0), np.fmax.reduce([value, *results])
        if tolerance and tolerance.per_input:
            slack = tolerance.per_input * np.fmin(np.abs(values[0]), INPUT_CAP)
            low, high = low - slack, high + slack
        expected = bounded(value, low, high, dtype, tolerance)
        # Where only some of the operands' values give NaN, there is no telling what is right.
        unknown = np.isnan(low) & ~np.isnan(results).all(axis=0)
        for operand in (*operands, expected):
            unknown |= operand.admits_anything
        expected.ends[0][unknown], expected.ends[1][unknown] = np.nan, np.inf
        return expected


def true_value(formula: Term, operands: Sequence[Array]) -> Array:
    def apply(term: Term, arguments: list[Array]) -> Array:
        if term.primitive == "constant":
            return np.array(term.literal, np.float64)
        return _PRIMITIVES[term.primitive](*arguments)

    return evaluate([formula], operands, apply)[0]


def _ends_and_zero(operand: Expected) -> Sequence[Array]:
    if operand.interval is None:
        return operand.ends
    low, high = operand.interval
    straddles = (low <= 0) & (high >= 0) & (low < high)
    zeros = [np.where(straddles, zero, low) for zero in (0.0, -0.0)] if straddles.any() else []
    return [low, high, *zeros]


_PRIMITIVES: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "logistic_divisor": lambda x: 1 + np.exp(x),
    "loose_logistic_divisor": lambda x: 1 + np.exp(x),
    "at_most": lambda a, b, x, y: np.select([a <= b], [x], y),
}
