"""Graphs from text such as `silu(a*b+c)`. The text is parsed with `ast`, and never evaluated."""

import ast
import math
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ggbench.ops.declaration import OPS, Op, Trial, op_named
from ggbench.ops.definitions.casting import Cast
from ggbench.ops.definitions.unary import Unary
from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.rowwise import RowOp
from ggbench.ops.spelling import parse_real
from ggbench.ops.tensors import Tensor, tensor

MAX_LENGTH = 1000
MAX_DEPTH = 100  # of brackets and functions; a flat sum does not nest
_FRAMES = 10_000  # Python walks even a flat sum by recursion
_F16_OVERFLOW = 65520  # the first number that rounds to infinity
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_FUNCTIONS = {
    name.replace("-", "_"): op
    for name, op in OPS.items()
    if issubclass(op, Elementwise | RowOp) and op is not Cast
}
_UNARY = [name for name, op in _FUNCTIONS.items() if issubclass(op, Unary)]
_RESERVED = *_UNARY, *_OPERATORS.values()  # the others, such as norm, may also name an input
_LOOKALIKES = str.maketrans(
    "\N{MINUS SIGN}\N{MULTIPLICATION SIGN}\N{NO-BREAK SPACE}\n\r\t", "-*    "
)
_ALLOWED = "Use names, numbers, + - * /, brackets and functions such as silu(a)."


class Expression:
    def __init__(self, text: str) -> None:
        self._source = text.translate(_LOOKALIKES).strip()
        sys.setrecursionlimit(max(_FRAMES, sys.getrecursionlimit()))
        self._tree = self._parse()
        self.has_rows = False  # whether it has a row op
        self._names: dict[str, None] = {}
        self._check(self._tree, depth=1)
        if not self._names or isinstance(self._tree, ast.Name):
            raise InputError("the expression needs an input and an op on it, as in a*b+c.")

    @property
    def text(self) -> str:
        """The expression without the spaces and brackets that make no difference."""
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
            if node.id in _RESERVED:
                raise self._error(node, f"{node.id} is a function. Write {node.id}(a).")
            self._names[node.id] = None
        elif isinstance(node, ast.Constant):
            if type(node.value) not in (int, float) or not math.isfinite(float(str(node.value))):
                raise self._error(node, "this is not a finite real number. Write it like 0.5.")
        else:
            op, arguments = self._application(node)
            self.has_rows |= isinstance(op, RowOp)
            for argument in arguments:
                self._check(argument, depth + (argument is not getattr(node, "left", None)))

    def _application(self, node: ast.expr) -> tuple[Op, list[ast.expr]]:
        match node:
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return _FUNCTIONS[_OPERATORS[type(operator)]](), [left, right]
            case ast.BinOp(left, operator):
                after = self._source[left.end_col_offset :].lstrip(" )")
                powers = isinstance(operator, ast.Pow | ast.BitXor)
                hint = "For a square write sqr(a)." if powers else _ALLOWED
                raise self._error(len(self._source) - len(after), f"unknown operator. {hint}")
            case ast.UnaryOp(ast.USub(), argument):
                return _FUNCTIONS["neg"](), [argument]
            case ast.Call(ast.Name(name), arguments, keywords):
                if (op := _FUNCTIONS.get(op_named(name).replace("-", "_"))) is None:
                    raise self._error(node, str(unknown("function", name, _FUNCTIONS)))
                node.func = ast.Name(name := op.name.replace("-", "_"))
                if not (needed := op.dtype_count()) <= len(arguments) <= len(op.operands):
                    example = ", ".join(
                        [*"ab"[:needed], *(f"{p.name}={p.default}" for p in op.parameters)]
                    )
                    raise self._error(node, f"wrong number of arguments. Write {name}({example}).")
                return self._with_parameters(op, keywords), arguments
        raise self._error(node, f"this is not part of an expression. {_ALLOWED}")

    def _with_parameters(self, op: type[Op], keywords: list[ast.keyword]) -> Op:
        options, values = {option.name: option for option in op.parameters}, {}
        for keyword in keywords:
            if keyword.arg not in options or keyword.arg in values:
                takes = f"only {' and '.join(options)}, once" if options else "no keyword"
                raise self._error(keyword.col_offset, f"{op.name} takes {takes}. Remove this.")
            try:
                values[keyword.arg] = parse_real(keyword.arg, ast.unparse(keyword.value))
                op(**values)
            except InputError as error:
                raise self._error(keyword.value, str(error)) from None
        return op(**values)

    def _error(self, place: ast.expr | int, cause: str) -> InputError:
        column = place if isinstance(place, int) else place.col_offset
        start = max(0, column - 50)
        excerpt = "".join(c if c.isprintable() else "?" for c in self._source[start : start + 68])
        pointer = " " * (column - start) + "^"
        return InputError(
            f"column {column + 1} of the expression: {cause}\n  {excerpt}\n  {pointer}"
        )


def _apply(op: Op, operands: list[Tensor | float]) -> Tensor | float:
    """Apply an op to tensors or numbers.

    The result is like the larger operand, or the left on a tie. A number takes that one's dtype.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not isinstance(op, Elementwise):
        if len(tensors) < len(operands):
            raise InputError("this takes rows, not a number. Give it an input.")
        return op(*tensors)
    if not tensors:
        return _fold(op, operands)
    larger = max(tensors, key=lambda operand: operand.elements)
    for value in (operand for operand in operands if not isinstance(operand, Tensor)):
        _require_in_range(value, larger.dtype)
    number = tensor(larger.dtype, (1,))
    sources = (x if isinstance(x, Tensor) else replace(number, constant=x) for x in operands)
    return op(*sources, like=larger)


def _require_in_range(number: float, dtype: DType) -> None:
    if dtype is DType.F16 and math.isfinite(number) and abs(number) >= _F16_OVERFLOW:
        raise InputError(
            f"{number:g} would be infinite in f16, whose largest number is 65504. "
            "Use a wider dtype, or multiply by the number's inverse."
        )


def python_operator(name: str, *operands: Tensor | float) -> Tensor:
    """Apply one of Python's operators to tensors, by the same rules as in an expression."""
    try:
        values = [each if isinstance(each, Tensor) else float(each) for each in operands]
    except OverflowError:
        values = [math.inf]
    if not all(isinstance(value, Tensor) or math.isfinite(value) for value in values):
        raise InputError(f"{name} takes only finite numbers. Change the number.")
    result = _apply(OPS[name](), values)
    assert isinstance(result, Tensor)
    return result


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
    for text, shapes in (
        ("rms_norm(a+b)*c", {"c": (width,)}),
        ("gelu(norm(a*b,eps=0.1)+c)*a", {"b": (1, 6)}),
        ("soft_max(a*b,c,scale=0.5)", {}),
        ("a/sum_rows(exp(a)*b)", {}),
        ("norm(rms_norm(a)*b)+c", {"c": (2,)}),
    ):
        yield Trial(text, built(text, **shapes))
    for _ in range(6):
        text = random_text(chance, chance.randint(2, 4))
        yield Trial(text, built(text, c=chance.choice([(width, 6), (width,), (1, 6)])))
