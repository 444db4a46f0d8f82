"""Gives each tensor of a graph its place in one buffer, before any memory exists."""

from dataclasses import dataclass, field, replace

from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor, tensor

ALIGNMENT = 256  # bytes: a whole number of cache lines, and what CUDA's own allocator gives
GUARD_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    offsets: dict[Tensor, int]  # in bytes, for each tensor that owns memory
    size_bytes: int
    overwritten: tuple[Tensor, ...]  # the inputs that a run destroys
    repackable: tuple[Tensor, ...] = ()  # the inputs that a library may keep in its own layout
    # Tensors that no kernel may touch, each with the tensor that it lies beside.
    guards: dict[Tensor, Tensor] = field(default_factory=dict)
    guard_bytes: int = 0  # what they add to the size

    def offset(self, tensor: Tensor) -> int:
        return self.offsets[tensor.storage]

    def overwrites(self, node: Tensor, source: Tensor) -> bool:
        """Whether `node` is computed in the memory of its `source`."""
        return self.offset(node) == self.offset(source)


def plan_memory(graph: Graph, inplace: bool = False, repack: bool = True) -> Plan:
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
        start, size_bytes = 0, tensor.size_bytes
        for taken, end in sorted(live.items()):
            if taken - start >= size_bytes:
                break
            start = -(-end // ALIGNMENT) * ALIGNMENT
        offsets[tensor], live[start] = start, start + size_bytes

    for each in graph.inputs:
        place(each)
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
    return Plan(graph, offsets, size_bytes, tuple(overwritten), graph.weights if repack else ())


def _can_overwrite(node: Tensor, storage: Tensor) -> bool:
    """Safe only if each element is read by the one step that then writes it."""
    return (
        isinstance(node.op, Elementwise)
        and storage.dtype is node.dtype
        and all(s.lines_up_with(node) for s in node.sources if s.storage is storage)
    )


def guarded(plan: Plan, added_bytes: int = 0) -> Plan:
    """The plan with a guard tensor in a gap on each side of every stretch of tensors.

    The gaps are whole pages, which keeps the tensors' alignment. The last grows until they add
    `added_bytes` in all.
    """
    offsets: dict[Tensor, int] = {}
    guards: dict[Tensor, Tensor] = {}
    end = shift = 0

    def guard_up_to(start: int, neighbour: Tensor) -> None:
        guard = guard_of(start - end)
        guards[guard] = neighbour
        offsets[guard] = end + end % 2  # some blocks have an odd size

    in_order = sorted(plan.offsets, key=plan.offsets.__getitem__)
    for before, each in zip([in_order[0], *in_order], in_order, strict=False):
        if plan.offsets[each] + shift >= end:
            shift += GUARD_BYTES
            guard_up_to(plan.offsets[each] + shift, before if before.op else each)
        offsets[each] = plan.offsets[each] + shift
        end = max(end, offsets[each] + each.size_bytes)
    guard_up_to(end + GUARD_BYTES, in_order[-1])
    guard_bytes = max(shift + GUARD_BYTES, added_bytes)
    size_bytes = plan.size_bytes + guard_bytes
    return replace(
        plan, offsets=offsets, size_bytes=size_bytes, guards=guards, guard_bytes=guard_bytes
    )


def guard_of(size_bytes: int) -> Tensor:
    return tensor("f16", [size_bytes // 2])
