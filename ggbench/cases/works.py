"""Multiplies shapes, parameters and dtypes out into graphs, in the order given."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ggbench.cases.options import EXPRESSION, INPUT, SHAPES, SIZE, dtype_option
from ggbench.ops.declaration import DEFAULT_SHAPE, Op
from ggbench.ops.dtypes import FLOATS, DType, any_of, dtype_label
from ggbench.ops.errors import InputError, blaming, quoted, unknown
from ggbench.ops.expression import Expression
from ggbench.ops.graph import Graph
from ggbench.ops.options import Given
from ggbench.ops.spelling import parse_shape
from ggbench.ops.tensors import Params, Shape, as_shape, tensor
from ggbench.ops.work import Work

MAX_CASES = 512
_DEFAULT_ROWS = "4096x4096"


def read_works(op: type[Op] | None, given: Given) -> list[Work]:
    """Of an op, or of the expression that is given."""
    return _op_works(op, given) if op else _expression_works(given)


def require_case_count(count: int) -> None:
    if count > MAX_CASES:
        raise InputError(
            f"these lists make {count:,} cases, and a run holds at most {MAX_CASES}. "
            "Shorten a list, or split the run."
        )


def product(*lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    """An empty list leaves its place to None."""
    require_case_count(math.prod(len(values) or 1 for values in lists))
    return list(itertools.product(*(values or [None] for values in lists)))


def _op_works(op: type[Op], given: Given) -> list[Work]:
    options = {option.name: option.values(given) for option in op.options()}
    shapes = _shapes(given, op.operands[0].default_shape or "1")
    dtypes = _dtypes(op, given, op.dtype_count())
    return [
        Work.of(Graph.of(op.from_options(shape, dtype, **dict(zip(options, values, strict=True)))))
        for shape, *values, dtype in product(shapes, *options.values(), dtypes)
    ]


def _expression_works(given: Given) -> list[Work]:
    with blaming(EXPRESSION.name):
        expression = Expression(EXPRESSION.value(given) or "")
    names, works = expression.names, []
    with blaming(INPUT.name):
        own_shapes, own_dtypes = _own_inputs(INPUT.values(given), names)
    shapes = _shapes(given, _DEFAULT_ROWS if expression.has_rows else DEFAULT_SHAPE)
    for shape, dtypes in product(shapes, _dtypes(None, given, len(names))):
        for dtype in (d for d in (*dtypes, *own_dtypes.values()) if d.is_quantised):
            raise InputError(
                f"an expression takes {any_of(FLOATS)}, not {dtype}. Quantised types are for "
                "mul-mat, get-rows, cast and flash-attn.",
                "dtype",
            )
        inputs = {
            name: tensor(own_dtypes.get(name, dtype), own_shapes.get(name, shape))
            for name, dtype in zip(names, dtypes, strict=True)
        }
        with blaming(EXPRESSION.name):
            result = expression.build(inputs)
        params: Params = {"expr": expression.text}
        whole = max((result, *inputs.values()), key=lambda each: each.elements).shape
        params |= {f"{n}_shape": list(t.shape) for n, t in inputs.items() if t.shape != whole}
        label = dtype_label(each.dtype for each in inputs.values())
        works.append(Work(Graph.of(result), "expr", label, list(whole), params))
    return works


def _shapes(given: Given, default: str) -> list[Shape]:
    shapes, sizes = SHAPES.values(given), SIZE.values(given)
    if shapes and sizes:
        raise InputError("--size and --shape both set the tensor's shape. Give one of them.")
    return shapes or [as_shape([size]) for size in sizes] or SHAPES.read(default)


def _dtypes(op: type[Op] | None, given: Given, operands: int) -> list[list[DType]]:
    """`f16` is for every operand, and `f16:f32` has one for each."""
    lists = [[*map(DType.parse, label.split(":"))] for label in dtype_option(op).values(given)]
    for dtypes in (dtypes for dtypes in lists if len(dtypes) not in (1, operands)):
        raise InputError(
            f"dtype {dtype_label(dtypes)!r} names {len(dtypes)} operands, but there "
            f"{'is 1' if operands == 1 else f'are {operands}'}. To compare dtypes, use commas.",
            "dtype",
        )
    return [dtypes * (operands // len(dtypes)) for dtypes in lists]


def _own_inputs(
    inputs: Sequence[tuple[str, str]], names: Sequence[str]
) -> tuple[dict[str, Shape], dict[str, DType]]:
    shapes: dict[str, Shape] = {}
    dtypes: dict[str, DType] = {}
    for name, parts in inputs:
        if name not in names:
            raise unknown("input", name, names)
        for part in map(str.strip, parts.split(":")):
            is_shape = part[:1].isdigit()
            if name in (shapes if is_shape else dtypes):
                raise InputError(
                    f"--input sets {name} a second time, to {quoted(part)}. Give it once."
                )
            if is_shape:
                shapes[name] = parse_shape(INPUT.flag, part)
            else:
                dtypes[name] = DType.parse(part)
    return shapes, dtypes
