"""The pass that joins chains of element-wise ops, around at most one row op, into kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from ggbench.ops.declaration import Change, Op
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import Term, call, evaluate, operand, rebuilt
from ggbench.ops.graph import Graph
from ggbench.ops.rowwise import RowFormula, RowOp
from ggbench.ops.tensors import Shape, Tensor

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

_MAX_MEMBERS = 64  # keeps compile times, and a card's argument list, short


@dataclass(eq=False)
class Fused(Op):
    name = "fused"

    members: tuple[Tensor, ...]  # nodes of the original graph; the last is the result

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        # From the original nodes, so that a fault in this pass shows as a wrong result.
        return reference.stored(self.members[-1], indexes)

    def changes(self, node: Tensor) -> list[Change]:
        return ["values"] * len(node.sources)


@dataclass(eq=False)
class FusedElements(Fused, Elementwise):
    formula: Term


@dataclass(eq=False)
class FusedRows(Fused, RowOp):
    whole: RowFormula

    def formula(self, node: Tensor) -> RowFormula:
        return self.whole

    def domain(self, node: Tensor) -> Shape:
        return _domain(self.members[-1])


def fuse(graph: Graph) -> Graph:
    """A graph with the same inputs and roundings, and fewer nodes."""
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
            op = _fused(members, operands)
            replacement[root] = replace(root, op=op, sources=tuple(map(redirect, operands)))
    nodes = tuple(replacement[members[-1]] for members in groups)
    return Graph(graph.inputs, nodes, tuple(map(redirect, graph.outputs)))


def _groups(graph: Graph) -> list[tuple[Tensor, ...]]:
    """Group the nodes to fuse.

    A node joins its readers only if they are all in one group, so nothing is computed twice.
    """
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
    group, domain = (node, *members), _domain(members[0])
    shapes = [source.shape for member in group for source in member.sources]
    # One loop nest serves tiles only if each divides the next: 2 and 4, but not 2 and 3.
    tiles_nest = all(
        larger % smaller == 0
        for lengths in zip(*shapes, strict=True)
        for smaller, larger in pairwise(sorted(lengths))
    )
    row_ops = sum(isinstance(member.op, RowOp) for member in group)
    return (
        all(isinstance(member.op, Elementwise | RowOp) for member in group)
        and node.shape == domain  # a smaller value would be recomputed for each repeat
        and not (isinstance(node.op, RowOp) and node.op.collapses)
        and (row_ops == 0 or (row_ops == 1 and all(s[0] in (1, domain[0]) for s in shapes)))
        and len(members) < _MAX_MEMBERS
        and tiles_nest
    )


def _domain(node: Tensor) -> Shape:
    return node.op.domain(node) if isinstance(node.op, RowOp) else node.shape


def _fused(members: tuple[Tensor, ...], operands: Sequence[Tensor]) -> Fused:
    terms = {tensor: operand(position) for position, tensor in enumerate(operands)}
    rows: RowFormula | None = None
    for member in members:
        arguments = [terms[source] for source in member.sources]
        if isinstance(member.op, RowOp):
            rows = member.op.formula(member)
            rows = replace(rows, before=evaluate([rows.before], arguments, rebuilt)[0])
            if rows.after is None:
                return FusedRows(members, rows)
            (term,) = evaluate([rows.after], [*arguments, operand(len(operands))], rebuilt)
        else:
            assert isinstance(member.op, Elementwise)
            (term,) = evaluate([member.op.formula_for(member.dtype)], arguments, rebuilt)
        stored_anyway = member.dtype is DType.F32 or member is members[-1]
        terms[member] = term if stored_anyway else call(f"round_{member.dtype}", term)
    return FusedRows(members, replace(rows, after=term)) if rows else FusedElements(members, term)
