"""Right values, and what counts as equal to them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggbench.ops.dtypes import Array, DType, bits
from ggbench.ops.formula import Term, evaluate


@dataclass(frozen=True)
class Expected:
    value: Array  # in the tensor's dtype

    def accepts(self, actual: Array) -> Array:
        """Per element: equal bit for bit, any NaN being equal to any other."""
        accepted: Array = bits(actual) == bits(self.value)
        if not accepted.all():
            with np.errstate(invalid="ignore"):
                accepted |= np.isnan(actual) & np.isnan(self.value)
        return accepted


def expect_formula(formula: Term, operands: Sequence[Expected], dtype: DType) -> Expected:
    with np.errstate(all="ignore"):
        widened = [operand.value.astype(np.float32, copy=False) for operand in operands]
        return Expected(dtype.narrow(evaluate(formula, widened, _apply)))


def _apply(term: Term, arguments: list[Array]) -> Array:
    result: Array = _PRIMITIVES[term.primitive](*arguments)
    return result


_PRIMITIVES: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
}
