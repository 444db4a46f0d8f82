"""The kernel for row sums of a transposed view. Each lane has a row, so nothing is turned."""

import math
from functools import reduce

from ggbench.backends.cpu.code import Index
from ggbench.backends.cpu.kernel import Memory, Units
from ggbench.backends.cpu.pieces import pieces
from ggbench.backends.cpu.rows import STEPS_PER_SUBTOTAL, RowPasses
from ggbench.ops.graph import op_of

_MOST_ROWS = 2048  # of a unit, whose sums should stay in the first-level cache
_COLUMNS_PER_STEP = 4


def sums_crosswise(passes: RowPasses) -> bool:
    kinds = [reduction.kind for reduction in passes.formula.reductions]
    if passes.formula.after or kinds != ["sum"] or passes.domain[1] < passes.kernel.target.lanes:
        return False
    return all(x.shape == passes.domain and x.strides[1] == 1 for x in passes.node.sources)


def crosswise_kernel(passes: RowPasses) -> Units:
    return _CrosswiseSums(passes).generate()


class _CrosswiseSums:
    """A unit is a band of one plane's rows. It adds up the band's columns in memory's order."""

    def __init__(self, passes: RowPasses) -> None:
        self.passes, self.kernel, self.code = passes, passes.kernel, passes.code
        (self.reduction,), self.rows = passes.formula.reductions, passes.domain[1]
        self.planes, node = passes.rows // self.rows, passes.node
        threads = self.kernel.tuning.threads_for(op_of(node).bytes_moved(node))
        for_threads = min(math.ceil(threads / self.planes), self.rows // self.kernel.target.lanes)
        self.bands = max(math.ceil(self.rows / _MOST_ROWS), for_threads)
        self.height = math.ceil(self.rows / self.bands)
        self.totals, self.subtotals = (self.kernel.scratch(self.height, 4) for _ in range(2))
        passes.read_as_rows(range(len(node.sources)))
        passes.may_reorder = False  # here the lanes are rows, which must stay in order

    def generate(self) -> Units:
        kernel, code, length = self.kernel, self.code, self.passes.length
        stretch = _COLUMNS_PER_STEP * STEPS_PER_SUBTOTAL
        with code.count(kernel.begin, kernel.end) as unit:
            # The last band moves back. Where two threads overlap, they write the same sums.
            within = (unit % self.bands * self.height).at_most(self.rows - self.height)
            first = unit // self.bands * self.rows + within
            self._clear(self.totals)
            with code.advance(code.variable(0), length + stretch - 1, stretch) as start:
                self._clear(self.subtotals)
                cursor, stop = code.variable(start), (start + stretch).at_most(length)
                for count in (_COLUMNS_PER_STEP, 1):
                    with code.advance(cursor, stop, count) as column:
                        self._add_columns(first, column, count)
                for piece in pieces(kernel, self.height):
                    both = piece.load(self.totals), piece.load(self.subtotals)
                    piece.store(self.totals, code.builder.fadd(*both))
            for piece in pieces(kernel, self.height):
                total = piece.load(self.totals)
                (value,) = piece.arithmetic.evaluate([self.reduction.factor], [total])
                piece.store(kernel.result + first, value, kernel.node.dtype)
        return Units(self.planes * self.bands)

    def _add_columns(self, first: Index, column: Index, count: int) -> None:
        passes = self.passes
        corners = [*zip(passes.sources_of(first), passes.node.sources, strict=True)]
        for piece in pieces(self.kernel, self.height):
            terms = []
            for number in range(count):
                starts = [corner + (column + number) * x.strides[0] for corner, x in corners]
                passes.begin_row(first, starts)
                terms.append(passes.terms(self.reduction, piece))
            total = reduce(self.code.builder.fadd, [*terms, piece.load(self.subtotals)])
            piece.store(self.subtotals, total)

    def _clear(self, sums: Memory) -> None:
        for piece in pieces(self.kernel, self.height):
            piece.store(sums, piece.arithmetic.constant(-0.0))
