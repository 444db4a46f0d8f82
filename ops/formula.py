"""Scalar formulas: what an element-wise op does to one element, in f32.

The reference and every code generator walk the same terms, each with its own primitives:

    add sub mul div neg abs sqrt    as in IEEE 754
    below, at_most (a, b, x, y)     x if a < b (or a <= b), else y; y when either is NaN
    round_f16, round_bf16           to that dtype and back
    nearest_bf16                    x, before a rounding to bf16 that may break a tie either way
    exp log tanh logistic_divisor   the generators get these through `approximations.lower`
    loose_logistic_divisor          1 + e^x as well, where x itself may be a few roundings off
    decay                           likewise: e^x for x <= 0, and 0 where that is subnormal
    rough_decay                     a constant multiple of that, to 18 bits

Approximations also use fma, which may round once or twice; quotient, a division by 1 or more
that may be an ulp off and take 2^126 for infinity; and these on a value's 32 bits:
bits (a constant), bit_and, bit_xor, int_add, int_sub, shift_left, shift_right (arithmetic, by
the literal) and int_to_float.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Term:
    primitive: str
    arguments: tuple[Term, ...] = ()
    literal: float = 0  # an operand's position, a constant's value or a shift's distance

    def __add__(self, other: Term | float) -> Term:
        return call("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return call("sub", self, other)

    def __mul__(self, other: Term | float) -> Term:
        return call("mul", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return call("div", self, other)

    def __radd__(self, other: float) -> Term:
        return call("add", other, self)

    def __rsub__(self, other: float) -> Term:
        return call("sub", other, self)

    def __rmul__(self, other: float) -> Term:
        return call("mul", other, self)

    def __rtruediv__(self, other: float) -> Term:
        return call("div", other, self)

    def __neg__(self) -> Term:
        return call("neg", self)


def operand(position: int) -> Term:
    return Term("operand", literal=position)


def constant(value: float) -> Term:
    return Term("constant", literal=value)


def call(primitive: str, *arguments: Term | float) -> Term:
    return Term(primitive, tuple(a if isinstance(a, Term) else constant(a) for a in arguments))


def evaluate(
    formulas: Sequence[Term], operands: Sequence[Value], apply: Callable[[Term, list[Value]], Value]
) -> list[Value]:
    """Fold `formulas` with `apply`, which sees each term once however often it is used."""
    values: dict[Term, Value] = {}
    pending = list(formulas)
    while pending:
        term = pending[-1]
        if missing := [argument for argument in term.arguments if argument not in values]:
            pending.append(missing[0])
        elif pending.pop().primitive == "operand":
            values[term] = operands[int(term.literal)]
        elif term not in values:
            values[term] = apply(term, [values[argument] for argument in term.arguments])
    return [values[formula] for formula in formulas]


def rebuilt(term: Term, arguments: list[Term]) -> Term:
    return Term(term.primitive, tuple(arguments), term.literal)


def terms(formula: Term) -> list[Term]:
    """List each term once, in an order that is the same in every process."""
    found, pending = dict[Term, None](), [formula]
    while pending:
        if (term := pending.pop()) not in found:
            found[term] = None
            pending += term.arguments
    return [*found]


def operands_of(formula: Term) -> set[int]:
    return {int(term.literal) for term in terms(formula) if term.primitive == "operand"}
