import ctypes
import ctypes.util
from functools import partial

import numpy as np
import pytest

from ggbench import ops
from ggbench.backends.cpu import avx512_approximations as avx512
from ggbench.backends.cpu.preferences import Preferences
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.ops.approximations import lower
from ggbench.ops.bounds import Expected, expect_formula
from ggbench.ops.definitions.unary import Exp, Gelu, Log, Sigmoid, Silu
from ggbench.ops.dtypes import FLOATS, DType
from ggbench.ops.formula import call, evaluate, operand
from tests.backends.cpu.test_kernels import HOST, TARGETS, X86, assembly, run
from tests.helpers import assert_same_bits, every_value

UNDERFLOW = 0x10  # x86's flag, as fenv.h names it
ROUNDER = 1.5 * 2**18  # beside it, f32 counts in steps of 1/32


def steps_of(x):
    return x.astype("f4").view("u4") % 32


def fraction(x, parts):
    return np.where(np.isinf(x), 0, x - np.floor(x * parts) / parts)


def tie_away_from_zero(x):
    return ((x.astype("f4").view("u4") + 0x8000) & 0xFFFF0000).view("f4")


def mantissa(x):
    half = np.frexp(x)[0]
    return np.select([x < 0, (x == 0) | np.isinf(x), half < 0.75], [np.nan, 1, 2 * half], half)


# The instructions in f64, so that a processor without them tests the formulas too.
INSTRUCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "quotient": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "below": lambda a, b, x, y: np.where(a < b, x, y),
    "scale": lambda a, b: a * np.exp2(np.floor(b)),
    "normal_scale": lambda a, b: np.where(b < -126, 0, a * np.exp2(np.floor(b))),
    "fraction": lambda x: fraction(x, 1),
    "fraction_of_step": lambda x: fraction(x, 32),
    "floor_in_steps": lambda x: np.floor(x * 32) / 32 + ROUNDER,
    "power_of_steps": lambda x: np.array(avx512.POWERS)[steps_of(x)],
    "within_one": lambda x: np.fmin(np.fmax(x, -1), 1),
    "normal_exponent": lambda x: np.where(x < -100, -100, x),
    "nearest_bf16": lambda x: np.where(np.isnan(x), x, tie_away_from_zero(x)),
    "exponent": lambda x: np.floor(np.log2(abs(x))),
    "mantissa": mantissa,
}


@np.errstate(all="ignore")
def emulated(formula, x):
    def apply(term, arguments):
        if term.primitive == "constant":
            return np.float32(term.literal)
        return INSTRUCTIONS[term.primitive](*(each.astype("f8") for each in arguments)).astype("f4")

    own = {**avx512.FUNCTIONS, "nearest_bf16": partial(call, "nearest_bf16")}
    return evaluate(lower([formula], 1, own), [x.astype("f4")], apply)[0]


@pytest.mark.parametrize("op", [Exp(), Log(), Sigmoid(), Silu(), Gelu()], ids=lambda op: op.name)
@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_ops_keep_their_bounds(op, dtype):
    if dtype is DType.F32:
        dense = np.random.default_rng(0).uniform(-105, 105, 200_000)
        x = np.concatenate([dense, dense / 10, every_value("bf16").astype("f4")], dtype="f4")
    else:
        x = every_value(dtype)
    found = dtype.encoded(emulated(op.formula_for(dtype), x))
    assert expect_formula(op.formula, [Expected(x)], dtype, op.tolerance).accepts(found).all()
    if HOST.has("avx512dq") and dtype is not DType.F32:  # where one rounding may differ
        tensor = ops.tensor(dtype, x.shape)
        assert_same_bits(run(op(tensor), {tensor: x}), found)


@pytest.mark.parametrize(("name", "error"), [("decay", 3e-7), ("rough_decay", 3e-6)])
def test_decays_are_proportional_to_the_exponential(name, error):
    x = np.linspace(-87, 0, 100_001, dtype="f4")
    ratios = emulated(call(name, operand(0)), x) / np.exp(x.astype("f8"))
    assert (abs(ratios / ratios[-1] - 1) <= 2 * error + 2**-23 * abs(x)).all()
    assert not emulated(call(name, operand(0)), np.array([-88, -1e30, -np.inf])).any()


def test_only_avx512_gets_them():
    target = Target(X86, "icelake-server", TARGETS["avx512"].features + ",+avx512dq")
    x = ops.tensor("f16", (2051, 3))
    for out in (ops.gelu(x), ops.swiglu(x, x), ops.soft_max(x)):
        assert "vscalefps" in assembly(out, target)
        assert "vscalefps" not in assembly(out, TARGETS["avx2"])


@pytest.mark.skipif(not HOST.is_x86, reason="reads the flags of x86")
@pytest.mark.parametrize("op", [ops.silu, ops.gelu, ops.soft_max])
def test_large_inputs_meet_no_subnormal(op, monkeypatch):
    """On most processors, one would make the time depend on the values."""
    monkeypatch.setattr(Target, "prefers", Preferences())
    libm, x = ctypes.CDLL(ctypes.util.find_library("m")), ops.tensor("f32", (2, 2048))
    values = np.stack([np.linspace(1, 110, 2048), np.full(2048, 200)], axis=1, dtype="f4")
    libm.feclearexcept(UNDERFLOW)
    run(op(x), {x: values}, tuning=Tuning.for_host(1))
    assert not libm.fetestexcept(UNDERFLOW)
