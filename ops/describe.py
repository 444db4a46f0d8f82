"""Names the work that a graph does, alike for the command line and for Python."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ggbench.ops.dtypes import DType
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.tensors import Params, Tensor, contiguous_strides, format_shape


@dataclass(frozen=True)
class Description:
    op: str
    dtype: str  # "f32", or one per input where they differ: "f16:f32"
    shape: list[int]  # of the first input
    params: Params

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def describe(graph: Graph) -> Description:
    dtype = dtype_label(tensor.dtype for tensor in graph.inputs)
    shape = list(graph.inputs[0].shape)
    node = graph.nodes[0]
    if len(graph.nodes) > 1 or len(node.sources) > len(graph.inputs):
        return Description("graph", dtype, shape, {"graph": listing(graph)})
    params = dict(op_of(node).params)
    for prefix, source in zip(("", "b_"), node.sources, strict=False):
        if list(source.storage.shape) != shape:
            params[f"{prefix}shape"] = list(source.storage.shape)
        if source.base and (axes := permutation(source)) != [0, 1, 2, 3]:
            params[f"{prefix}permute"] = axes
    return Description(op_of(node).name, dtype, shape, params)


def dtype_label(dtypes: Iterable[DType]) -> str:
    names = [dtype.value for dtype in dtypes]
    return ":".join(names) if len(set(names)) > 1 else names[0]


def permutation(view: Tensor) -> list[int]:
    """Axes with which `permute` makes `view` from its storage."""
    unclaimed = dict(enumerate(zip(view.shape, view.strides, strict=True)))
    axes = []
    for axis in zip(view.storage.shape, contiguous_strides(view.storage.shape), strict=True):
        axes.append(next(position for position, seen in unclaimed.items() if seen == axis))
        del unclaimed[axes[-1]]
    return axes


def listing(graph: Graph) -> str:
    """The graph on one line, without its dtypes: `t0=[6]; t1=[2]; t2=add(t0,t1); return t2`."""
    names = {tensor: f"t{number}" for number, tensor in enumerate(graph.inputs + graph.nodes)}

    def use(tensor: Tensor) -> str:
        axes = f".permute({','.join(map(str, permutation(tensor)))})" if tensor.base else ""
        return names[tensor.storage] + axes

    lines = [f"{names[tensor]}=[{format_shape(tensor.shape)}]" for tensor in graph.inputs]
    for node in graph.nodes:
        params = [f"{key}={value}" for key, value in op_of(node).params.items()]
        lines.append(
            f"{names[node]}={op_of(node).name}({','.join([*map(use, node.sources), *params])})"
        )
    return "; ".join([*lines, f"return {','.join(map(use, graph.outputs))}"])
