"""Transcendental functions in f32 arithmetic without branches, for every code generator.

Each reduces its argument to a small range, where a short series is exact enough.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ggbench.ops.formula import Term, call, constant, evaluate, operand, operands_of, rebuilt, terms

Functions: TypeAlias = Mapping[str, Callable[[Term], Term]]  # by the primitive that each replaces
# Adding this rounds to a whole number, and leaves that number in the sum's lowest bits.
ROUNDER = 1.5 * 2**23
_BIASED_ROUNDER = ROUNDER + 127  # leaves the exponent field of 2 to that number
LN2_HIGH = 355 / 512  # so few bits that its product with any exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
_PI_HIGH = 3294199 / 2**20
_SIGN_BIT = 0x8000_0000
# Fitted for the least largest relative error within ln 2 / 2. It is 3.1e-9, 9.4e-8 and 2.6e-6.
_EXP_SERIES = 1, 1, 0.49999994, 0.166665211, 0.041668389, 0.00836874545, 0.00138145406
_DECAY_SERIES = 1, 0.999999702, 0.499991477, 0.166676372, 0.0418980233, 0.00829030015
_ROUGH_DECAY_SERIES = 0.999999285, 0.999963403, 0.500043631, 0.167909339, 0.0414585732
# Fitted in the square of the angle, for the least largest error within pi / 2. It is 7e-8.
_COSINE_SERIES = 1, -0.499999315, 0.0416639559, -0.00138556678, 2.3188144e-05
_SINE_SERIES = 1, -0.166666478, 0.00833289512, -0.0001980058, 2.58984505e-06


def cost(formula: Term) -> int:
    """Estimate how many instructions the formula takes."""
    (lowered,) = lower([formula], max(operands_of(formula), default=0) + 1)
    return sum(bool(term.arguments) for term in terms(lowered))


def lower(formulas: Sequence[Term], operands: int, own: Functions | None = None) -> list[Term]:
    """The same formulas in primitives that a processor has. It may have its `own` functions."""
    functions = {**_FUNCTIONS, **(own or {})}

    def expand(term: Term, arguments: list[Term]) -> Term:
        if term.primitive == "div" and term.arguments[1].primitive.endswith("logistic_divisor"):
            return call("quotient", *arguments)
        function = functions.get(term.primitive)
        return function(*arguments) if function else rebuilt(term, arguments)

    return evaluate(formulas, [operand(position) for position in range(operands)], expand)


def exp(x: Term) -> Term:
    rounded, fraction = _split_exponential(_clamp(x, -104, 89))
    # 2^k in two factors, so that results can be subnormal or just short of overflow.
    k = call("int_sub", rounded, _BIASED_ROUNDER)
    half = _shift("shift_right", k, 1)
    first, second = call("int_sub", rounded, half), call("int_add", half, _BIASED_ROUNDER)
    return _exp_near_zero(fraction) * _two_to(first) * _two_to(second)


def decay(x: Term, coefficients: Sequence[float] = _DECAY_SERIES) -> Term:
    """Approximate e^x for a soft-max, whose bound allows for more error than exp's own.

    At -88 the power of two has an exponent field of zero, which gives 0.
    """
    limited = call("below", x, -88, -88, x)
    rounded = call("fma", limited, 1 / math.log(2), _BIASED_ROUNDER)
    fraction = call("fma", rounded - _BIASED_ROUNDER, -math.log(2), limited)
    return series(fraction, coefficients) * _two_to(rounded)


def rough_decay(x: Term) -> Term:
    """Approximate about 24 e^x, which saves a multiplication. A soft-max cancels the factor."""
    return decay(x, [each / _ROUGH_DECAY_SERIES[-1] for each in _ROUGH_DECAY_SERIES])


def logistic_divisor(x: Term) -> Term:
    """Approximate 1 + e^x. The sum hides e^x's underflow, and it may overflow a little early."""
    rounded, fraction = _split_exponential(_clamp(x, -80, 88.5))
    return call("fma", _exp_near_zero(fraction), _two_to(rounded), 1)


def tanh(x: Term) -> Term:
    """Approximate tanh through e^2|x| - 1, which keeps its precision near zero."""
    magnitude = call("abs", x)
    rounded, r = _split_exponential(call("below", 10, magnitude, 10, magnitude) * 2)
    small = call("fma", r * r, series(r, [1 / math.factorial(n) for n in range(2, 8)]), r)
    scale = _two_to(rounded)
    less_one = call("fma", small, scale, scale - 1)
    return call("bit_xor", less_one / (less_one + 2), call("bit_and", x, _bits(_SIGN_BIT)))


def log(x: Term) -> Term:
    """Compute k ln 2 + 2 atanh(f / (2 + f)), where x is 2^k (1 + f) and 1 + f lies around 1."""
    smallest_normal = 2.0**-126
    normal = call("below", x, smallest_normal, x * 2**24, x)
    exponent = _shift("shift_right", call("int_sub", normal, math.sqrt(0.5)), 23)
    f = call("int_sub", normal, _shift("shift_left", exponent, 23)) - 1
    k = call("int_to_float", exponent) - call("below", x, smallest_normal, 24, 0)
    s = f / (f + 2)
    tail = series(s * s, [2 / n for n in (3, 5, 7, 9)]) * (s * s)
    near_one = call("fma", s, tail - f, f)  # 2s is f - sf, which leaves f itself unrounded
    finite = call("fma", k, LN2_HIGH, call("fma", k, LN2_LOW, near_one))
    not_positive = call("at_most", 0, x, -math.inf, math.nan)
    return call("below", 0, x, call("below", x, math.inf, finite, x), not_positive)


def cosine_and_sine(x: Term) -> list[Term]:
    """Approximate both from one reduction by pi.

    The error is absolute, and grows with |x| as x's own does.
    """
    rounded = call("fma", x, 1 / math.pi, ROUNDER)
    turns = rounded - ROUNDER
    reduced = call("fma", turns, _PI_HIGH - math.pi, call("fma", turns, -_PI_HIGH, x))
    r = _clamp(reduced, -1.75, 1.75)  # beyond 2^22 turns the phase is lost; stay bounded
    sign = _shift("shift_left", rounded, 31)
    square = r * r
    cosine = series(square, _COSINE_SERIES)
    sine = series(square, _SINE_SERIES) * r
    return [call("bit_xor", cosine, sign), call("bit_xor", sine, sign)]


def _split_exponential(x: Term) -> tuple[Term, Term]:
    """Split x into k ln 2 + r with |r| <= ln 2 / 2. Gives k plus `_BIASED_ROUNDER`, and r."""
    rounded = call("fma", x, 1 / math.log(2), _BIASED_ROUNDER)
    k = rounded - _BIASED_ROUNDER
    return rounded, call("fma", k, -LN2_LOW, call("fma", k, -LN2_HIGH, x))


def _exp_near_zero(r: Term) -> Term:
    return series(r, _EXP_SERIES)


def _two_to(rounded: Term) -> Term:
    """Raise 2 to the whole number that was added to `_BIASED_ROUNDER`."""
    return _shift("shift_left", rounded, 23)


def series(x: Term, coefficients: Sequence[float]) -> Term:
    total = constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = call("fma", total, x, coefficient)
    return total


def _clamp(x: Term, low: float, high: float) -> Term:
    """Limit x to the range. NaN passes through."""
    raised = call("below", x, low, low, x)
    return call("below", high, raised, high, raised)


def _shift(direction: str, x: Term, places: int) -> Term:
    return Term(direction, (x,), places)


def _bits(pattern: int) -> Term:
    return Term("bits", literal=pattern)


_FUNCTIONS: Functions = {
    function.__name__: function
    for function in (exp, decay, rough_decay, log, tanh, logistic_divisor)
} | {"loose_logistic_divisor": logistic_divisor, "nearest_bf16": lambda x: x}
