"""Shorter forms of the exponentials and the logarithm, from instructions that only AVX-512 has.

They use these primitives, beside those of `ops/formula.py`. A step is 1/32.

    scale (a, b)        a times 2 to the floor of b
    normal_scale        the same, but 0 where that power is subnormal, which would be slow
    fraction            x less its floor, and 0 for an infinity
    fraction_of_step    x less the multiple of a step below it, and 0 for an infinity
    floor_in_steps      bits whose lowest ones count the steps of that multiple
    power_of_steps      2 to as many steps as the lowest five bits count, over `_SHRINK`
    within_one          x limited to the range from -1 to 1, where NaN becomes one of the ends
    normal_exponent     x, but at least -100 on a processor where subnormals are slow
    exponent            the floor of log2 |x|
    mantissa            x over a power of two, from 0.75 to 1.5; 1 for 0 or infinity, NaN below 0
"""

import math
from collections.abc import Sequence

from llvmlite import ir

from ggbench.backends.cpu.code import I16, I32, Code, Value, joined, resized, shuffle
from ggbench.ops.approximations import LN2_HIGH, LN2_LOW, ROUNDER, Functions, series
from ggbench.ops.formula import Term, call, constant

PRIMITIVES = (
    "scale",
    "normal_scale",
    "fraction",
    "fraction_of_step",
    "floor_in_steps",
    "power_of_steps",
    "within_one",
    "exponent",
    "mantissa",
)
_LANES, _STEP_BITS = 16, 5
_STEPS = 1 << _STEP_BITS
_STEP_ROUNDER = ROUNDER / _STEPS
_LOG2_E = 1 / math.log(2)
# This keeps a series just below 1, where f32 rounds twice as finely. The table of powers undoes it.
_SHRINK = 31 / 32
POWERS = [2 ** (step / _STEPS) / _SHRINK for step in range(_STEPS)]
# Fitted for the least largest relative error. For e^x within ln 2 / 64 it is 5.3e-8.
_EXP_SERIES = [_SHRINK * each for each in (1, 1.00001466, 0.49999997)]
# For 2^x from 0 to a step it is 6.5e-8.
_STEP_SERIES = [_SHRINK * each for each in (1, 0.693123758, 0.242652714)]
# For 2^x from 0 to 1 it is 8.2e-8, and 2.6e-6 with a term less.
_DECAY_SERIES = 1, 0.693151295, 0.240164444, 0.0557999164, 0.00901702698, 0.00186713168
_ROUGH_DECAY_SERIES = 1.00000262, 0.693003833, 0.241442755, 0.0520114638, 0.0135341706
# For log(1 + f) from f = -0.25 to 0.5 it is 2.8e-8. These are the terms from the square on.
_LOG_SERIES = (
    *(-0.500000596, 0.333335489, -0.24993442, 0.199770764),
    *(-0.16822812, 0.149839222, -0.120673791, 0.0541325435),
)

_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(I32, _LANES)
_EVERY_LANE, _USUAL_ROUNDING = I16(-1), I32(4)
_DOWNWARDS, _SMALLER_MAGNITUDE, _POSITIVE_AROUND_ONE = 9, 2, 15  # as the instructions spell them


def exp(x: Term) -> Term:
    steps, exponent, of_rest = _split_exponential(x)
    return call("scale", of_rest * call("power_of_steps", steps), exponent)


def log(x: Term) -> Term:
    """Compute k ln 2 + log(1 + f), where x is 2^k (1 + f)."""
    around_one = call("mantissa", x)
    k, f = call("exponent", x) - call("exponent", around_one), around_one - 1
    return call("fma", k, math.log(2), call("fma", f * f, series(f, _LOG_SERIES), f))


def logistic_divisor(x: Term) -> Term:
    steps, exponent, of_rest = _split_exponential(x)
    return call("fma", of_rest, _power(steps, exponent), 1)


def loose_logistic_divisor(x: Term) -> Term:
    exponent = _times(x, _LOG2_E)
    power = _power(call("floor_in_steps", exponent), exponent)
    return call("fma", series(call("fraction_of_step", exponent), _STEP_SERIES), power, 1)


def decay(x: Term, coefficients: Sequence[float] = _DECAY_SERIES) -> Term:
    exponent = x * _LOG2_E
    return call("normal_scale", series(call("fraction", exponent), coefficients), exponent)


def rough_decay(x: Term) -> Term:
    """Approximate about 74 e^x, which saves a multiplication."""
    return decay(x, [each / _ROUGH_DECAY_SERIES[-1] for each in _ROUGH_DECAY_SERIES])


FUNCTIONS: Functions = {
    function.__name__: function
    for function in (exp, log, logistic_divisor, loose_logistic_divisor, decay, rough_decay)
}


def _split_exponential(x: Term) -> tuple[Term, Term, Term]:
    """Split x into k ln 2 + r, where k is whole steps. Gives those steps as bits, k and e^r."""
    steps = call("fma", x, _LOG2_E, _STEP_ROUNDER)
    k = steps - _STEP_ROUNDER
    r = call("fma", k, -LN2_LOW, call("fma", k, -LN2_HIGH, x))
    # For a huge x, r is junk. It need only be finite, since 2^k then decides alone.
    return steps, k, series(call("within_one", r), _EXP_SERIES)


def _power(steps: Term, exponent: Term) -> Term:
    """Give a power of two that is to be added to 1, so a tiny one need not be exact."""
    return call("scale", call("power_of_steps", steps), call("normal_exponent", exponent))


def _times(x: Term, factor: float) -> Term:
    """Multiply a polynomial by changing its constants, which costs no instruction."""
    match x:
        case Term("constant"):
            return constant(x.literal * factor)
        case Term("neg", (a,)):
            return a * -factor
        case Term("mul", (a, b)):
            return a * _times(b, factor)
        case Term("add", (Term("mul", (a, b)), c)):
            return call("fma", a, _times(b, factor), _times(c, factor))
    return x * factor


def apply(code: Code, primitive: str, arguments: Sequence[Value]) -> Value:
    """Apply one of the primitives a register at a time. The lanes must be a power of two."""
    lanes = arguments[0].type.count
    padded = [resized(code, each, max(lanes, _LANES)) for each in arguments]
    registers = [range(first, first + _LANES) for first in range(0, lanes, _LANES)]
    results = [
        _instruction(code, primitive, *(shuffle(code, each, each, own) for each in padded))
        for own in registers
    ]
    return resized(code, joined(code, results), lanes)


def _instruction(code: Code, primitive: str, x: Value, *others: Value) -> Value:
    def plain(name: str, *arguments: Value) -> Value:
        return code.intrinsic(f"llvm.x86.avx512.{name}.ps.512", _FLOATS, *arguments)

    def masked(name: str, *arguments: Value) -> Value:
        return plain(f"mask.{name}", *arguments, x, _EVERY_LANE, _USUAL_ROUNDING)

    match primitive:
        case "scale":
            return masked("scalef", x, *others)
        case "normal_scale":
            is_normal = code.builder.fcmp_unordered(">=", *others, _in_each_lane(-126))
            lanes = code.builder.bitcast(is_normal, I16)
            return plain("mask.scalef", x, *others, _in_each_lane(0), lanes, _USUAL_ROUNDING)
        case "fraction":
            return masked("reduce", x, I32(_DOWNWARDS))
        case "fraction_of_step":
            return masked("reduce", x, I32(_STEP_BITS << 4 | _DOWNWARDS))
        case "floor_in_steps":
            return plain("add", x, _in_each_lane(_STEP_ROUNDER), I32(_DOWNWARDS))
        case "exponent":
            return masked("getexp", x)
        case "mantissa":
            return masked("getmant", x, I32(_POSITIVE_AROUND_ONE))
        case "within_one":
            return masked("range", x, _in_each_lane(1), I32(_SMALLER_MAGNITUDE))
    assert primitive == "power_of_steps"
    low, high = ir.Constant(_FLOATS, POWERS[:_LANES]), ir.Constant(_FLOATS, POWERS[_LANES:])
    return plain("vpermi2var", low, code.builder.bitcast(x, _WORDS), high)


def _in_each_lane(value: float) -> Value:
    return ir.Constant(_FLOATS, [float(value)] * _LANES)
