"""The ops that some outputs need, in an order that can run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ggbench.ops.declaration import Change, Op
from ggbench.ops.dtypes import Kind
from ggbench.ops.errors import InputError
from ggbench.ops.tensors import Tensor, require_tensors


@dataclass(frozen=True, eq=False)
class Graph:
    # Sources come before their users, which also keeps pickling shallow.
    inputs: tuple[Tensor, ...]
    nodes: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # may be views

    @classmethod
    def of(cls, outputs: Tensor | Sequence[Tensor]) -> Graph:
        wanted = tuple(outputs) if isinstance(outputs, Sequence) else (outputs,)
        require_tensors("a graph", *wanted)
        if not wanted:
            raise InputError("the list of outputs is empty. Pass at least one tensor.")
        ordered: dict[Tensor, None] = {}
        pending = [output.storage for output in reversed(wanted)]
        while pending:
            sources = (source.storage for source in pending[-1].sources)
            if missing := next((source for source in sources if source not in ordered), None):
                pending.append(missing)
            else:
                ordered[pending.pop()] = None
        inputs = tuple(tensor for tensor in ordered if tensor.op is None)
        return cls(inputs, tuple(tensor for tensor in ordered if tensor.op), wanted)

    @cached_property
    def variables(self) -> tuple[Tensor, ...]:
        """The inputs that may hold any value: not the numbers of an expression, ids or masks."""
        data = {output.storage for output in self.outputs}
        for node in self.nodes:
            operands = getattr(node.op, "operands", ())  # a fused op declares none
            masks = {n for n, operand in enumerate(operands) if not operand.is_data}
            data |= {source.storage for n, source in enumerate(node.sources) if n not in masks}
        floats = (t for t in self.inputs if t.dtype.kind is not Kind.INTEGER)
        return tuple(t for t in floats if t.constant is None and t in data)

    @cached_property
    def changes(self) -> dict[Tensor, Change]:
        """How each input changes between timed calls: the least that its uses allow."""
        allowed: dict[Tensor, set[Change]] = {}
        for source, change in self._uses():
            if source.storage.op is None and source.constant is None:
                allowed.setdefault(source.storage, set()).add(change)
        order = "nothing", "ids", "signs", "values", "mask"
        return {tensor: min(kinds, key=order.index) for tensor, kinds in allowed.items()}

    @cached_property
    def weights(self) -> tuple[Tensor, ...]:
        """The inputs that are used only as weights."""
        others = {output.storage for output in self.outputs}
        others |= {source.storage for source, change in self._uses() if change != "nothing"}
        return tuple(tensor for tensor in self.inputs if tensor not in others)

    def _uses(self) -> Iterator[tuple[Tensor, Change]]:
        for node in self.nodes:
            yield from zip(node.sources, op_of(node).changes(node), strict=True)

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The nodes whose memory the outputs show."""
        return tuple(dict.fromkeys(output.storage for output in self.outputs if output.storage.op))

    @property
    def input_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.inputs)

    @property
    def reference_reads(self) -> int:
        """Roughly how many elements the reference's costliest step reads for one result."""
        most = max(node.elements * op_of(node).reads_per_result(node) for node in self.nodes)
        return max(1, most // max(result.elements for result in self.results))

    @property
    def longest_reduction(self) -> int:
        return max(op_of(node).reduced_length(node) for node in self.nodes)

    @property
    def bytes_moved(self) -> int:
        return sum(op_of(node).bytes_moved(node) for node in self.nodes)

    @property
    def flops(self) -> int:
        return sum(op_of(node).flops(node) for node in self.nodes)


def op_of(node: Tensor) -> Op:
    assert isinstance(node.op, Op)
    return node.op
