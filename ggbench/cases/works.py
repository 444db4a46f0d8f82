"""Multiplies shapes, parameters and dtypes out into graphs, in the order given."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ggbench.cases.options import EXPRESSION, INPUT, SHAPES, SIZE, dtype_option
from ggbench.cases.sizes import shapes_of_size
from ggbench.ops.declaration import DEFAULT_SHAPE, Op
from ggbench.ops.dtypes import FLOATS, DType, any_of, dtype_label
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.errors import InputError, blaming, quoted, unknown
from ggbench.ops.expression import Expression
from ggbench.ops.graph import Graph
from ggbench.ops.options import Given
from ggbench.ops.spelling import format_count, parse_shape
from ggbench.ops.tensors import Params, Shape, as_shape, format_shape, tensor
from ggbench.ops.work import Work

MAX_CASES = 512
_DEFAULT_ROWS = "4096x4096"


def read_works(op: type[Op] | None, given: Given) -> list[Work]:
    """List the works that the options describe, for an op or else for the given expression."""
    return _op_works(op, given) if op else _expression_works(given)


def require_case_count(count: int) -> None:
    if count > MAX_CASES:
        raise InputError(
            f"these lists make {count:,} cases, and a run holds at most {MAX_CASES}. "
            "Shorten a list, or split the run."
        )


def product(*lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    """List every combination of the lists' values. An empty list contributes None."""
    require_case_count(math.prod(len(values) or 1 for values in lists))
    return list(itertools.product(*(values or [None] for values in lists)))


def _op_works(op: type[Op], given: Given) -> list[Work]:
    def build(values: Mapping[str, Any], dtypes: list[DType], shape: Shape) -> Work:
        work = Work.of(Graph.of(op.from_options(shape, dtypes, **values)))
        typed = {
            o.name: o.syntax.spell(values[o.name]) for o in options if values[o.name] is not None
        }
        return replace(work, options=typed | {"dtype": dtype_label(dtypes)})

    options, default = op.options(), op.operands[0].default_shape
    lists = [option.values(given) for option in options]
    works = []
    for extent, *values, dtypes in product(
        _extents(given), *lists, _dtypes(op, given, op.dtype_count())
    ):
        named = {option.name: value for option, value in zip(options, values, strict=True)}
        is_elementwise = issubclass(op, Elementwise)
        works.append(_shaped(partial(build, named, dtypes), extent, default or "1", is_elementwise))
    return works


def _expression_works(given: Given) -> list[Work]:
    with blaming(EXPRESSION.name):
        expression = Expression(EXPRESSION.value(given) or "")
    names = expression.names
    with blaming(INPUT.name):
        own_shapes, own_dtypes = _own_inputs(INPUT.values(given), names)

    def build(dtypes: list[DType], shape: Shape) -> Work:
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
        options = {"expr": expression.text, "input": given.get(INPUT.name), "dtype": label}
        return Work(Graph.of(result), "expr", label, list(whole), params, options)

    default = _DEFAULT_ROWS if expression.has_rows else DEFAULT_SHAPE
    return [
        _shaped(partial(build, dtypes), extent, default, not expression.has_rows)
        for extent, dtypes in product(_extents(given), _dtypes(None, given, len(names)))
    ]


def _extents(given: Given) -> Sequence[Shape | int]:
    shapes, sizes = SHAPES.values(given), SIZE.values(given)
    if shapes and sizes:
        raise InputError("--size and --shape both set the tensor's shape. Give one of them.")
    return shapes or sizes


def _shaped(
    build: Callable[[Shape], Work], extent: Shape | int | None, default: str, is_elementwise: bool
) -> Work:
    """Build the work on the given shape or size, or else on the default shape."""
    usual = parse_shape(SHAPES.flag, default)
    if extent is None:
        return build(usual)
    if not isinstance(extent, int):
        work = build(extent)
        return replace(work, options={**work.options, SHAPES.name: format_shape(extent)})
    for shape in shapes_of_size(extent, usual, is_elementwise):
        with suppress(InputError):  # another operand or a window may need other rows
            work = build(shape)
            break
    else:
        work = build(shape := as_shape([extent]))  # whose error speaks of the size as it was typed
    note = None
    if shape[0] == extent and usual[1] > 1 and (extent > 2 * usual[0] or not is_elementwise):
        note = (
            f"Size {format_count(extent)} does not divide into rows that suit this case, so it is "
            "one row. For several, choose another size or give --shape."
        )
    return replace(work, options={**work.options, SIZE.name: extent}, note=note)


def _dtypes(op: type[Op] | None, given: Given, operands: int) -> list[list[DType]]:
    """List each choice's dtypes by operand. `f16` is for all, and `f16:f32` has one for each."""
    lists = [choice.dtypes for choice in dtype_option(op).values(given)]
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
                dtypes[name] = DType.parse(part, FLOATS)
    return shapes, dtypes
