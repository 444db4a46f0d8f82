"""The kernel for attention of a few queries. The unit of work is a stretch of one head's cache.

A stretch is read once, a block of tokens at a time, for all the rows that share it. A row is one
query of one head. The thread that finishes a head's last stretch merges them all.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from ggbench.backends.blocks import GROUP, RUN
from ggbench.backends.cpu.code import I32, Cell, Index, Value, resized, shuffle
from ggbench.backends.cpu.kernel import Kernel, Memory, Units, fold_each, spread
from ggbench.backends.cpu.pieces import Piece, pieces
from ggbench.backends.cpu.quantising import run_of_weights
from ggbench.backends.cpu.rows import Total
from ggbench.backends.devices import Device
from ggbench.backends.lowering import LOWEST_LOGIT, SHARE_OF_LOGIT, AttentionLowering
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.tensors import Tensor

_BLOCK = 32  # tokens
_TOKENS_PER_PREFETCH = 4
_ROWS_AT_ONCE = 4  # more would not leave the sums in registers
_WANTED_STRETCHES, _SHORTEST_STRETCH = 128, 512
# A row's partial result has its largest logit and the sum of its shares, and then its values.
_TOP, _TOTAL, _VALUES = 0, 1, 16


class CpuAttention(AttentionLowering[Callable[[Kernel], Units]]):
    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        return 4 * _Split(node).partial_words


def attention_kernel(kernel: Kernel) -> Units:
    return _Attention(kernel).generate()


class _Split:
    """How the work is split. It does not depend on the threads, so neither does the result."""

    def __init__(self, node: Tensor) -> None:
        (size, heads, queries, _), (_, context, kv_heads, _) = node.shape, node.sources[1].shape
        wanted = max(_SHORTEST_STRETCH, context * kv_heads / _WANTED_STRETCHES)
        self.blocks = math.ceil(wanted / _BLOCK)  # in each
        self.per_head = math.ceil(context / (self.blocks * _BLOCK))
        self.count = self.per_head * kv_heads
        self.rows = heads // kv_heads * queries
        self.passes = math.ceil(self.rows / _ROWS_AT_ONCE)
        self.rows_per_pass = math.ceil(self.rows / self.passes)
        self.pitch = _VALUES + math.ceil(size / _VALUES) * _VALUES
        self.words = self.passes * self.rows_per_pass * self.pitch  # of each
        self.partial_words = self.count * self.words


@dataclass(frozen=True)
class _Block:
    """Neighbouring tokens of the keys or of the values."""

    kernel: Kernel
    tensor: Tensor
    head: Memory
    first: Index

    def row(self, token: Index) -> Memory:
        """The last token stands in for those past the end, which get no share."""
        context, token = self.tensor.shape[1], self.first + token
        inside = token.at_most(context - 1) if context % _BLOCK else token
        return self.head + inside * self.tensor.steps[1]

    def vectors(self, token: Index, piece: Piece, start: int, stop: int) -> list[Value]:
        """Load a part of a token's piece, a register at a time."""
        code, dtype, lanes = self.kernel.code, self.tensor.dtype, self.kernel.target.lanes
        if not dtype.is_quantised:
            part = Piece(self.kernel, piece.column + start, stop - start)
            return _in_registers(part, self.row(token), self.tensor)
        blocks = self.row(token) + piece.column // GROUP * dtype.block_bytes
        places = (divmod(column, GROUP) for column in range(start, stop, RUN))
        runs = [
            run_of_weights(self.kernel, dtype, blocks + number * dtype.block_bytes, within // RUN)
            for number, within in places
        ]
        registers = [range(lane, lane + lanes) for lane in range(0, RUN, lanes)]
        return [shuffle(code, run, run, register) for run in runs for register in registers]

    def prefetch(self, step: Index, steps: int) -> None:
        """Prefetch one of `steps` shares. Only in small bursts is that as fast as a plain read."""
        if self.tensor.strides[0] != 1:
            return
        row_bytes = self.tensor.dtype.size_bytes(self.tensor.shape[0])
        for number in range(math.ceil(_BLOCK / steps)):
            token = self.first + step * _BLOCK // steps + number
            row = self.head + token * self.tensor.steps[1]
            row.sweep(row_bytes, level=self.kernel.target.prefers.stream_level)


def _in_registers(piece: Piece, row: Memory, tensor: Tensor) -> list[Value]:
    code, lanes = piece.kernel.code, piece.kernel.target.lanes
    loaded = (each.load(row, tensor.dtype, tensor.strides[0]) for each in piece.split(lanes))
    return [resized(code, vector, lanes) for vector in loaded]


class _Attention:
    def __init__(self, kernel: Kernel) -> None:
        assert isinstance(kernel.node.op, FlashAttn)
        self.kernel, self.code, self.builder = kernel, kernel.code, kernel.code.builder
        self.scale, self.split = kernel.node.op.scale, _Split(kernel.node)
        self.q, self.k, self.v, *self.masks = kernel.node.sources
        self.size, self.heads, self.queries, _ = kernel.node.shape
        _, self.context, self.kv_heads, _ = self.k.shape
        self.lanes, self.one = kernel.target.lanes, kernel.arithmetic(1)
        self.arithmetic = kernel.arithmetic(self.lanes)
        # Half of the registers hold sums, and each row has this many of them.
        self.sums_per_row = 8 >> (self.split.rows_per_pass - 1).bit_length()
        self.biases = kernel.scratch(self.queries * _BLOCK, 4)
        self.shares = kernel.scratch(self.split.rows_per_pass * _BLOCK, 4)
        self.partials = kernel.shared("partials", self.split.partial_words, 4)
        self.finished = kernel.shared("finished", self.kv_heads, 4)  # stretches of each head

    def generate(self) -> Units:
        code, split = self.code, self.split
        with code.count(self.kernel.begin, self.kernel.end) as stretch:
            head, first = stretch // split.per_head, stretch % split.per_head * split.blocks
            partials = self.partials + stretch * split.words
            self._clear(partials)
            stop = (first + split.blocks).at_most(math.ceil(self.context / _BLOCK))
            with code.count(first, stop) as block:
                self._load_biases(block * _BLOCK)
                with code.count(0, split.passes) as number:
                    self._attend(head, block * _BLOCK, number, partials)
            counter = (self.finished + head).pointer
            before = self.builder.atomic_rmw("add", counter, I32(1), "acq_rel")
            with code.when(self.builder.icmp_signed("==", before, I32(split.per_head - 1))):
                self.builder.store(I32(0), counter)  # for the next call
                with code.count(0, split.rows) as row:
                    self._merge(head, row)
        return Units(split.count)

    def _clear(self, partials: Memory) -> None:
        with self.code.count(0, self.split.words // self.split.pitch) as row:
            own = partials + row * self.split.pitch
            own.store(self.kernel.arithmetic(self.split.pitch).constant(0))
            (own + _TOP).store(self.one.constant(LOWEST_LOGIT))

    def _load_biases(self, first: Index) -> None:
        """Widen the block's part of the mask, and hide the tokens past the end."""

        def load(count: int) -> None:
            piece = Piece(self.kernel, self.code.index(0), count)
            with self.code.count(0, self.queries) as query:
                values, own = piece.arithmetic.constant(0), self.biases + query * _BLOCK
                for mask in self.masks:
                    start = query * mask.strides[1] + first * mask.strides[0]
                    values = piece.load(self.kernel.sources[3] + start, mask.dtype, mask.strides[0])
                own.store(self.kernel.arithmetic(_BLOCK).constant(-math.inf))
                piece.store(own, values)

        with self.code.when(first + _BLOCK <= self.context):
            load(_BLOCK)
        if self.context % _BLOCK:
            with self.code.when(first.equals(self.context - self.context % _BLOCK)):
                load(self.context % _BLOCK)

    def _attend(self, head: Index, first: Index, number: Index, partials: Memory) -> None:
        """Add one block to the partial results of one pass's rows."""
        kernel, count = self.kernel, self.split.rows_per_pass
        rows = [number * count + n for n in range(count)]
        places = [self._place(head, row.at_most(self.split.rows - 1)) for row in rows]
        keys = _Block(kernel, self.k, kernel.sources[1] + head * self.k.steps[2], first)
        values = _Block(kernel, self.v, kernel.sources[2] + head * self.v.steps[2], first)
        _, by_query, by_head, _ = self.q.strides
        queries = [kernel.sources[0] + (n * by_query + h * by_head) for n, h in places]
        self._multiply_keys(keys, queries, values)
        results = [partials + row * self.split.pitch for row in rows]
        decays = [
            self._soften(self.shares + n * _BLOCK, self.biases + query * _BLOCK, results[n])
            for n, (query, _) in enumerate(places)
        ]
        self._add_values(values, results, decays, replace(keys, first=first + _BLOCK))

    def _place(self, head: Index, row: Index) -> tuple[Index, Index]:
        """Give a row's query and its own head."""
        group = self.heads // self.kv_heads
        return row // group, head * group + row % group

    def _multiply_keys(self, keys: _Block, queries: list[Memory], coming: _Block) -> None:
        code, tile, zeros = self.code, self.sums_per_row, self.arithmetic.constant(0)
        with code.count(0, _BLOCK // tile) as step:
            coming.prefetch(step, _BLOCK // tile)
            sums = [[code.cell(zeros) for _ in range(tile)] for _ in queries]
            for piece, start, stop in self._parts(GROUP, RUN):
                part = Piece(self.kernel, piece.column + start, stop - start)
                own = [keys.vectors(step * tile + n, piece, start, stop) for n in range(tile)]
                theirs = [_in_registers(part, query, self.q) for query in queries]
                for at, row, token in product(range(len(own[0])), range(len(queries)), range(tile)):
                    self._add_product(sums[row][token], theirs[row][at], own[token][at])
            cells = [cell.get() for row_sums in sums for cell in row_sums]
            logits = fold_each(code, cells, self.builder.fadd)
            for row in range(len(queries)):
                own_logits = shuffle(code, logits, logits, range(row * tile, (row + 1) * tile))
                (self.shares + (step * tile + row * _BLOCK)).store(own_logits)

    def _soften(self, shares: Memory, biases: Memory, result: Memory) -> Value:
        """Turn a row's logits into shares. Gives the factor by which its earlier shares shrink."""
        block = Piece(self.kernel, self.code.index(0), _BLOCK)
        arithmetic = block.arithmetic
        scale = arithmetic.constant(self.scale)
        logits = arithmetic.multiply_add(block.load(shares), scale, block.load(biases))
        old_top, old_total = self._number(result + _TOP), self._number(result + _TOTAL)
        top = self._larger(old_top, self._reduced("max", block, logits))
        (new,) = arithmetic.evaluate([SHARE_OF_LOGIT], [logits, spread(self.code, top, _BLOCK)])
        (decay,) = self.one.evaluate([SHARE_OF_LOGIT], [old_top, top])
        shares.store(new)
        (result + _TOP).store(top)
        total = self.one.multiply_add(old_total, decay, self._reduced("sum", block, new))
        (result + _TOTAL).store(total)
        return decay

    def _add_values(
        self, values: _Block, results: list[Memory], decays: list[Value], coming: _Block
    ) -> None:
        code, lanes, zeros = self.code, self.lanes, self.arithmetic.constant(0)
        width = max(RUN, self.sums_per_row * lanes * self.kernel.target.registers // 16)
        turns = _BLOCK // _TOKENS_PER_PREFETCH
        for piece, start, stop in self._parts(max(GROUP, width), width):
            part = Piece(self.kernel, piece.column + start, stop - start)
            sums = [[code.cell(zeros) for _ in part.split(lanes)] for _ in results]
            with code.count(0, turns) as turn:
                steps = math.ceil(self.size / width) * turns
                coming.prefetch(part.column // width * turns + turn, steps)
                for token in (turn * _TOKENS_PER_PREFETCH + n for n in range(_TOKENS_PER_PREFETCH)):
                    vectors = values.vectors(token, piece, start, stop)
                    for row, cells in enumerate(sums):
                        share = self._number(self.shares + (token + row * _BLOCK), lanes)
                        for cell, vector in zip(cells, vectors, strict=True):
                            self._add_product(cell, share, vector)
            for result, decay, cells in zip(results, decays, sums, strict=True):
                for number, cell in enumerate(cells):
                    whole = Piece(self.kernel, part.column + (_VALUES + number * lanes), lanes)
                    self._add_product(cell, whole.load(result), spread(code, decay, lanes))
                    whole.store(result, cell.get())

    def _merge(self, head: Index, row: Index) -> None:
        code, split = self.code, self.split
        first = self.partials + (head * split.per_head * split.words + row * split.pitch)
        top, total = code.cell(self.one.constant(LOWEST_LOGIT)), code.cell(self.one.constant(0))
        with code.count(0, split.per_head) as stretch:
            top.set(self._larger(top.get(), self._number(first + (stretch * split.words + _TOP))))
        with code.count(0, split.per_head) as stretch:
            own = first + stretch * split.words
            (weight,) = self.one.evaluate([SHARE_OF_LOGIT], [self._number(own + _TOP), top.get()])
            (own + _TOP).store(weight)
            total.set(self.one.multiply_add(weight, self._number(own + _TOTAL), total.get()))
        query, own_head = self._place(head, row)
        out = self.kernel.result + (query * self.heads + own_head) * self.size
        for piece in pieces(self.kernel, self.size):
            values = code.cell(piece.arithmetic.constant(0))
            with code.count(0, split.per_head) as stretch:
                own = first + stretch * split.words
                weights = self._number(own + _TOP, piece.lanes)
                self._add_product(values, weights, piece.load(own + _VALUES))
            divisor = spread(code, total.get(), piece.lanes)
            piece.store(out, self.builder.fdiv(values.get(), divisor))

    def _parts(self, looped: int, width: int) -> Iterator[tuple[Piece, int, int]]:
        """Loop over a head in pieces, and yield where each part of a piece starts and stops."""
        for piece in pieces(self.kernel, self.size, looped):
            for start in range(0, piece.count, width):
                yield piece, start, min(start + width, piece.count)

    def _add_product(self, total: Cell, a: Value, b: Value) -> None:
        total.set(self.kernel.arithmetic(a.type.count).multiply_add(a, b, total.get()))

    def _number(self, memory: Memory, lanes: int = 1) -> Value:
        return spread(self.code, Piece(self.kernel, self.code.index(0), 1).load(memory), lanes)

    def _reduced(self, kind: str, block: Piece, terms: Value) -> Value:
        total = Total(self.kernel, kind, _BLOCK, _BLOCK)
        total.add(block, terms)
        return total.get()

    def _larger(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered(">", b, a), b, a)
