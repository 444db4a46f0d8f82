"""Multiplies an op's options out into cases, in the order given."""

import itertools
import math
from collections.abc import Sequence, Sized
from typing import TypeVar

from ggbench.backends import registry
from ggbench.cli import parsing
from ggbench.cli.options import CaseOptions, RunOptions
from ggbench.harness.experiment import Case, require_case_count
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.graph import Graph
from ggbench.ops.recipe import Recipe
from ggbench.ops.tensors import Shape, as_shape, tensor
from ggbench.records.run import Settings

DEFAULT_SIZE = "64M"
Item = TypeVar("Item")


def expand_cases(recipe: Recipe, options: CaseOptions) -> list[Case]:
    shapes = _shapes(options)
    b_shapes = [parsing.parse_shape(text) for text in options.b_shape or []]
    dtypes = [
        parsing.parse_dtypes(text, recipe.operands)
        for text in parsing.split_list("--dtype", options.dtype or ["f32"])
    ]
    backends = [
        registry.backend_name(text)
        for text in parsing.split_list("--backend", options.backend or [registry.AUTO])
    ]
    devices = parsing.split_list("--device", options.device or [])
    threads = [
        parsing.parse_integer("--threads", text)
        for text in parsing.split_list("--threads", options.threads or [])
    ]
    lists: list[Sized] = [shapes, b_shapes, dtypes, backends, devices, threads]
    require_case_count(math.prod(len(values) or 1 for values in lists))
    graphs = [
        Graph.of(recipe.build(*map(tensor, operand_dtypes, (shape, b_shape or shape))))
        for shape, b_shape, operand_dtypes in itertools.product(shapes, _or_none(b_shapes), dtypes)
    ]
    return [
        Case(graph, backend, device, count, options.inplace)
        for graph, backend, device, count in itertools.product(
            graphs, backends, _or_none(devices), _or_none(threads)
        )
    ]


def read_settings(options: RunOptions) -> Settings:
    verify = options.verify.strip().lower()
    if verify not in ("auto", "full"):
        raise unknown("--verify value", options.verify, ["auto", "full"])
    return Settings(
        rounds=options.rounds,
        samples=options.samples,
        warmup=options.warmup,
        seed=options.seed,
        verify="full" if verify == "full" else "auto",
        fill=None if options.fill is None else parsing.parse_fill(options.fill),
        head=options.head,
        timeout_s=options.timeout,
    )


def _shapes(options: CaseOptions) -> list[Shape]:
    if options.shape and options.size:
        raise InputError("--size and --shape both set the tensor's shape. Give one of them.")
    if options.shape:
        return [parsing.parse_shape(text) for text in options.shape]
    return [as_shape([size]) for size in parsing.parse_sizes(options.size or [DEFAULT_SIZE])]


def _or_none(values: Sequence[Item]) -> Sequence[Item | None]:
    return values or [None]
