"""Unary ops, with ggml's names and formulas."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial

from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import Term, call, constant, operand
from ggbench.ops.recipe import Recipe, Trial, shuffled_view
from ggbench.ops.tensors import Tensor, tensor
from ggbench.ops.tolerance import Tolerance

UNARY: dict[str, Elementwise] = {}
RECIPES: list[Recipe] = []

_ROUNDED = Tolerance(ulps=4)
# Below -88 the divisor overflows and the result is zero, where the truth is under 1e-36.
_LOGISTIC = Tolerance(ulps=4, absolute=1e-36)
# For negative x, e^u magnifies the rounding of its cubic argument, so no bound in ulps holds.
_GELU = Tolerance(ulps=4, absolute=1e-36, per_input=2**-24)
_GELU_SCALE = -2 * math.sqrt(2 / math.pi)


def _define(
    name: str, summary: str, formula: Term, tolerance: Tolerance | None = None
) -> Callable[[Tensor], Tensor]:
    op = UNARY[name] = Elementwise(name, formula, tolerance)

    def build(x: Tensor) -> Tensor:
        return op(x)

    build.__name__, build.__doc__ = name, summary
    examples = ("--size 100M", "--dtype f32,f16 --backend cpu,torch")
    RECIPES.append(Recipe(name, summary, build, partial(_trials, op), examples, elementwise=True))
    return build


def _trials(op: Elementwise, chance: random.Random, dtype: DType) -> Iterator[Trial]:
    odd = chance.randrange(33, 999, 2)
    yield Trial("odd length", op(tensor(dtype, (odd,))))
    yield Trial("in place", op(tensor(dtype, (odd, 3))), inplace=True)
    yield Trial("view", op(shuffled_view(chance, dtype, (chance.randint(2, 40), 5, 3, 2))))
    yield Trial("special values", op(tensor(dtype, (65536 + odd,))), values="extreme")


def _times_sigmoid(factor: Term, minus_argument: Term) -> Term:
    return factor / call("logistic_divisor", minus_argument)


_X = operand(0)
neg = _define("neg", "Negate: -x.", -_X)
abs = _define("abs", "Absolute value: |x|.", call("abs", _X))
sqr = _define("sqr", "Square: x * x.", _X * _X)
sqrt = _define("sqrt", "Square root.", call("sqrt", _X))
exp = _define("exp", "Exponential: e^x.", call("exp", _X), _ROUNDED)
log = _define("log", "Natural logarithm.", call("log", _X), _ROUNDED)
tanh = _define("tanh", "Hyperbolic tangent.", call("tanh", _X), _ROUNDED)
relu = _define("relu", "Rectifier: max(x, 0).", call("at_most", _X, 0, 0, _X))
sigmoid = _define(
    "sigmoid", "Logistic: 1 / (1 + e^-x).", _times_sigmoid(constant(1), -_X), _LOGISTIC
)
silu = _define("silu", "SiLU: x * sigmoid(x).", _times_sigmoid(_X, -_X), _LOGISTIC)
# 0.5 (1 + tanh u) is sigmoid(2u), which does not cancel for negative u.
gelu = _define(
    "gelu",
    "GELU, in its tanh form.",
    _times_sigmoid(_X, _X * (_X * _X * (0.044715 * _GELU_SCALE) + _GELU_SCALE)),
    _GELU,
)
