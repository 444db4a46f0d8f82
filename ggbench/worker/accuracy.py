"""Measures what a dtype loses: the error of a program's result against the same graph in f64."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from ggbench.backends.protocol import Program
from ggbench.ops.declaration import Pattern
from ggbench.ops.definitions.casting import Cast, Conversion
from ggbench.ops.dtypes import Array, DType, Kind
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import Graph
from ggbench.ops.reference import Reference
from ggbench.ops.tensors import Tensor
from ggbench.worker.inputs import input_blocks, usual_ranges

_PERIOD = 257 * 256  # of the random values: whole blocks of any type
_FEWEST_RESULTS = 64  # with fewer, the figure would be mostly chance
_MOST_RESULTS, _MOST_READS = 1 << 14, 1 << 24  # that the reference may take


class _Unrounded:
    """Takes the place of a node's dtype, so that the reference keeps its f64 values."""

    is_quantised, block_elements = False, 1

    def encoded(self, values: Array) -> Array:
        return values.astype(np.float64)


def relative_error(program: Program, graph: Graph, seed: int) -> float | None:
    """Measure the norm of the error over that of the exact result. This replaces the inputs.

    None if we cannot encode a dtype, if there are few results, or if one is not finite.
    """
    result = graph.results[0]
    elements = min(result.elements, _MOST_RESULTS, _MOST_READS // graph.reference_reads)
    if elements < _FEWEST_RESULTS or graph.longest_reduction > _MOST_READS // 4:
        return None
    values = _ordinary_values(graph, seed)
    try:
        stored = {tensor: tensor.dtype.encoded(values[tensor]) for tensor in graph.inputs}
    except NotImplementedError:  # the gguf package only decodes this type
        return None
    for tensor, block in stored.items():
        program.fill(tensor, block)
    program.run()
    program.synchronize()

    blocks = max(1, elements // result.dtype.block_elements)
    fused_result = program.plan.graph.results[0]
    found = DType.decoded(program.read(fused_result, 0, blocks)).ravel()
    exact = _twins(graph, cast(DType, _Unrounded()))
    true = (
        Reference({exact[tensor]: block for tensor, block in values.items()})
        .stored(exact[result], np.arange(len(found)))
        .value
    )
    error = float(np.linalg.norm(found - true) / np.linalg.norm(true))
    return error if math.isfinite(error) else None


def _twins(graph: Graph, dtype: DType) -> dict[Tensor, Tensor]:
    """Make a twin of each tensor. The inputs' are f32, and the nodes' have that dtype."""
    twins = {
        tensor: tensor if tensor.dtype.kind is Kind.INTEGER else replace(tensor, dtype=DType.F32)
        for tensor in graph.inputs
    }

    def twin(source: Tensor) -> Tensor:
        storage = twins[source.storage]
        return replace(source, dtype=storage.dtype, base=storage) if source.base else storage

    for node in graph.nodes:
        op = Cast(DType.F32) if isinstance(node.op, Conversion) else node.op
        sources = tuple(map(twin, node.sources))
        twins[node] = replace(node, dtype=dtype, op=op, sources=sources)
    return twins


def _ordinary_values(graph: Graph, seed: int) -> dict[Tensor, Array]:
    """Draw f32 values for the inputs, which are the same whatever the graph's dtypes.

    They are normal ones, except for ids, masks and operands that must stay in an op's domain.
    """
    twins, chance = _twins(graph, DType.F32), np.random.default_rng(seed)
    in_f32 = Graph.of([twins[result] for result in graph.results])
    usual, ranges = input_blocks(in_f32, seed, None), usual_ranges(in_f32)
    has_domain = any(
        isinstance(node.op, Elementwise) and not isinstance(node.op, Cast) for node in graph.nodes
    )
    values = {tensor: usual[twins[tensor]] for tensor in graph.inputs}
    for tensor in graph.variables:
        count = min(_PERIOD, tensor.elements)
        if has_domain and not isinstance(ranges[twins[tensor]], Pattern):
            values[tensor] = np.resize(values[tensor], count)
        else:
            values[tensor] = chance.standard_normal(count, np.float32)
    return values
