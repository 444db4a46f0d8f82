"""Unary ops, with ggml's names and formulas."""

import math
import random
from collections.abc import Callable, Iterator

from ggbench.ops.declaration import Operand, Trial, shuffled_view
from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import Term, call, constant, operand
from ggbench.ops.tensors import Tensor, tensor
from ggbench.ops.tolerance import Tolerance

_X = operand(0)
_ROUNDED = Tolerance(ulps=4)
# Below -87 the divisor may overflow and give zero, where the truth is under 2e-36.
_LOGISTIC = Tolerance(ulps=4, absolute=2e-36)
# For negative x, e^u magnifies the rounding of its cubic argument, so no bound in ulps holds.
_GELU = Tolerance(ulps=4, absolute=1e-36, per_input=2**-24)
_GELU_SCALE = -2 * math.sqrt(2 / math.pi)


class Unary(Elementwise):
    operands = (Operand("x"),)
    examples = "--size 100M", "--dtype f32,f16 --backend cpu,torch"
    in_16_bits: Term | None = None  # a cheaper formula, which the tests try on every such value

    def formula_for(self, dtype: DType) -> Term:
        formula = self.in_16_bits if self.in_16_bits and dtype.itemsize == 2 else self.formula
        # An approximation is a tie only by chance, so either neighbour is within its bound.
        return call("nearest_bf16", formula) if self.tolerance and dtype is DType.BF16 else formula

    @classmethod
    def function(cls) -> Callable[[Tensor], Tensor]:
        def build(x: Tensor) -> Tensor:
            return cls()(x)

        build.__name__, build.__doc__ = cls.name, cls.summary
        return build

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [cls()(x)]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        op, odd = cls(), chance.randrange(33, 999, 2)
        yield Trial("odd length", op(tensor(dtype, (odd,))))
        yield Trial("in place", op(tensor(dtype, (odd, 3))), inplace=True)
        yield Trial("view", op(shuffled_view(chance, dtype, (chance.randint(2, 40), 5, 3, 2))))
        yield Trial("special values", op(tensor(dtype, (65536 + odd,))), values="extreme")


def _times_sigmoid(factor: Term, minus_argument: Term, is_loose: bool = False) -> Term:
    divisor = "loose_logistic_divisor" if is_loose else "logistic_divisor"
    return factor / call(divisor, minus_argument)


class Neg(Unary):
    name, summary = "neg", "Negate: -x."
    formula = -_X


class Abs(Unary):
    name, summary = "abs", "Absolute value: |x|."
    formula = call("abs", _X)


class Sqr(Unary):
    name, summary = "sqr", "Square: x * x."
    formula = _X * _X


class Sqrt(Unary):
    name, summary = "sqrt", "Square root."
    formula = call("sqrt", _X)


class Exp(Unary):
    name, summary = "exp", "Exponential: e^x."
    formula = call("exp", _X)
    tolerance = _ROUNDED


class Log(Unary):
    name, summary = "log", "Natural logarithm."
    formula = call("log", _X)
    tolerance = _ROUNDED


class Tanh(Unary):
    name, summary = "tanh", "Hyperbolic tangent."
    formula = call("tanh", _X)
    tolerance = _ROUNDED


class Relu(Unary):
    name, summary = "relu", "Rectifier: max(x, 0)."
    formula = call("at_most", _X, 0, 0, _X)


class Sigmoid(Unary):
    name, summary = "sigmoid", "Logistic: 1 / (1 + e^-x)."
    formula = _times_sigmoid(constant(1), -_X)
    in_16_bits = _times_sigmoid(constant(1), -_X, is_loose=True)
    tolerance = _LOGISTIC


class Silu(Unary):
    name, summary = "silu", "SiLU: x * sigmoid(x)."
    formula = _times_sigmoid(_X, -_X)
    in_16_bits = _times_sigmoid(_X, -_X, is_loose=True)
    tolerance = _LOGISTIC


class Gelu(Unary):
    name, summary = "gelu", "GELU, in its tanh form."
    # 0.5 (1 + tanh u) is sigmoid(2u), which does not cancel for negative u.
    # The bound already allows for the rounding of u, so every dtype may have the loose divisor.
    formula = _times_sigmoid(
        _X, _X * (_X * _X * (0.044715 * _GELU_SCALE) + _GELU_SCALE), is_loose=True
    )
    tolerance = _GELU


neg = Neg.function()
abs = Abs.function()
sqr = Sqr.function()
sqrt = Sqrt.function()
exp = Exp.function()
log = Log.function()
tanh = Tanh.function()
relu = Relu.function()
sigmoid = Sigmoid.function()
silu = Silu.function()
gelu = Gelu.function()
