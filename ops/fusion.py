"""The pass that joins chains of element-wise ops into single kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from ggbench.ops.dtypes import Array, DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import Term, call, evaluate, operand, rebuilt
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

_MAX_MEMBERS = 64  # keeps compile times, and a card's argument list, short


@dataclass(frozen=True, eq=False)
class Fused(Elementwise):
    name = "fused"

    formula: Term
    members: tuple[Tensor, ...]  # nodes of the original graph; the last is the result

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        # From the original nodes, so that a fault in this pass shows as a wrong result.
        return reference.stored(self.members[-1], indexes)


def fuse(graph: Graph) -> Graph:
    """An equivalent graph, bit for bit, with the same inputs and fewer nodes."""
    replacement: dict[Tensor, Tensor] = {tensor: tensor for tensor in graph.inputs}

    def redirect(tensor: Tensor) -> Tensor:
        return (
            replace(tensor, base=replacement[tensor.base]) if tensor.base else replacement[tensor]
        )

    groups = _groups(graph)
    for members in groups:
        root = members[-1]
        if len(members) == 1:
            replacement[root] = replace(root, sources=tuple(map(redirect, root.sources)))
        else:
            operands = list(
                dict.fromkeys(s for m in members for s in m.sources if s not in members)
            )
            op = Fused(_formula(members, operands), members)
            replacement[root] = replace(root, op=op, sources=tuple(map(redirect, operands)))
    nodes = tuple(replacement[members[-1]] for members in groups)
    return Graph(graph.inputs, nodes, tuple(map(redirect, graph.outputs)))


def _groups(graph: Graph) -> list[tuple[Tensor, ...]]:
    """A node joins its readers if they are all in one group, so nothing is computed twice."""
    kept = {output.storage for output in graph.outputs}
    kept |= {source.base for node in graph.nodes for source in node.sources if source.base}
    reading_groups: dict[Tensor, set[Tensor]] = {}
    groups: dict[Tensor, list[Tensor]] = {}  # by their last node
    for node in reversed(graph.nodes):
        root, *others = reading_groups.get(node, {node})
        if others or node in kept or not _can_join(node, groups[root]):
            root = node
        groups.setdefault(root, []).append(node)
        for source in node.sources:
            reading_groups.setdefault(source.storage, set()).add(root)
    return [tuple(reversed(members)) for members in reversed(groups.values())]


def _can_join(node: Tensor, members: Sequence[Tensor]) -> bool:
    root = members[0]
    shapes = [source.shape for member in (node, *members) for source in member.sources]
    # One loop nest serves tiles only if each divides the next: 2 and 4, but not 2 and 3.
    tiles_nest = all(
        larger % smaller == 0
        for lengths in zip(*shapes, strict=True)
        for smaller, larger in pairwise(sorted(lengths))
    )
    return (
        isinstance(node.op, Elementwise)
        and isinstance(root.op, Elementwise)
        and node.shape == root.shape  # a smaller value would be recomputed for each repeat
        and len(members) < _MAX_MEMBERS
        and tiles_nest
    )


def _formula(members: Sequence[Tensor], operands: Sequence[Tensor]) -> Term:
    terms = {tensor: operand(position) for position, tensor in enumerate(operands)}
    for member in members:
        assert isinstance(member.op, Elementwise)
        (term,) = evaluate([member.op.formula], [terms[s] for s in member.sources], rebuilt)
        stored_anyway = member.dtype is DType.F32 or member is members[-1]
        terms[member] = term if stored_anyway else call(f"round_{member.dtype}", term)
    return terms[members[-1]]
