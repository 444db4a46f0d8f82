"""Multiplies an op's shapes, parameters and dtypes out into graphs, in the order given."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggbench.cli import parsing
from ggbench.cli.options import CaseOptions, Texts
from ggbench.harness.experiment import require_case_count
from ggbench.ops.describe import Description, dtype_label
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError, quoted, unknown
from ggbench.ops.expression import Expression
from ggbench.ops.graph import Graph
from ggbench.ops.recipe import DEFAULT_SIZE, Parameter, Recipe
from ggbench.ops.tensors import Params, Shape, as_shape, tensor


@dataclass(frozen=True)
class Workload:
    graph: Graph
    description: Description | None = None  # None: the graph describes itself


def op_workloads(
    recipe: Recipe, options: CaseOptions, given: Mapping[str, Texts]
) -> list[Workload]:
    b_shapes = [parsing.parse_shape(text) for text in options.b_shape or []]
    values = [_parameter_values(p, given.get(p.name)) for p in recipe.parameters]
    shapes, dtypes = _shapes(options, recipe.default_shape), _dtypes(options, recipe.operands)
    workloads = []
    for shape, b_shape, *chosen, dtype in _product(shapes, b_shapes or [None], *values, dtypes):
        named = {p.name: value for p, value in zip(recipe.parameters, chosen, strict=True)}
        inputs = map(tensor, dtype, (shape, b_shape or shape))
        workloads.append(Workload(Graph.of(recipe.build(*inputs, **named))))
    return workloads


def expression_workloads(text: str, options: CaseOptions) -> list[Workload]:
    expression = Expression(text)
    names = expression.names
    own_shapes, own_dtypes = _own_inputs(options.input or [], names)
    workloads = []
    for shape, dtypes in _product(_shapes(options, DEFAULT_SIZE), _dtypes(options, len(names))):
        inputs = {
            name: tensor(own_dtypes.get(name, dtype), own_shapes.get(name, shape))
            for name, dtype in zip(names, dtypes, strict=True)
        }
        result = expression.build(inputs)
        params: Params = {"expr": expression.text}
        params |= {
            f"{n}_shape": list(t.shape) for n, t in inputs.items() if t.shape != result.shape
        }
        label = dtype_label(each.dtype for each in inputs.values())
        description = Description("expr", label, list(result.shape), params)
        workloads.append(Workload(Graph.of(result), description))
    return workloads


def _product(*lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    require_case_count(math.prod(map(len, lists)))
    return list(itertools.product(*lists))


def _shapes(options: CaseOptions, default: str) -> list[Shape]:
    if options.shape and options.size:
        raise InputError("--size and --shape both set the tensor's shape. Give one of them.")
    if options.size:
        return [as_shape([size]) for size in parsing.parse_sizes(options.size)]
    return [parsing.parse_shape(text) for text in options.shape or [default]]


def _dtypes(options: CaseOptions, operands: int) -> list[list[DType]]:
    texts = parsing.split_list("--dtype", options.dtype or ["f32"])
    return [parsing.parse_dtypes(text, operands) for text in texts]


def _parameter_values(parameter: Parameter, texts: Texts) -> list[object]:
    flag = f"--{parameter.name.replace('_', '-')}"
    if not (texts := texts or ([parameter.default] if parameter.default else None)):
        return [None]
    if parameter.kind == "axes":
        items = (parsing.split_list(flag, [text.strip(" ()[]")]) for text in texts)
        return [tuple(parsing.parse_integer(flag, axis) for axis in axes) for axes in items]
    if parameter.kind == "pair":
        return [parsing.parse_pair(flag, text) for text in texts]
    if parameter.kind == "word":
        return [word.lower() for word in parsing.split_list(flag, texts)]
    return list(parsing.parse_counts(flag, texts))


def _own_inputs(
    texts: Sequence[str], names: Sequence[str]
) -> tuple[dict[str, Shape], dict[str, DType]]:
    shapes, dtypes = {}, {}
    for text in texts:
        name, parts = parsing.parse_assignment("--input", text, "c=4096:f32")
        if name not in names:
            raise unknown("input", name, names)
        for part in map(str.strip, parts.split(":")):
            if (name in shapes and part[:1].isdigit()) or (
                name in dtypes and not part[:1].isdigit()
            ):
                raise InputError(f"--input {quoted(text)} sets {name} a second time. Give it once.")
            if part[:1].isdigit():
                shapes[name] = parsing.parse_shape(part)
            else:
                dtypes[name] = DType.parse(part)
    return shapes, dtypes
