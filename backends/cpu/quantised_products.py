"""Products of quantised weights, in integers, straight from ggml's blocks.

Each lane works on a row of its own. So a block's scales are vectors like its levels, the columns
share one unpacking, and no sum crosses lanes. That is what repacking buys ggml; here the rows are
turned in registers instead, as they are read.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from llvmlite import ir

from ggbench.backends.blocks import FORMATS, GROUP, RUN, Field, WeightRun
from ggbench.backends.cpu.bf16_products import bf16_tiles
from ggbench.backends.cpu.byte_dots import byte_dots
from ggbench.backends.cpu.code import I8, I16, Cell, Code, Index, Value, joined, shuffle
from ggbench.backends.cpu.kernel import (
    Kernel,
    Memory,
    Units,
    fold_each,
    padded_length,
    splat,
    spread,
)
from ggbench.backends.cpu.pieces import Piece, pieces
from ggbench.backends.cpu.products import FloatTiles, TileWalker, columns_per_matrix
from ggbench.backends.cpu.quantising import field_value, inverses, peaks
from ggbench.backends.devices import Device
from ggbench.backends.lowering import ProductLowering
from ggbench.ops.dtypes import DType
from ggbench.ops.tensors import Tensor

_STEP = 256  # weights of each row in one turn of the loop
_MAX_AVX2_PRODUCTS = 512  # of each row in a turn; more code overflows the decoded-instruction cache
_CHUNK_BYTES = 16
_MAX_ACTIVATIONS = 1 << 19  # on a thread's stack
# The words of one group of a column's activations: eight of levels, and then these.
_SCALE, _SUM, _STARTS, _GROUP_WORDS = 8, 9, 10, 12


def product_kernel(kernel: Kernel) -> Units:
    if kernel.node.sources[0].dtype.is_quantised:
        return _QuantisedTiles(kernel).generate()
    return (bf16_tiles(kernel) or FloatTiles(kernel)).generate()


class CpuProduct(ProductLowering[Callable[[Kernel], Units]]):
    def refusal(self, node: Tensor, device: Device) -> str | None:
        weights, x = node.sources
        if reason := super().refusal(node, device):
            return reason
        if weights.dtype.is_quantised and x.shape[0] * x.shape[1] > _MAX_ACTIVATIONS:
            return f"our CPU kernels quantise at most {_MAX_ACTIVATIONS:,} activations for a matrix"
        return None


class _Turned:
    """The same `size` bytes of several rows, as words with a lane for each row."""

    def __init__(self, code: Code, rows: list[Memory], size: int) -> None:
        self._code, self._rows, self._size = code, rows, size
        self._chunk = cache(self._turn)

    def word(self, byte: int) -> Value:
        """Give each row's word that starts at this byte. Bytes past the end read as zero."""
        builder, size = self._code.builder, self._size
        if byte + 4 > size:
            last = self.word(size - 4)
            return builder.lshr(last, splat(last.type, 8 * (byte + 4 - size)))
        origin = 0 if byte + 4 <= size - size % _CHUNK_BYTES else size - _CHUNK_BYTES
        number, shift = divmod(byte - origin, 4)
        low, *high = (
            self._chunk(origin + n // 4 * _CHUNK_BYTES)[n % 4]
            for n in range(number, number + 1 + bool(shift))
        )
        if not high:
            return low
        name = f"llvm.fshr.v{len(self._rows)}i32"
        return self._code.intrinsic(name, low.type, *high, low, splat(low.type, 8 * shift))

    def byte(self, byte: int) -> Value:
        """Give words that have this byte of each row in their low bits."""
        word = self.word(byte - byte % 4)
        return self._code.builder.lshr(word, splat(word.type, byte % 4 * 8))

    def _turn(self, byte: int) -> list[Value]:
        """Transpose four words of each row. No shuffle crosses 128 bits, which would be slower."""
        code, lanes = self._code, len(self._rows)
        a, b, c, d = (
            joined(code, [(row + byte).of(4).load(4) for row in self._rows[n::4]]) for n in range(4)
        )

        def mixed(x: Value, y: Value, *order: int) -> Value:
            picks = [pick % 4 + pick // 4 * lanes for pick in order]
            return shuffle(code, x, y, [at + pick for at in range(0, lanes, 4) for pick in picks])

        halves = [(mixed(a, b, *o), mixed(c, d, *o)) for o in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [mixed(*half, *order) for half in halves for order in ((0, 1, 4, 5), (2, 3, 6, 7))]


class _QuantisedTiles(TileWalker):
    def __init__(self, kernel: Kernel) -> None:
        self.dtype = kernel.node.sources[0].dtype
        self.format = FORMATS[self.dtype]
        # Eight rows at once read about a tenth faster than sixteen, which more columns need.
        widest = 8 if columns_per_matrix(kernel.node) <= 2 else 16
        self.dots = byte_dots(kernel.code, kernel.target, self.format.level_bits, widest)
        super().__init__(kernel, self.dots.lanes)
        self.lanes, self.arithmetic = self.dots.lanes, kernel.arithmetic(self.dots.lanes)
        self.step = _STEP
        if kernel.target.lanes == 8:
            fitting = min(_STEP, _MAX_AVX2_PRODUCTS // padded_length(self.columns))
            self.step = max(fitting, self.dtype.block_elements)
        self.quantised = kernel.scratch(self.length // GROUP * self.columns * _GROUP_WORDS, 4)

    def begin_batch(self, x: Memory) -> None:
        with self.code.count(0, self.columns) as column:
            for piece in pieces(
                self.kernel, self.length, _STEP if self.x.strides[0] == 1 else GROUP
            ):
                self._quantise(self.column(x, column), column, piece.split(GROUP))

    def multiply(self, rows: list[Memory]) -> list[Value]:
        totals = [self.code.cell(self.arithmetic.constant(0)) for _ in range(self.columns)]
        lanes = [*rows, *[rows[-1]] * (self.lanes - len(rows))]
        for piece in pieces(self.kernel, self.length, self.step):
            start = piece.column // self.dtype.block_elements * self.dtype.block_bytes
            size, groups = self.dtype.size_bytes(piece.count), piece.split(GROUP)
            # As constants, the loads would be free to gather at one end of the step.
            turned = _Turned(self.code, [replace(r + start, constant=False) for r in lanes], size)
            for number, group in enumerate(groups):
                self.fetch_ahead(rows, start, size, number, len(groups))
                self.code.keep_order()
                self._add_group(turned, number * GROUP, self._group(group.column, 0), totals)
        return [total.get() for total in totals]

    def _group(self, position: Index, column: Index | int) -> Memory:
        return self.quantised + (position // GROUP * self.columns + column) * _GROUP_WORDS

    def _quantise(self, x: Memory, column: Index, groups: list[Piece]) -> None:
        """Round activations to the nearest of 255 levels, and work out what the offsets add."""
        code, builder, each = self.code, self.builder, self.kernel.arithmetic(GROUP)
        values = [group.load(x, stride=self.x.strides[0]) for group in groups]
        largest = peaks(self.kernel, values)
        together = self.kernel.arithmetic(largest.type.count)
        scales = builder.fdiv(largest, together.constant(127))
        factors, levels = inverses(self.kernel, scales), []
        for number, value in enumerate(values):
            # Beside this number f32 counts in ones, so the adder rounds.
            ones = each.constant(3 << 22)
            rounded = each.multiply_add(value, spread(code, factors, GROUP, number), ones)
            levels.append(builder.sub(*(each.narrow(v, DType.F32) for v in (rounded, ones))))
        halves = [[shuffle(code, v, v, range(at, at + RUN)) for v in levels] for at in (0, RUN)]
        sums = [fold_each(code, half, builder.add) for half in halves]
        total = builder.add(*sums)
        words = {_SCALE: scales, _SUM: builder.fmul(together.from_whole(total), scales)}
        offset = splat(total.type, -self.format.zero - self.dots.added)
        for number, summed in enumerate([total] if self.format.runs_per_scale == 2 else sums):
            words[_STARTS + number] = builder.mul(summed, offset)
        for number, group in enumerate(groups):
            stored = self._group(group.column, column)
            stored.store(builder.trunc(levels[number], ir.VectorType(I8, GROUP)))
            for word, vector in words.items():
                (stored + word).store(spread(code, vector, 1, number))

    def _add_group(self, words: _Turned, position: int, first: Memory, totals: list[Cell]) -> None:
        number, within = divmod(position, self.dtype.block_elements)
        block, span = number * self.dtype.block_bytes, self.format.runs_per_scale
        runs, arithmetic = self.format.runs[within // RUN :][:2], self.arithmetic
        levels = [self._levels(words, block + at, run) for run in runs for at in range(0, RUN, 4)]
        scales = [self._factor(words, block, self.format.scale_byte, r.scale) for r in runs[::span]]
        if (byte := self.format.minimum_byte) is not None:
            minimum = self.builder.fneg(self._factor(words, block, byte, runs[0].minimum))
        for column, total in enumerate(totals):
            x, parts = first + column * _GROUP_WORDS, []
            for part in range(len(scales)):
                some = slice(4 * span * part, 4 * span * (part + 1))
                start = self._spread(x + (_STARTS + part))
                if not self.format.zero + self.dots.added:
                    start = splat(start.type, 0)
                parts.append(self.dots.total(start, levels[some], self._activations(x)[some]))
            value = self.builder.fmul(arithmetic.from_whole(parts[0]), scales[0])
            for part, scale in zip(parts[1:], scales[1:], strict=True):
                value = arithmetic.multiply_add(arithmetic.from_whole(part), scale, value)
            scale, summed = (
                arithmetic.widen(self._spread(x + w), DType.F32) for w in (_SCALE, _SUM)
            )
            total.set(arithmetic.multiply_add(value, scale, total.get()))
            if byte is not None:
                total.set(arithmetic.multiply_add(minimum, summed, total.get()))

    def _levels(self, words: _Turned, byte: int, run: WeightRun) -> Value:
        """Extract four levels of each row, a byte each."""
        level = field_value(self.code, run.level, lambda at: words.word(byte + at), packed=4)
        return self.dots.levels(level)

    def _factor(self, words: _Turned, block: int, byte: int, field: Field) -> Value:
        half = self.builder.trunc(words.byte(block + byte), ir.VectorType(I16, self.lanes))
        factor = self.arithmetic.widen(half, DType.F16)
        if not field:
            return factor
        whole = field_value(self.code, field, lambda at: words.byte(block + at))
        return self.builder.fmul(factor, self.arithmetic.from_whole(whole))

    def _activations(self, group: Memory) -> list[Value]:
        """Load a group's words, each spread over every lane.

        Arm's instruction takes a lane, and x86's an address.
        """
        if self.kernel.target.is_arm:
            return [spread(self.code, (group + n // 4 * 4).load(4), 4, n % 4) for n in range(8)]
        return [self._spread(group + n) for n in range(8)]

    def _spread(self, word: Memory) -> Value:
        return spread(self.code, word.load(1), self.lanes)
