"""The reference of row ops. It reads rows of any length in pieces, and each row once."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ggbench.ops.bounds import Expected, wide
from ggbench.ops.dtypes import Array
from ggbench.ops.reference import Reference
from ggbench.ops.tensors import Tensor

_PIECE = 1 << 15


class Ball(NamedTuple):
    """Values in f64, and how far a kernel's own may lie from them."""

    value: Array
    radius: Array

    @classmethod
    def around(cls, expected: Expected) -> "Ball":
        value = wide(expected.value)
        if expected.interval is None:
            return cls(value, np.broadcast_to(0.0, value.shape))
        low, high = expected.interval
        radius = np.fmax(np.fmax(high - value, value - low), 0)
        return cls(value, np.where(expected.admits_anything, np.inf, radius))


class Rows:
    """Some whole rows. Arrays have one line for each."""

    def __init__(self, read: Callable[[Array], Ball], numbers: Array, length: int) -> None:
        self._read, self._numbers, self.length = read, numbers, length
        self._only_piece: Ball | None = None
        self.largest_radius = np.zeros(len(numbers))

    def sums(self, terms: Callable[[Array, Array], Sequence[Array]]) -> Array:
        """Sum each term over each row. `terms` makes them from values and radii."""
        totals = (np.array([term.sum(axis=1) for term in terms(*x)]) for x in self._pieces())
        return np.asarray(reduce(np.add, totals))

    def maximum(self) -> Array:
        return np.asarray(reduce(np.maximum, (x.value.max(axis=1) for x in self._pieces())))

    def sum_error(self, magnitude: Array) -> Array:
        """Bound the error of an f32 sum in any usual order, given its terms' total magnitude."""
        error = (32 + 2 * np.sqrt(self.length)) * 2**-24 * magnitude + self.length * 2**-149
        may_overflow = np.where(np.isfinite(magnitude), np.inf, 0)
        return np.where(magnitude < np.finfo(np.float32).max, error, may_overflow)

    def _pieces(self) -> Iterator[Ball]:
        for start in range(0, self.length, _PIECE):
            if (piece := self._only_piece) is None:
                columns = np.arange(start, min(start + _PIECE, self.length))
                flat = self._read((self._numbers[:, None] * self.length + columns).ravel())
                piece = Ball(*(part.reshape(-1, len(columns)) for part in flat))
                self.largest_radius = np.fmax(self.largest_radius, piece.radius.max(axis=1))
                self._only_piece = piece if self.length <= _PIECE else None
            yield piece


def summaries_of(
    node: Tensor,
    rows: Array,
    length: int,
    summarise: Callable[[Array], Array],
    reference: Reference,
) -> Array:
    """Give a line for each figure that `summarise` finds for the rows. The reference keeps them."""
    table = reference.summaries.get(node)  # its last line marks the rows that it holds
    wanted = np.unique(rows if table is None else rows[table[-1, rows] == 0])
    batch = max(1, _PIECE // length)
    for start in range(0, len(wanted), batch):
        found = summarise(numbers := wanted[start : start + batch])
        if table is None:
            table = np.zeros((len(found) + 1, node.elements // node.shape[0]))
            reference.summaries[node] = table
        table[:-1, numbers], table[-1, numbers] = found, 1
    assert table is not None
    return table[:-1, rows]
