"""Row ops: an element-wise formula, reductions along axis 0, and a formula after them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Literal

from ggbench.ops.declaration import Op
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.formula import Term, operand
from ggbench.ops.tensors import Shape, Tensor
from ggbench.ops.tolerance import Tolerance

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference
    from ggbench.ops.row_bounds import Ball, Rows

VALUE = TOTAL = operand(0)
FACTOR = operand(1)


@dataclass(frozen=True)
class Reduction:
    """One pass over a row, which gives each of its elements a new value."""

    kind: Literal["sum", "max"]
    term: Term  # of VALUE: what is reduced
    factor: Term  # of TOTAL: computed once for the row
    update: Term  # of VALUE and FACTOR


@dataclass(frozen=True)
class RowFormula:
    before: Term  # of the operands: an element's first value
    reductions: Sequence[Reduction]
    after: Term | None  # of the operands and then the last value; None gives the last factor alone


class RowOp(Op):
    """An op on whole rows.

    Operands widen to f32 and tile over `domain`. On axis 0 each is whole or one element.
    """

    tolerance = Tolerance(ulps=8)  # beside what the order of a sum allows
    collapses = False  # a row gives one result

    def formula(self, node: Tensor) -> RowFormula:
        raise NotImplementedError

    def domain(self, node: Tensor) -> Shape:
        return node.sources[0].shape if self.collapses else node.shape

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        x = sources[0]
        return x.dtype, (1, *x.shape[1:]) if self.collapses else x.shape

    def reduced_length(self, node: Tensor) -> int:
        return self.domain(node)[0]

    def reads_per_result(self, node: Tensor) -> int:
        return self.reduced_length(node) if self.collapses else 1

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        return [axis] * len(node.sources) if axis else None

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        import numpy as np

        from ggbench.ops.bounds import bounded
        from ggbench.ops.row_bounds import Ball, Rows, summaries_of

        domain, tolerance = self.domain(node), reference.tolerances.get(node, self.tolerance)
        length, rows = domain[0], indexes // node.shape[0]

        def read(elements: Array, through: Reference | None = None) -> Ball:
            through = through or reference.afresh()
            operands = [Ball.around(through.tiled(s, elements, domain)) for s in node.sources]
            return self.values(operands, tolerance)

        def summarise(numbers: Array) -> Array:
            some = Rows(read, numbers, length)
            return np.array([*self.summarise(some, tolerance), some.largest_radius])

        with np.errstate(all="ignore"):
            *summary, largest_radius = summaries_of(node, rows, length, summarise, reference)
            own = read(rows * length if self.collapses else indexes, reference)
            value, *ends = self.expect(own, summary)
            low, high = reduce(np.minimum, ends, value), reduce(np.fmax, ends, value)
            expected = bounded(value, low, high, node.dtype, tolerance)
        unknown = np.isinf(largest_radius) | (np.isnan(low) & ~np.isnan(high))
        expected.ends[0][unknown], expected.ends[1][unknown] = np.nan, np.inf
        return expected

    # The reference is written apart from the formula, so that a fault in that shows.

    def values(self, operands: Sequence[Ball], tolerance: Tolerance) -> Ball:
        """The elements that are reduced."""
        return operands[0]

    def summarise(self, rows: Rows, tolerance: Tolerance) -> Sequence[Array]:
        """The few numbers of each row that `expect` needs."""
        raise NotImplementedError

    def expect(self, x: Ball, summary: Sequence[Array]) -> Sequence[Array]:
        """The true results, and then candidates for the ends of their interval."""
        raise NotImplementedError
