"""Kernels that turn floats into quantised blocks and back. The unit of work is a block."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from llvmlite import ir

from ggbench.backends.blocks import FORMATS, GROUP, RUN, BlockFormat, Field
from ggbench.backends.cpu.code import I8, I32, Code, Index, Value, joined, shuffle
from ggbench.backends.cpu.kernel import Kernel, Memory, Units, fold_each, splat, spread
from ggbench.backends.cpu.pieces import Piece, row_start
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.dtypes import DType

_AHEAD_BYTES = 4096
_BATCH = 32  # blocks of any even size fill whole cache lines
_MAGNITUDE = 0x7FFFFFFF


def field_value(code: Code, field: Field, at: Callable[[int], Value], packed: int = 1) -> Value:
    """Extract a field. `at` gives the words that start with the byte at a place.

    With `packed` 4, the field is extracted from all four bytes of each word.
    """
    builder, parts = code.builder, []
    for bits in field:
        word = at(bits.byte)
        if bits.width == 8:
            spare = splat(word.type, word.type.element.width - 8 * packed)
            return builder.ashr(builder.shl(word, spare), spare)
        move, by = builder.lshr if bits.shift > bits.place else builder.shl, bits.shift - bits.place
        mask = int.from_bytes(bytes([bits.mask << bits.place] * packed))
        parts.append(builder.and_(move(word, splat(word.type, abs(by))), splat(word.type, mask)))
    return reduce(builder.or_, parts)


def peaks(kernel: Kernel, groups: Sequence[Value]) -> Value:
    """Put each group's largest magnitude in a lane. Comparing as integers keeps a NaN."""
    largest = _largest(kernel, [_magnitudes(kernel, group) for group in groups])
    return kernel.arithmetic(largest.type.count).widen(largest, DType.F32)


def inverses(kernel: Kernel, scales: Value) -> Value:
    """Invert the scales. A scale of 0 gives 0."""
    builder, constant = kernel.code.builder, kernel.arithmetic(scales.type.count).constant
    is_zero = builder.fcmp_ordered("==", scales, constant(0))
    return builder.select(is_zero, constant(0), builder.fdiv(constant(1), scales))


def _magnitudes(kernel: Kernel, group: Value) -> Value:
    words = kernel.arithmetic(GROUP).narrow(group, DType.F32)
    return kernel.code.builder.and_(words, splat(words.type, _MAGNITUDE))


def _largest(kernel: Kernel, groups: Sequence[Value]) -> Value:
    code, lanes = kernel.code, kernel.target.lanes

    def larger(a: Value, b: Value) -> Value:
        return code.builder.select(code.builder.icmp_signed(">", a, b), a, b)

    registers = [range(at, at + lanes) for at in range(0, GROUP, lanes)]
    each = [reduce(larger, (shuffle(code, g, g, part) for part in registers)) for g in groups]
    return fold_each(code, each, larger)


def _source(kernel: Kernel, block: Index, length: int) -> Memory:
    """The operand's memory for the result's elements from `block` times `length` on."""
    (x,), (memory,) = kernel.node.sources, kernel.sources
    start = block * length
    if not x.is_contiguous:
        start = row_start(x, x.shape, start // x.shape[0]) + start % x.shape[0] * x.strides[0]
    return memory + (start // length * x.dtype.block_bytes if x.dtype.is_quantised else start)


def quantise_kernel(kernel: Kernel) -> Units:
    code, node, (x,) = kernel.code, kernel.node, kernel.node.sources
    size, whole = node.dtype.block_bytes, Piece(kernel, code.index(0), GROUP)
    # Blocks share the search for their scales, but prefetches do best in small bursts.
    layout = FORMATS[node.dtype]
    together = 8 if layout.peak < 0 else 2
    with kernel.staged(size, _BATCH) as (staging, first, stop):
        cursor = code.variable(first)
        for count in (together, 1) if x.strides[0] == 1 else (1,):
            with code.advance(cursor, stop, count) as block:
                sources = [_source(kernel, block + n, GROUP) for n in range(count)]
                for source in sources if x.strides[0] == 1 else ():
                    whole.sweep(source, _AHEAD_BYTES, kernel.target.prefers.stream_level)
                groups = [whole.load(source, x.dtype, x.strides[0]) for source in sources]
                _encode(kernel, layout, groups, staging + block * size)
    return Units(node.blocks, _BATCH)


def _encode(kernel: Kernel, layout: BlockFormat, groups: Sequence[Value], out: Memory) -> None:
    """Quantise with the same operations as ggml's reference, so that the bytes are the same."""
    code, builder, each = kernel.code, kernel.code.builder, kernel.arithmetic(GROUP)
    together, largest = kernel.arithmetic(len(groups)), peaks(kernel, groups)
    if layout.peak < 0:
        largest = _with_signs(kernel, groups, largest)
    scales = builder.fdiv(largest, together.constant(layout.peak))
    factors, halves = inverses(kernel, scales), together.narrow(scales, DType.F16)
    for number, group in enumerate(groups):
        scaled = builder.fmul(group, spread(code, factors, GROUP, number))
        if layout.zero:
            rounding = each.constant(layout.zero + 0.5)
        else:  # a tie goes away from zero
            name, below_half = f"llvm.copysign.v{GROUP}f32", each.constant(0.5 - 2**-25)
            rounding = code.intrinsic(name, scaled.type, below_half, scaled)
        levels = builder.fptosi(builder.fadd(scaled, rounding), ir.VectorType(I32, GROUP))
        if layout.zero:
            top = splat(levels.type, 2 * layout.zero - 1)
            levels = builder.select(builder.icmp_signed("<", levels, top), levels, top)
        block, stored = out + number * kernel.node.dtype.block_bytes, dict[int, list[Value]]()
        for position, run in enumerate(layout.runs):
            (bits,), own = (
                run.level,
                shuffle(code, levels, levels, range(GROUP)[position * RUN :][:RUN]),
            )
            stored.setdefault(bits.byte, []).append(builder.shl(own, splat(own.type, bits.shift)))
        for byte, parts in stored.items():
            (block + byte).store(builder.trunc(reduce(builder.or_, parts), ir.VectorType(I8, RUN)))
        (block + layout.scale_byte).store(spread(code, halves, 1, number))


def _with_signs(kernel: Kernel, groups: Sequence[Value], largest: Value) -> Value:
    """Give each peak the sign of the first element that reaches it. A peak of 0 has none."""
    code, builder, together = kernel.code, kernel.code.builder, kernel.arithmetic(len(groups))
    magnitudes, words = together.narrow(largest, DType.F32), ir.VectorType(I32, GROUP)
    earliness = ir.Constant(words, [I32(2 * (GROUP - lane)) for lane in range(GROUP)])
    keys = []
    for number, group in enumerate(groups):
        peak = spread(code, magnitudes, GROUP, number)
        key = builder.or_(earliness, builder.lshr(builder.bitcast(group, words), splat(words, 31)))
        reaches = builder.icmp_signed("==", _magnitudes(kernel, group), peak)
        keys.append(builder.select(reaches, key, splat(words, 0)))
    signs = builder.shl(_largest(kernel, keys), splat(magnitudes.type, 31))
    signed = together.widen(builder.or_(magnitudes, signs), DType.F32)
    return builder.fadd(signed, together.constant(0))


def dequantise_kernel(kernel: Kernel) -> Units:
    (x,), length = kernel.node.sources, kernel.node.sources[0].dtype.block_elements
    with kernel.code.count(kernel.begin, kernel.end) as block:
        source = _source(kernel, block, length)
        decode(kernel, x.dtype, source, kernel.result + block * length, source + _AHEAD_BYTES)
    return Units(x.blocks)


def decode(kernel: Kernel, dtype: DType, block: Memory, out: Memory, coming: Memory) -> None:
    """One block, into the result's dtype. Meanwhile the block at `coming` is fetched."""
    for line in range(0, dtype.block_bytes, CACHE_LINE_BYTES):
        coming.prefetch(line)
    for first in range(0, dtype.block_elements // RUN, 2):
        group = Piece(kernel, kernel.code.index(first * RUN), GROUP)
        runs = [run_of_weights(kernel, dtype, block, number) for number in (first, first + 1)]
        group.store(out, joined(kernel.code, runs), kernel.node.dtype, kernel.streams)


def run_of_weights(kernel: Kernel, dtype: DType, block: Memory, number: int) -> Value:
    """Decode one run of a block into f32."""
    code, builder, layout = kernel.code, kernel.code.builder, FORMATS[dtype]
    run, one = layout.runs[number], kernel.arithmetic(1)

    def words(count: int, byte: int) -> Value:
        return builder.zext((block + byte).load(count), ir.VectorType(I32, count))

    def factor(byte: int, field: Field) -> Value:
        value = one.widen((block + byte).of(2).load(1), DType.F16)
        if field:
            value = builder.fmul(value, one.from_whole(field_value(code, field, partial(words, 1))))
        return spread(code, value, RUN)

    levels = field_value(code, run.level, partial(words, RUN))
    levels = kernel.arithmetic(RUN).from_whole(builder.sub(levels, splat(levels.type, layout.zero)))
    value = builder.fmul(factor(layout.scale_byte, run.scale), levels)
    if layout.minimum_byte is None:
        return value
    return builder.fsub(value, factor(layout.minimum_byte, run.minimum))
