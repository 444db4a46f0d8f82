"""The right values of any chosen elements of a graph. No element is computed twice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ggbench.ops.bounds import Expected, bounded, wide
from ggbench.ops.dtypes import Array
from ggbench.ops.tensors import Shape, Tensor
from ggbench.ops.tolerance import Tolerance


class Patch(NamedTuple):
    """A stretch of an input that holds other values than its block's. A later patch wins."""

    tensor: Tensor
    start: int  # in blocks
    values: Array


class _Computing(Protocol):
    """The part of an op that the reference calls."""

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected: ...


class Reference:
    """Evaluates a graph with NumPy. Make one per batch of indexes: it keeps what it computed."""

    def __init__(
        self,
        blocks: Mapping[Tensor, Array],
        tolerances: Mapping[Tensor, Tolerance] | None = None,
        patches: Sequence[Patch] = (),
        summaries: dict[Tensor, Array] | None = None,
    ) -> None:
        """Take each input as its flat block, repeated. `tolerances` replace some nodes' own.

        References to the same inputs may share the `summaries` that ops keep of costly work.
        """
        self.summaries = {} if summaries is None else summaries
        self._blocks, self.tolerances, self._patches = blocks, tolerances or {}, patches
        self.last_read: dict[Tensor, Array] = {}  # offsets into each input
        self._known: dict[Tensor, tuple[Array, Expected]] = {}
        self._offsets: dict[tuple[Shape, Shape, Shape, int], tuple[Array, Array]] = {}

    def afresh(self) -> Reference:
        """Make a reference with an empty cache, for a batch that is not worth keeping."""
        return Reference(self._blocks, self.tolerances, self._patches, self.summaries)

    def any_blocks(self, tensor: Tensor, count: int, chance: np.random.Generator) -> Array:
        """Stored values from random places in an input."""
        block = self._blocks[tensor]
        return block[chance.integers(len(block), size=count)]

    def forget(self) -> None:
        """Drop the cached values, after a batch that is not worth keeping."""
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
        offsets = self._offsets[key][1]
        if not tensor.dtype.is_quantised:
            return self.stored(tensor.storage, offsets)
        numbers, within_block = divmod(offsets, tensor.dtype.block_elements)
        distinct, which = np.unique(numbers, return_inverse=True)
        held = self.stored(tensor.storage, distinct)
        value, *ends = (lines[which, within_block] for lines in (wide(held.value), *held.ends))
        return Expected(value.astype(np.float32), held.interval and (ends[0], ends[1]))

    def rows(self, tensor: Tensor, numbers: Array) -> tuple[Array, Array | None]:
        """Whole rows in f64, and how far a kernel's own may lie from them, if at all."""
        storage, length, block = tensor.storage, tensor.shape[0], tensor.dtype.block_elements
        starts = tensor.offsets(numbers * length, tensor.shape)

        def read(starts: Array) -> Expected:
            steps = np.arange(length // block) * tensor.strides[0]
            return self.stored(storage, (starts[:, None] // block + steps).ravel())

        if storage.op or tensor.strides[0] != 1:
            found = read(starts)
            value = wide(found.value).reshape(-1, length)
            if found.interval is None:
                return value, None
            low, high = (end.reshape(value.shape) for end in found.interval)
            return value, np.where(np.isnan(low), np.inf, np.fmax(high - value, value - low))
        # An input repeats, so its rows are windows on one decoded period.
        period = len(self._blocks[storage]) * block
        if len(self.summaries.get(storage, ())) < period + length:
            self.summaries[storage] = np.resize(wide(self._blocks[storage]), period + length)
        value = sliding_window_view(self.summaries[storage], length)[starts % period]
        for _, start, values in (patch for patch in self._patches if patch.tensor is storage):
            met = (starts < (start + len(values)) * block) & (starts + length > start * block)
            if met.any():
                value[met] = wide(read(starts[met]).value).reshape(-1, length)
        self.last_read[storage] = starts // block
        return value, None

    def stored(self, storage: Tensor, offsets: Array, repeating: bool = False) -> Expected:
        """Get the blocks of `storage` at `offsets`. Set `repeating` if many offsets are equal."""
        if storage.op is None:
            return self._input(storage, offsets)
        op = cast(_Computing, storage.op)
        if storage not in self._known:
            wanted = np.unique(offsets) if repeating else offsets
            expected = op.reference(storage, wanted, self)
            self._known[storage] = wanted, expected
        known, expected = self._known[storage]
        if known is offsets:
            return expected
        if len(missing := np.setdiff1d(offsets, known)):
            more = op.reference(storage, missing, self)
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
