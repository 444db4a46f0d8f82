"""Scalar formulas: what an element-wise op does to one element, in f32.

The reference and every code generator walk the same terms, each with its own primitives.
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
    literal: float = 0  # an operand's position, or a constant's value

    def __add__(self, other: Term | float) -> Term:
        return call("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return call("sub", self, other)

    def __mul__(self, other: Term | float) -> Term:
        return call("mul", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return call("div", self, other)


def operand(position: int) -> Term:
    return Term("operand", literal=position)


def constant(value: float) -> Term:
    return Term("constant", literal=value)


def call(primitive: str, *arguments: Term | float) -> Term:
    return Term(primitive, tuple(a if isinstance(a, Term) else constant(a) for a in arguments))


def evaluate(
    formula: Term, operands: Sequence[Value], apply: Callable[[Term, list[Value]], Value]
) -> Value:
    """Fold `formula` with `apply`, which sees each term once however often it is used."""
    values: dict[Term, Value] = {}
    pending = [formula]
    while pending:
        term = pending[-1]
        if missing := [argument for argument in term.arguments if argument not in values]:
            pending.append(missing[0])
        elif pending.pop().primitive == "operand":
            values[term] = operands[int(term.literal)]
        else:
            values[term] = apply(term, [values[argument] for argument in term.arguments])
    return values[formula]
