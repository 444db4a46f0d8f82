"""Gives each tensor of a graph its place in one buffer, before any memory exists."""

from dataclasses import dataclass

from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor

ALIGNMENT = 256  # bytes: a whole number of cache lines, and what CUDA's own allocator gives


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    offsets: dict[Tensor, int]  # in bytes, for each tensor that owns memory
    size_bytes: int
    overwritten: tuple[Tensor, ...]  # the inputs that a run destroys

    def offset(self, tensor: Tensor) -> int:
        return self.offsets[tensor.storage]

    def overwrites(self, node: Tensor, source: Tensor) -> bool:
        """Whether `node` is computed in the memory of its `source`."""
        return self.offset(node) == self.offset(source)


def plan_memory(graph: Graph, inplace: bool = False) -> Plan:
    """Lay out `graph` so that no live tensor is clobbered.

    Dead intermediates are always reused. Inputs are kept, unless `inplace` lets an element-wise
    op write over one that nothing reads later.
    """
    last_reader = {source.storage: node for node in graph.nodes for source in node.sources}
    kept = {output.storage for output in graph.outputs}
    offsets: dict[Tensor, int] = {}
    live: dict[int, int] = {}  # start -> end
    overwritten = []

    def place(tensor: Tensor) -> None:
        start = 0
        for taken, end in sorted(live.items()):
            if taken - start >= tensor.size_bytes:
                break
            start = -(-end // ALIGNMENT) * ALIGNMENT
        offsets[tensor], live[start] = start, start + tensor.size_bytes

    for tensor in graph.inputs:
        place(tensor)
    for node in graph.nodes:
        sources = dict.fromkeys(source.storage for source in node.sources)
        dying = [s for s in sources if last_reader[s] is node and s not in kept]
        donor = next(
            (
                s
                for s in dying
                if (s.op or (inplace and s.constant is None)) and _can_overwrite(node, s)
            ),
            None,
        )
        if donor is None:
            place(node)
        else:
            offsets[node] = offsets[donor]
            if donor.op is None:
                overwritten.append(donor)
        for source in dying:
            if source.op and source is not donor:
                del live[offsets[source]]
    size_bytes = max(offset + tensor.size_bytes for tensor, offset in offsets.items())
    return Plan(graph, offsets, size_bytes, tuple(overwritten))


def _can_overwrite(node: Tensor, storage: Tensor) -> bool:
    """Safe only if each element is read by the one step that then writes it."""
    return (
        isinstance(node.op, Elementwise)
        and storage.dtype is node.dtype
        and all(s.lines_up_with(node) for s in node.sources if s.storage is storage)
    )
