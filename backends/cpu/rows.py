"""The passes of any row formula over one row, which stays in the cache between them."""

import math
from collections.abc import Iterable, Sequence

from ggbench.backends.cpu.code import Cell, Index, Value, shuffle
from ggbench.backends.cpu.kernel import Kernel, Memory, fold_each, spread
from ggbench.backends.cpu.pieces import Piece, fills_lines, pieces, row_start
from ggbench.ops.approximations import cost
from ggbench.ops.formula import Term, operands_of
from ggbench.ops.rowwise import Reduction, RowOp

MAX_BUFFERED = 1 << 17  # elements, on a thread's stack
_WORTH_BUFFERING = 3  # instructions for each vector
_MAX_CACHED_ROW_BYTES = 128 << 10  # two of them must fit a second-level cache
STEPS_PER_SUBTOTAL = 64  # so that a long sum does not lose its small terms


class RowPasses:
    """Emits a pass for each reduction, and one that writes. Costly values wait in a buffer."""

    def __init__(self, kernel: Kernel) -> None:
        node, op = kernel.node, kernel.node.op
        assert isinstance(op, RowOp)
        self.kernel, self.code, self.node = kernel, kernel.code, node
        self.formula, self.domain = op.formula(node), op.domain(node)
        self.length, self.rows = self.domain[0], math.prod(self.domain[1:])
        self.passes = len(self.formula.reductions) + (self.formula.after is not None)
        self.strides = [s.strides[0] * (s.shape[0] > 1) for s in node.sources]
        self.buffer = kernel.scratch(min(self.length, MAX_BUFFERED) + kernel.width, 4)
        # Any order of a row's lanes is right. Another pays only if it suits the first operand too.
        self.may_reorder = node.dtype is node.sources[0].dtype
        self._ahead_bytes = kernel.target.prefers.row_ahead_bytes
        self.factors: list[Value] = []
        self.buffered: int | None = None  # how many updates the buffer's values have had

    @property
    def width(self) -> int:
        return self.kernel.target.lanes if max(self.strides) > 1 else self.kernel.width

    def read_as_rows(self, operands: Iterable[int]) -> None:
        """The caller gives these operands as copies, whose elements lie side by side."""
        for which in operands:
            self.strides[which] = 1

    def sources_of(self, row: Index) -> list[Memory]:
        pairs = zip(self.kernel.sources, self.node.sources, strict=True)
        return [memory + row_start(source, self.domain, row) for memory, source in pairs]

    def compute(self, row: Index, sources: list[Memory]) -> None:
        self.begin_row(row, sources)
        for reduction in self.formula.reductions:
            self.finish(reduction, self.total(reduction, self.length).get())
        self.write(self.length)

    def begin_row(self, row: Index, sources: list[Memory], start: Index | int = 0) -> None:
        """The passes begin at the column `start`."""
        self.row, self.start = row, start
        self.sources = [s + start * stride for s, stride in zip(sources, self.strides, strict=True)]

    def total(self, reduction: Reduction, count: int) -> "Total":
        """Reduce that many elements."""
        total = Total(self.kernel, reduction.kind, self.width, count)
        for piece in pieces(self.kernel, count, self.width):
            self._fetch_own_share(piece)
            total.add(piece, self.terms(reduction, piece))
        return total

    def terms(self, reduction: Reduction, piece: Piece) -> Value:
        value = self._value(piece)
        if self._is_worth_buffering():
            (self.buffer + piece.column).store(value)
        return piece.arithmetic.evaluate([reduction.term], [value])[0]

    def finish(self, reduction: Reduction, total: Value) -> None:
        """End a pass, given the total of the whole row."""
        self.finish_with(*self.kernel.arithmetic(1).evaluate([reduction.factor], [total]))

    def finish_with(self, factor: Value) -> None:
        if self._is_worth_buffering():
            self.buffered = len(self.factors)
        self.factors.append(factor)

    def write(self, count: int) -> None:
        if self.formula.after is None:
            total = self.kernel.arithmetic(1).narrow(self.factors[-1], self.node.dtype)
            (self.kernel.result + self.row).store(total)
            return
        for piece in pieces(self.kernel, count, self.width):
            self._fetch_own_share(piece)
            self.write_piece(piece)

    def write_piece(self, piece: Piece) -> None:
        assert self.formula.after
        value = self._evaluate(self.formula.after, piece, self._value(piece))
        result = self.kernel.result + self.row * self.length + self.start
        self._ordered(piece).store(result, value, self.node.dtype, self.streams)

    @property
    def streams(self) -> bool:
        return self.kernel.streams and fills_lines(self.node.dtype, self.length, self.width)

    def _is_worth_buffering(self) -> bool:
        if len(self.factors) + 1 == self.passes or self.length > MAX_BUFFERED:
            return False
        work = sum(cost(r.update) for r in self._pending())
        if self.buffered is None:
            read = operands_of(self.formula.before)
            work += cost(self.formula.before) + len(read) - 1
            work += sum(self.width for which in read if self.strides[which] > 1)
        return work >= _WORTH_BUFFERING

    def _pending(self) -> Sequence[Reduction]:
        """The reductions that are done, but whose updates the buffer lacks."""
        return self.formula.reductions[self.buffered or 0 : len(self.factors)]

    def _value(self, piece: Piece) -> Value:
        if self.buffered is None:
            value = self._evaluate(self.formula.before, piece)
        else:
            value = Piece(self.kernel, piece.column, piece.lanes).load(self.buffer)
        for reduction, factor in zip(
            self._pending(), self.factors[self.buffered or 0 :], strict=True
        ):
            in_each_lane = spread(self.code, factor, piece.lanes)
            (value,) = piece.arithmetic.evaluate([reduction.update], [value, in_each_lane])
        return value

    def _evaluate(self, formula: Term, piece: Piece, *value: Value) -> Value:
        read, piece = operands_of(formula), self._ordered(piece)
        operands = [
            piece.load(self.sources[n], source.dtype, self.strides[n]) if n in read else None
            for n, source in enumerate(self.node.sources)
        ]
        return piece.arithmetic.evaluate([formula], [*operands, *value])[0]

    def _ordered(self, piece: Piece) -> Piece:
        return piece.ordered_for(self.node.dtype, self.strides[0]) if self.may_reorder else piece

    def fetch_ahead(self, piece: Piece) -> None:
        """Prefetch as much of what comes next as the piece reads."""
        for which in self._streamed_operands():
            if self.node.sources[which].is_contiguous or self._row_bytes(which) > self._ahead_bytes:
                piece.sweep(self.sources[which], self._ahead_bytes)
            else:
                piece.prefetch(self._coming_row(which))

    def _fetch_own_share(self, piece: Piece) -> None:
        """Prefetch this pass's share of a coming row. The first pass is brief, and has no share."""
        number, passes = len(self.factors) - 1, self.passes - 1
        for which in self._streamed_operands():
            is_plain_read = self.passes == 1 and self.node.sources[which].is_contiguous
            if is_plain_read and self.kernel.target.prefers.reads_unaided:
                continue
            if self.passes == 1 or self._row_bytes(which) > _MAX_CACHED_ROW_BYTES:
                piece.sweep(self.sources[which], self._ahead_bytes)
            elif number >= 0:
                start = self._coming_row(which) + (piece.column + number * self.length) // passes
                start.sweep(math.ceil(piece.count * start.itemsize / passes))

    def _streamed_operands(self) -> list[int]:
        return [
            which
            for which, source in enumerate(self.node.sources)
            if self.kernel.streams and source.strides[0] == 1 and source.shape == self.domain
        ]

    def _row_bytes(self, which: int) -> int:
        return self.node.sources[which].dtype.size_bytes(self.length)

    def _coming_row(self, which: int) -> Memory:
        rows_ahead = math.ceil(self._ahead_bytes / self._row_bytes(which))
        return self.sources_of(self.row + rows_ahead)[which]


class Total:
    """A running sum or maximum, lane by lane."""

    def __init__(self, kernel: Kernel, kind: str, width: int, length: int) -> None:
        self._kernel, self._builder, self._width = kernel, kernel.code.builder, width
        self._is_sum = kind == "sum"
        self._nothing = -0.0 if self._is_sum else -math.inf
        # One register is enough to hide the latency, and a costly pass needs the others.
        self._lanes = min(width, kernel.target.lanes)
        self._start = kernel.arithmetic(self._lanes).constant(self._nothing)
        levels = (length >= width) + (self._is_sum and length > width * STEPS_PER_SUBTOTAL)
        self._cells = [kernel.code.cell(self._start) for _ in range(levels)]
        self._rest: list[Cell] = []  # cells, because a piece may be added inside a branch

    def add(self, piece: Piece, terms: Value) -> None:
        if piece.count < self._width:
            lanes = [lane + piece.lanes * (lane >= piece.count) for lane in range(piece.lanes)]
            nothing = piece.arithmetic.constant(self._nothing)
            code = self._kernel.code
            self._rest.append(code.cell(shuffle(code, terms, nothing, lanes)))
            return
        subtotal, above = self._cells[0], self._cells[1:]
        self._add_to(subtotal, self._folded(terms, self._lanes))
        for total in above:
            with self._kernel.code.when(
                (piece.column % (self._width * STEPS_PER_SUBTOTAL)).equals(0)
            ):
                self._add_to(total, subtotal.get())
                subtotal.set(self._start)

    def get(self) -> Value:
        return self._folded(self._in_lanes(), 1)

    @staticmethod
    def get_each(totals: Sequence["Total"]) -> Value:
        """Give several totals of one kind and length, each in a lane of one vector."""
        first = totals[0]
        return fold_each(first._kernel.code, [each._in_lanes() for each in totals], first._combine)

    def _in_lanes(self) -> Value:
        total, *others = [cell.get() for cell in self._cells + self._rest]
        for other in others:
            lanes = min(total.type.count, other.type.count)
            total = self._combine(self._folded(total, lanes), self._folded(other, lanes))
        return self._folded(total, self._lanes)

    def _folded(self, vector: Value, lanes: int) -> Value:
        while (count := vector.type.count) > lanes:
            halves = range(count // 2), range(count // 2, count)
            vector = self._combine(*(shuffle(self._kernel.code, vector, vector, h) for h in halves))
        return vector

    def _add_to(self, cell: Cell, terms: Value) -> None:
        cell.set(self._combine(cell.get(), terms))

    def _combine(self, a: Value, b: Value) -> Value:
        """Add, or take the maximum. That may lose a NaN, but the next pass meets it again."""
        if self._is_sum:
            return self._builder.fadd(a, b)
        return self._builder.select(self._builder.fcmp_ordered(">", b, a), b, a)
