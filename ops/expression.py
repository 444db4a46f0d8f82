"""Graphs from text such as `silu(a*b+c)`. The text is parsed with `ast`, and never evaluated."""

import ast
import math
import random
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ggbench.ops.declaration import OPS, Trial
from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.tensors import Tensor, tensor

MAX_LENGTH = 1000
MAX_DEPTH = 100
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_FUNCTIONS = {name: op() for name, op in OPS.items() if issubclass(op, Elementwise)}
_UNARY = [name for name, op in _FUNCTIONS.items() if len(op.operands) == 1]
_LOOKALIKES = str.maketrans(
    "\N{MINUS SIGN}\N{MULTIPLICATION SIGN}\N{NO-BREAK SPACE}\n\r\t", "-*    "
)
_ALLOWED = "Use names, numbers, + - * /, brackets and functions such as silu(a)."


class Expression:
    def __init__(self, text: str) -> None:
        self._source = text.translate(_LOOKALIKES).strip()
        self._tree = self._parse()
        self._names: dict[str, None] = {}
        self._check(self._tree, depth=1)
        if not self._names or isinstance(self._tree, ast.Name):
            raise InputError("the expression needs an input and an op on it, as in a*b+c.")

    @property
    def text(self) -> str:
        """Without the spaces and brackets that make no difference."""
        return ast.unparse(self._tree).replace(" ", "")

    @property
    def names(self) -> list[str]:
        """The inputs, in order of first appearance."""
        return list(self._names)

    def build(self, inputs: Mapping[str, Tensor]) -> Tensor:
        named = {name: replace(tensor, name=name) for name, tensor in inputs.items()}
        built: dict[str, Tensor | float] = {}  # equal subexpressions are one node

        def value(node: ast.expr) -> Tensor | float:
            if isinstance(node, ast.Name):
                return named[node.id]
            if isinstance(node, ast.Constant):
                return float(str(node.value))
            if (key := ast.dump(node)) not in built:
                op, arguments = self._application(node)
                operands = [value(argument) for argument in arguments]
                try:
                    built[key] = _apply(op, operands)
                except InputError as error:
                    raise self._error(node, str(error)) from None
            return built[key]

        result = value(self._tree)
        assert isinstance(result, Tensor)
        return result

    def _parse(self) -> ast.expr:
        if len(self._source) > MAX_LENGTH:
            raise InputError(f"an expression has at most {MAX_LENGTH:,} characters. Split it.")
        for column, character in enumerate(self._source):
            if character == "#" or not (character.isascii() and character.isprintable()):
                raise self._error(column, f"unexpected {character!r}. {_ALLOWED}")
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self._source, mode="eval").body
        except SyntaxError as error:
            column = error.offset - 1 if error.offset else len(self._source)
            raise self._error(column, f"{error.msg.rstrip('.?')}. {_ALLOWED}") from None
        except (MemoryError, RecursionError):
            raise self._error(0, f"nesting is limited to {MAX_DEPTH} levels. Split it.") from None

    def _check(self, node: ast.expr, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(node, f"nesting is limited to {MAX_DEPTH} levels. Split it.")
        if isinstance(node, ast.Name):
            if node.id in _FUNCTIONS:
                raise self._error(node, f"{node.id} is a function. Write {node.id}(a).")
            self._names[node.id] = None
        elif isinstance(node, ast.Constant):
            if type(node.value) not in (int, float) or not math.isfinite(float(str(node.value))):
                raise self._error(node, "this is not a finite real number. Write it like 0.5.")
        else:
            for argument in self._application(node)[1]:
                self._check(argument, depth + 1)

    def _application(self, node: ast.expr) -> tuple[Elementwise, list[ast.expr]]:
        match node:
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return _FUNCTIONS[_OPERATORS[type(operator)]], [left, right]
            case ast.BinOp(left, operator):
                after = self._source[left.end_col_offset :].lstrip(" )")
                powers = isinstance(operator, ast.Pow | ast.BitXor)
                hint = "For a square write sqr(a)." if powers else _ALLOWED
                raise self._error(len(self._source) - len(after), f"unknown operator. {hint}")
            case ast.UnaryOp(ast.USub(), argument):
                return _FUNCTIONS["neg"], [argument]
            case ast.Call(ast.Name(name), arguments, []):
                if name not in _FUNCTIONS:
                    raise self._error(node, str(unknown("function", name, _FUNCTIONS)))
                if len(arguments) != len(_FUNCTIONS[name].operands):
                    example = f"{name}(a)" if name in _UNARY else f"{name}(a, b)"
                    raise self._error(node, f"wrong number of arguments. Write {example}.")
                return _FUNCTIONS[name], arguments
        raise self._error(node, f"this is not part of an expression. {_ALLOWED}")

    def _error(self, place: ast.expr | int, cause: str) -> InputError:
        column = place if isinstance(place, int) else place.col_offset
        start = max(0, column - 50)
        excerpt = "".join(c if c.isprintable() else "?" for c in self._source[start : start + 68])
        pointer = " " * (column - start) + "^"
        return InputError(
            f"column {column + 1} of the expression: {cause}\n  {excerpt}\n  {pointer}"
        )


def _apply(op: Elementwise, operands: list[Tensor | float]) -> Tensor | float:
    """The result is like the larger operand, the left on a tie. A number takes its dtype."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        return _fold(op, operands)
    larger = max(tensors, key=lambda operand: operand.elements)
    number = tensor(larger.dtype, (1,))
    sources = (x if isinstance(x, Tensor) else replace(number, constant=x) for x in operands)
    return op(*sources, like=larger)


def _fold(op: Elementwise, numbers: list[Tensor | float]) -> float:
    import numpy as np

    from ggbench.ops.bounds import true_value

    with np.errstate(all="ignore"):
        value = float(true_value(op.formula, [np.array(number) for number in numbers]))
    if not math.isfinite(value):
        raise InputError(f"these numbers give {value}. Change them.")
    return value


def random_text(chance: random.Random, depth: int) -> str:
    if depth == 0:
        return chance.choice("abc")
    deep, shallow = random_text(chance, depth - 1), random_text(chance, chance.randrange(depth))
    if chance.random() < 0.4:
        return f"{chance.choice(_UNARY)}({deep})"
    left, right = chance.sample([deep, chance.choice([shallow, shallow, deep, "0.7"])], 2)
    return f"({left}{chance.choice('+-*/')}{right})"


def trials(chance: random.Random, dtype: DType) -> Iterator[Trial]:
    def built(text: str, **shapes: tuple[int, ...]) -> Tensor:
        inputs = {name: tensor(dtype, shapes.get(name, (width, 6))) for name in "abc"}
        return Expression(text).build(inputs)

    width = 6 * chance.randrange(5, 99, 2)
    yield Trial("silu(a*b+c)", built("silu(a*b+c)"))
    yield Trial("a bias row, in place", built("gelu(c+a*b)", c=(width,)), inplace=True)
    yield Trial("tiles that do not nest", built("a*b+exp(c)*a", b=(2,), c=(3, 2)))
    yield Trial("special values", built("relu(a*b)-sqr(c)"), values="extreme")
    for _ in range(6):
        text = random_text(chance, chance.randint(2, 4))
        yield Trial(text, built(text, c=chance.choice([(width, 6), (width,), (1, 6)])))
