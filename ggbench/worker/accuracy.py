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
_MOST_RESULTS, _MOST_READS = 1 << 14, 1 << 22  # that the reference may take


class _Unrounded:
    """Takes the place of a node's dtype, so that the reference keeps its f64 values."""

    is_quantised, block_elements = False, 1

    def encoded(self, values: Array) -> Array:
        return values.astype(np.float64)


def relative_error(program: Program, graph: Graph, seed: int) -> float | None:
    """Measure the norm of the error over that of the exact result. This replaces the inputs.

    None if we cannot encode a dtype, if the reference would be slow, or if a result is not finite.
    """
    if max(graph.reference_reads, graph.longest_reduction) > _MOST_READS:
        return None
    exact = _in_f64(graph)
    values = _ordinary_values(graph, exact, seed)
    try:
        stored = {tensor: tensor.dtype.encoded(values[exact[tensor]]) for tensor in graph.inputs}
    except NotImplementedError:  # the gguf package only decodes this type
        return None
    for tensor, block in stored.items():
        program.fill(tensor, block)
    program.run()
    program.synchronize()

    result = graph.results[0]
    elements = min(result.elements, _MOST_RESULTS, _MOST_READS // graph.reference_reads)
    blocks = max(1, elements // result.dtype.block_elements)
    fused_result = program.plan.graph.results[0]
    found = DType.decoded(program.read(fused_result, 0, blocks)).ravel()
    true = Reference(values).stored(exact[result], np.arange(len(found))).value
    error = float(np.linalg.norm(found - true) / np.linalg.norm(true))
    return error if math.isfinite(error) else None


def _in_f64(graph: Graph) -> dict[Tensor, Tensor]:
    """Copy each tensor of the graph, with f32 inputs and no rounding after them."""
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
        twins[node] = replace(node, dtype=cast(DType, _Unrounded()), op=op, sources=sources)
    return twins


def _ordinary_values(graph: Graph, exact: dict[Tensor, Tensor], seed: int) -> dict[Tensor, Array]:
    """Draw normal values. Ids, masks, and operands with a limited domain keep their own."""
    chance, ranges = np.random.default_rng(seed), usual_ranges(graph)
    has_domain = any(isinstance(node.op, Elementwise) for node in graph.nodes)
    values = {exact[t]: block for t, block in input_blocks(graph, seed, None).items()}
    for tensor in graph.variables:
        count = min(_PERIOD, tensor.elements)
        if has_domain and not (tensor.dtype.is_quantised or isinstance(ranges[tensor], Pattern)):
            # The usual values are already rounded to the dtype, so their low bits are drawn again.
            usual = np.resize(DType.decoded(values[exact[tensor]]), count)
            drawn = usual * chance.uniform(1 - 2**-5, 1, count)
        else:
            drawn = chance.standard_normal(count)
        values[exact[tensor]] = drawn.astype(np.float32)
    return values
