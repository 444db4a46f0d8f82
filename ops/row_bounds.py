"""The reference of row ops. It reads rows of any length in pieces, and each row once."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ggbench.ops.bounds import Expected, bounded, wide
from ggbench.ops.dtypes import Array
from ggbench.ops.reference import Reference
from ggbench.ops.tensors import Tensor

if TYPE_CHECKING:
    from ggbench.ops.rowwise import RowOp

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
        """`terms` takes values and radii."""
        totals = (np.array([term.sum(axis=1) for term in terms(*x)]) for x in self._pieces())
        return np.asarray(reduce(np.add, totals))

    def maximum(self) -> Array:
        return np.asarray(reduce(np.maximum, (x.value.max(axis=1) for x in self._pieces())))

    def sum_error(self, magnitude: Array) -> Array:
        """Of an f32 sum in any usual order, from the sum of its terms' magnitudes."""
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


@np.errstate(all="ignore")
def expect_rows(op: "RowOp", node: Tensor, indexes: Array, reference: Reference) -> Expected:
    domain, tolerance = op.domain(node), reference.tolerances.get(node, op.tolerance)
    length, rows = domain[0], indexes // node.shape[0]

    def read(elements: Array, through: Reference | None = None) -> Ball:
        through = through or reference.afresh()
        operands = [Ball.around(through.tiled(s, elements, domain)) for s in node.sources]
        return op.values(operands, tolerance)

    def summarise(numbers: Array) -> Array:
        some = Rows(read, numbers, length)
        return np.array(
            [*op.summarise(some, tolerance), some.largest_radius, np.ones(len(numbers))]
        )

    # A table's last line marks the rows that it holds.
    table = reference.summaries.get(node)
    wanted = np.unique(rows if table is None else rows[table[-1, rows] == 0])
    batch = max(1, _PIECE // length)
    for start in range(0, len(wanted), batch):
        found = summarise(numbers := wanted[start : start + batch])
        if table is None:
            table = np.zeros((len(found), node.elements // node.shape[0]))
            reference.summaries[node] = table
        table[:, numbers] = found
    assert table is not None
    *summary, largest_radius, _ = table[:, rows]
    value, *ends = op.expect(read(rows * length if op.collapses else indexes, reference), summary)
    low, high = reduce(np.minimum, ends, value), reduce(np.fmax, ends, value)
    expected = bounded(value, low, high, node.dtype, tolerance)
    unknown = np.isinf(largest_radius) | (np.isnan(low) & ~np.isnan(high))
    expected.ends[0][unknown], expected.ends[1][unknown] = np.nan, np.inf
    return expected
