"""The right values of any chosen elements of a graph. No element is computed twice."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggbench.ops.bounds import Expected, bounded
from ggbench.ops.dtypes import Array
from ggbench.ops.graph import op_of
from ggbench.ops.tensors import Shape, Tensor
from ggbench.ops.tolerance import Tolerance


class Patch(NamedTuple):
    """A stretch of an input that holds other values than its block's. A later patch wins."""

    tensor: Tensor
    start: int
    values: Array


class Reference:
    """Evaluates a graph with NumPy. Make one per batch of indexes: it keeps what it computed."""

    def __init__(
        self,
        blocks: Mapping[Tensor, Array],
        tolerances: Mapping[Tensor, Tolerance] | None = None,
        patches: Sequence[Patch] = (),
        summaries: dict[Tensor, Array] | None = None,
    ) -> None:
        """Each input is its flat block, repeated. `tolerances` replace some nodes' own.

        References to the same inputs may share the `summaries` that row ops make of their rows.
        """
        self.summaries = {} if summaries is None else summaries
        self._blocks, self.tolerances, self._patches = blocks, tolerances or {}, patches
        self.last_read: dict[Tensor, Array] = {}  # offsets into each input
        self._known: dict[Tensor, tuple[Array, Expected]] = {}
        self._offsets: dict[tuple[Shape, Shape, Shape, int], tuple[Array, Array]] = {}

    def afresh(self) -> "Reference":
        """For a batch that is not worth keeping."""
        return Reference(self._blocks, self.tolerances, self._patches, self.summaries)

    def forget(self) -> None:
        """After a batch that is not worth keeping."""
        self._known, self._offsets = {}, {}

    def at(self, tensor: Tensor, indexes: Array) -> Expected:
        """`tensor` at flat `indexes`, counted through its own shape."""
        return self.tiled(tensor, indexes, tensor.shape)

    def tiled(self, tensor: Tensor, indexes: Array, within: Shape) -> Expected:
        """`tensor`, tiled to the shape `within`, at flat `indexes` of that shape."""
        # Arrays are known by identity, and stored so that no other can take their id.
        key = (tensor.shape, tensor.strides, within, id(indexes))
        if key not in self._offsets:
            self._offsets[key] = indexes, tensor.offsets(indexes, within)
        return self.stored(tensor.storage, self._offsets[key][1])

    def stored(self, storage: Tensor, offsets: Array, repeating: bool = False) -> Expected:
        """What the memory of `storage` holds at `offsets`, which may be `repeating` a lot."""
        if storage.op is None:
            return self._input(storage, offsets)
        if storage not in self._known:
            wanted = np.unique(offsets) if repeating else offsets
            expected = storage.op.reference(storage, wanted, self)
            self._known[storage] = wanted, expected
        known, expected = self._known[storage]
        if known is offsets:
            return expected
        if len(missing := np.setdiff1d(offsets, known)):
            more = op_of(storage).reference(storage, missing, self)
            known, expected = np.concatenate([known, missing]), expected.followed_by(more)
            self._known[storage] = known, expected
        order = known.argsort()
        return expected.take(order[np.searchsorted(known[order], offsets)])

    def _input(self, tensor: Tensor, offsets: Array) -> Expected:
        self.last_read[tensor] = offsets
        if tensor.constant is not None and (tolerance := self.tolerances.get(tensor)):
            true = np.full(len(offsets), tensor.constant)
            return bounded(true, true, true, tensor.dtype, tolerance)
        return Expected(
            input_values(tensor, self._blocks[tensor], self._patches, offsets), copied=True
        )


def input_values(tensor: Tensor, block: Array, patches: Sequence[Patch], offsets: Array) -> Array:
    values: Array = block.take(
        offsets - offsets // len(block) * len(block)
    )  # NumPy vectorises // but not %
    for _, start, patched in (patch for patch in patches if patch.tensor is tensor):
        inside = np.flatnonzero((offsets >= start) & (offsets < start + len(patched)))
        values[inside] = patched[offsets[inside] - start]
    return values
