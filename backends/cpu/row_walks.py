"""Picks how threads walk the rows of a row op: alone, grouped, overlapped, in parts or in tiles."""

from __future__ import annotations

import math
from functools import partial

from ggbench.backends.cpu.code import Index, Value
from ggbench.backends.cpu.crosswise import crosswise_kernel, sums_crosswise
from ggbench.backends.cpu.kernel import Kernel, Memory, Units, spread
from ggbench.backends.cpu.pieces import pieces, row_start
from ggbench.backends.cpu.rows import MAX_BUFFERED, RowPasses, Total
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.backends.cpu.transpose import SQUARE_BYTES, turned_rows
from ggbench.ops.approximations import cost
from ggbench.ops.dtypes import DType
from ggbench.ops.graph import op_of
from ggbench.ops.rowwise import Reduction, RowOp

_SHORTEST_PART, _PART_MULTIPLE = 8192, 256  # elements
_MAX_TILE_BYTES = 512 << 10  # it should stay in the second-level cache
_MAX_OVERLAPPED_LENGTH = 16384  # likewise, with the buffers of several rows
_PREFETCHED_COLUMNS = 16
_RUN_ELEMENTS = 1 << 19
_MOST_FORESEEN_PLACES = 24  # the processor fetches ahead in so many at once
_GROUP = 8  # rows
_MAX_GROUPED_COST = 12  # each row of a group repeats the formula, so more would compile slowly


def row_kernel(kernel: Kernel) -> Units:
    passes = RowPasses(kernel)
    if _parts_of_a_row(kernel) > 1:
        return _in_parts(0, kernel)
    if sums_crosswise(passes):
        return crosswise_kernel(passes)
    if (tiles := _Tiles(passes)).turned:
        return tiles.generate()
    if _gains_in_groups(passes):
        return _in_groups(kernel, _RowOrder(passes))
    if passes.formula.after and passes.streams and passes.length <= _MAX_OVERLAPPED_LENGTH:
        return _overlapped(passes)
    order = _RowOrder(passes)
    with kernel.code.count(kernel.begin, kernel.end) as unit:
        row = order.row(unit)
        passes.compute(row, passes.sources_of(row))
    return Units(order.units)


def _gains_in_groups(passes: RowPasses) -> bool:
    work = sum(cost(each) for each in (passes.formula.before, passes.formula.after) if each)
    is_plain = max(passes.strides) <= 1 and work <= _MAX_GROUPED_COST
    return is_plain and passes.length <= _longest_grouped_row(passes) and passes.rows >= _GROUP


def _longest_grouped_row(passes: RowPasses) -> int:
    """Groups help until memory bounds the op. That takes longer rows in 16 bits, and in cache."""
    kernel, node = passes.kernel, passes.node
    if node.dtype.itemsize == 2:
        return 256 if passes.formula.after and not kernel.streams else 48
    return 24 if kernel.tuning.exceeds_cache(2 * op_of(node).bytes_moved(node)) else 32


def _in_groups(kernel: Kernel, order: _RowOrder) -> Units:
    """Take several short rows at once. One alone would mostly wait for its totals and factors."""
    code = kernel.code
    cursor = code.variable(kernel.begin)
    for size in (_GROUP, 1):
        group = [RowPasses(kernel) for _ in range(size)]
        with code.advance(cursor, kernel.end, size) as first:
            for number, passes in enumerate(group):
                row = order.row(first + number)
                passes.begin_row(row, passes.sources_of(row))
            for reduction in group[0].formula.reductions:
                totals = Total.get_each([each.total(reduction, each.length) for each in group])
                (factors,) = kernel.arithmetic(size).evaluate([reduction.factor], [totals])
                for number, passes in enumerate(group):
                    passes.finish_with(spread(code, factors, 1, number))
            for passes in group:
                passes.write(passes.length)
    return Units(order.units, granule=_GROUP)


def _overlapped(leader: RowPasses) -> Units:
    """Run all passes in one loop, each a row behind the one before, so that memory never rests."""
    kernel, code, reductions = leader.kernel, leader.code, leader.formula.reductions
    *reducers, writer = all_passes = [leader, *(RowPasses(kernel) for _ in reductions)]
    all_totals = kernel.scratch(len(all_passes) * len(reductions), 4)
    # If the writer goes first, a new row can take the place that it has just read. Those stores
    # hit the first-level cache, so they do not hold up the streamed ones. Only f32 gains by that.
    writer_goes_first = kernel.node.dtype is DType.F32

    def slot(passes: RowPasses, slots: int) -> Index:
        """A row keeps its buffer and its totals from its first pass to its last."""
        return (passes.row + slots * len(reductions)) % slots

    def stored_total(passes: RowPasses, number: int) -> Memory:
        return all_totals + (slot(passes, len(all_passes)) * len(reductions) + number)

    def has_a_row(passes: RowPasses) -> Value:
        return code.builder.and_(kernel.begin <= passes.row, passes.row < kernel.end)

    def share_buffers() -> None:
        readers = sum(passes.buffered is not None for passes in all_passes)
        slots = max(1, readers) if writer_goes_first else readers + 1
        pitch = leader.length + leader.width
        buffers = kernel.scratch(slots * pitch, 4)
        for passes in all_passes:
            passes.buffer = buffers + slot(passes, slots) * pitch

    # At both ends of the range some passes have no row. Their totals are junk that nothing uses.
    with code.count(kernel.begin, kernel.end + len(reductions)) as row:
        for lag, passes in enumerate(all_passes):
            passes.begin_row(row - lag, passes.sources_of((row - lag).at_least(0)))
            for number, reduction in enumerate(reductions[:lag]):
                stored = stored_total(passes, number).load(1)
                passes.finish(reduction, kernel.arithmetic(1).widen(stored, DType.F32))
        share_buffers()
        totals = [Total(kernel, each.kind, leader.width, leader.length) for each in reductions]
        for piece in pieces(kernel, leader.length, leader.width):
            leader.fetch_ahead(piece)
            for lag, passes in sorted(enumerate(all_passes), reverse=writer_goes_first):
                with code.when(has_a_row(passes)):
                    if passes is writer:
                        passes.write_piece(piece)
                    else:
                        totals[lag].add(piece, passes.terms(reductions[lag], piece))
        for number, (passes, total) in enumerate(zip(reducers, totals, strict=True)):
            stored_total(passes, number).store(total.get())
    return Units(leader.rows)


def _parts_of_a_row(kernel: Kernel) -> int:
    """Rows are cut only if whole ones would leave the threads idle for a quarter of the time."""
    node = kernel.node
    assert isinstance(node.op, RowOp)
    length, *others = node.op.domain(node)
    rows, threads = math.prod(others), kernel.tuning.threads_for(op_of(node).bytes_moved(node))
    if rows > 0.75 * threads * math.ceil(rows / threads):
        return 1
    return min(threads // math.gcd(rows, threads), length // _SHORTEST_PART)


def _in_parts(stage: int, kernel: Kernel) -> Units:
    """Generate one pass over parts of rows. The next needs all their totals, so it is a stage."""
    code, passes, parts = kernel.code, RowPasses(kernel), _parts_of_a_row(kernel)
    reductions, length = passes.formula.reductions, passes.length
    usual = length // parts // _PART_MULTIPLE * _PART_MULTIPLE  # the last part takes the rest
    totals = kernel.shared("totals", passes.rows * len(reductions) * parts, 4)
    if length <= MAX_BUFFERED:
        buffer = kernel.shared("buffer", passes.rows * (length + passes.width), 4)

    def factor_of(reduction: Reduction, row: Index) -> Value:
        total = Total(kernel, reduction.kind, passes.width, parts)
        for piece in pieces(kernel, parts, passes.width):
            first = (row * len(reductions) + len(passes.factors)) * parts
            total.add(piece, piece.load(totals + first))
        return total.get()

    with code.count(kernel.begin, kernel.end) as unit:
        row, part = unit // parts, unit % parts
        passes.begin_row(row, passes.sources_of(row), start=part * usual)
        if length <= MAX_BUFFERED:
            passes.buffer = buffer + (row * (length + passes.width) + part * usual)
        for reduction in reductions[:stage]:
            passes.finish(reduction, factor_of(reduction, row))
        last = length - (parts - 1) * usual
        for is_own, count in ((part < parts - 1, usual), (part.equals(parts - 1), last)):
            with code.when(is_own):
                if stage < len(reductions):
                    place = (row * len(reductions) + stage) * parts + part
                    (totals + place).store(passes.total(reductions[stage], count).get())
                else:
                    passes.write(count)
    if stage < len(reductions):
        kernel.next_stage = partial(_in_parts, stage + 1)
    return Units(passes.rows * parts)


class _RowOrder:
    """Rows go in the result's order, except for sums of a large view that swaps heads and tokens.

    Those are read in runs that lie together. A run has a limited length, so that threads seldom
    write to the same line of the result.
    """

    def __init__(self, passes: RowPasses) -> None:
        length, self.height, self.planes, deep = passes.domain
        large = [source for source in passes.node.sources if source.shape[:3] == passes.domain[:3]]
        is_swapped = {source.strides[2] for source in large} == {length}
        is_scattered = is_swapped and self.height > _MOST_FORESEEN_PLACES
        gains = is_scattered and passes.kernel.streams and not passes.formula.after
        longest = math.ceil(_RUN_ELEMENTS / length) if gains else 1
        self.runs = math.ceil(self.planes / longest)
        self.run = math.ceil(self.planes / self.runs)
        self.units = self.run * self.height * self.runs * deep

    def row(self, unit: Index) -> Index:
        if self.run == 1:
            return unit
        within_plane, band = unit // self.run % self.height, unit // (self.run * self.height)
        first = (band % self.runs * self.run).at_most(self.planes - self.run)  # the last moves back
        plane = band // self.runs * self.planes + first + unit % self.run
        return plane * self.height + within_plane


class _Tiles:
    """Turns the operands whose neighbouring rows lie side by side into a buffer of whole rows."""

    def __init__(self, passes: RowPasses) -> None:
        self.passes, self.kernel, self.code = passes, passes.kernel, passes.code
        self.length, self.rows, *_ = passes.domain
        self.pitch = self.length + CACHE_LINE_BYTES  # which keeps it off a power of two
        sources = {
            which: source.dtype.itemsize
            for which, source in enumerate(self.kernel.node.sources)
            if source.shape[:2] == (self.length, self.rows) and source.strides[1] == 1
        }
        narrowest = min(sources.values(), default=4)
        fitting = _MAX_TILE_BYTES // (self.pitch * max(1, sum(sources.values())))
        highest = max(1, min(CACHE_LINE_BYTES // narrowest, self.rows, fitting))
        self.height = 1 << highest.bit_length() - 1
        has_squares = min(self.height, self.length) * narrowest >= SQUARE_BYTES
        self.turned = {
            which: self.kernel.scratch(self.height * self.pitch, itemsize)
            for which, itemsize in sources.items()
            if has_squares
        }

    def generate(self) -> Units:
        code, passes, tiles = self.code, self.passes, math.ceil(self.rows / self.height)
        passes.read_as_rows(self.turned)
        with code.count(self.kernel.begin, self.kernel.end) as tile:
            within = (tile % tiles * self.height).at_most(self.rows - self.height)
            first = tile // tiles * self.rows + within  # the last tile of a plane moves back
            for which in self.turned:
                self._turn(which, first)
            with code.count(0, self.height) as number:
                sources = passes.sources_of(first + number)
                for which, buffer in self.turned.items():
                    sources[which] = buffer + number * self.pitch
                passes.compute(first + number, sources)
        return Units(tiles * passes.rows // self.rows)

    def _turn(self, which: int, first: Index) -> None:
        code, source, buffer = self.code, self.kernel.node.sources[which], self.turned[which]
        corner = self.kernel.sources[which] + row_start(source, self.passes.domain, first)
        side, stride = SQUARE_BYTES // buffer.itemsize, source.strides[0]
        with code.cover(code.index(0), code.index(self.length), side) as column:
            starts = [corner + (column + n) * stride for n in range(side)]
            for start in starts:
                start.prefetch(_PREFETCHED_COLUMNS * stride * start.itemsize)
            loaded = [start.load(self.height) for start in starts]
            for row, part in turned_rows(code, loaded):
                (buffer + (column + row * self.pitch)).store(part)
