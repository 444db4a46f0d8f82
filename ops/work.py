"""Names the work that a graph does, alike for the command line and for Python."""

import math
from dataclasses import dataclass, field
from typing import Any

from ggbench.ops.declaration import OPS
from ggbench.ops.definitions.casting import Conversion
from ggbench.ops.dtypes import Kind, dtype_label
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.errors import InputError
from ggbench.ops.expression import Expression
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.options import PERMUTATION, SHAPE, Given
from ggbench.ops.tensors import Params, Tensor, format_shape, permutation


@dataclass(frozen=True, eq=False)
class Work:
    """A graph, and what records call it."""

    graph: Graph
    op: str
    dtype: str
    shape: list[int]  # of the first input
    params: Params
    options: Given = field(default_factory=dict)  # that ask for just this work, if any did
    note: str | None = None  # what the user may not expect of it

    @classmethod
    def of(cls, graph: Graph) -> "Work":
        inputs = [tensor for tensor in graph.inputs if tensor.constant is None]
        dtypes = [t.dtype for t in inputs if t.dtype.kind is not Kind.INTEGER]
        dtype, shape = dtype_label(dtypes or [inputs[0].dtype]), list(inputs[0].shape)
        if len(graph.nodes) != 1 or len((node := graph.nodes[0]).sources) > len(inputs):
            return cls(graph, "graph", dtype, shape, {"graph": listing(graph)})
        op = op_of(node)
        dtype = dtype_label(op.dtypes(node))
        return cls(graph, op.name, dtype, shape, op.params | op.operand_params(node))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bits_per_weight(self) -> float | None:
        """The mean bits per element of a lone op's matrices, or else of its quantised tensor."""
        if self.op not in OPS:
            return None
        dtypes = op_of(node := self.graph.nodes[0]).dtypes(node)
        stored = [d.bits_per_element for d in dtypes if d.is_quantised or multiplies(self.op)]
        return sum(stored) / len(stored) if stored else None

    @property
    def key(self) -> str:
        return work_key(self.op, self.shape, self.params)


def work_key(op: str, shape: list[int], params: Params) -> str:
    """Make a key that is equal for cases that do the same work, whatever their dtypes."""
    return repr((op, shape, sorted(params.items())))


def shapeless_key(op: str, shape: list[int], params: Params) -> str | None:
    """Make a key for element-wise work that ignores its shape, or None if the shape matters."""
    try:
        is_chain = op == "expr" and not Expression(str(params.get("expr"))).has_rows
    except InputError:  # the record may come from a release with other functions
        return None
    if not (is_chain or (op in OPS and issubclass(OPS[op], Elementwise))):
        return None
    # An operand of one row repeats in the same way, however the result is cut into rows.
    if any(isinstance(value, list) and value[1:] != [1, 1, 1] for value in params.values()):
        return None
    return work_key(op, [math.prod(shape)], params)


def mostly_reads(op: str) -> bool:
    return op in OPS and OPS[op].mostly_reads


def has_weights(op: str) -> bool:
    return op in OPS and OPS[op].has_weights()


def multiplies(op: str) -> bool:
    return op in OPS and OPS[op].multiplies


def spell_param(op: str, name: str, value: Any) -> str:
    """Spell a parameter as it is typed. The record may come from a release with other ops."""
    if not isinstance(value, list):
        return str(value)
    declared = {option.name: option.syntax for option in OPS[op].options()} if op in OPS else {}
    return declared.get(name, PERMUTATION if name.endswith("permute") else SHAPE).spell(value)


def listing(graph: Graph) -> str:
    """Write a graph on one line, without the inputs' dtypes.

    For example: `t0=[6]; t1=[2]; t2=add(t0,t1); return t2`.
    """
    names = {tensor: f"t{number}" for number, tensor in enumerate(graph.inputs + graph.nodes)}

    def use(tensor: Tensor) -> str:
        axes = f".permute({','.join(map(str, permutation(tensor)))})" if tensor.base else ""
        return names[tensor.storage] + axes

    def value(tensor: Tensor) -> object:
        return f"[{format_shape(tensor.shape)}]" if tensor.constant is None else tensor.constant

    lines = [f"{names[tensor]}={value(tensor)}" for tensor in graph.inputs]
    for node in graph.nodes:
        params = [f"{key}={value}" for key, value in op_of(node).params.items()]
        params += [node.dtype] if isinstance(node.op, Conversion) else []
        lines.append(
            f"{names[node]}={op_of(node).name}({','.join([*map(use, node.sources), *params])})"
        )
    return "; ".join([*lines, f"return {','.join(map(use, graph.outputs))}"])
