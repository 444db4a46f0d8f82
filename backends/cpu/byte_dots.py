"""Dot products of bytes, four to a 32-bit lane, in the best instructions that a target has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from ggbench.backends.cpu.code import I8, I16, I32, Code, Value
from ggbench.backends.cpu.kernel import splat
from ggbench.backends.cpu.target import Target


class ByteDots(ABC):
    """Multiplies signed activation bytes by levels, which are signed only if they have 8 bits."""

    added = 0  # to each level, by `levels`

    def __init__(self, code: Code, lanes: int, level_bits: int) -> None:
        self.code, self.builder, self.lanes, self.level_bits = code, code.builder, lanes, level_bits
        self.words = ir.VectorType(I32, lanes)

    def levels(self, stored: Value) -> Value:
        """Convert stored levels to the form that `total` takes."""
        return stored

    @abstractmethod
    def total(self, start: Value, levels: Sequence[Value], activations: Sequence[Value]) -> Value:
        """`start` plus each lane's products."""

    def as_bytes(self, words: Value) -> Value:
        return self.builder.bitcast(words, ir.VectorType(I8, 4 * self.lanes))


class _Vnni(ByteDots):
    """Uses x86's VNNI instruction, which takes unsigned levels."""

    def __init__(self, code: Code, lanes: int, level_bits: int) -> None:
        super().__init__(code, lanes, level_bits)
        self.added = 128 if level_bits == 8 else 0

    def levels(self, stored: Value) -> Value:
        return self.builder.xor(stored, splat(self.words, self.added * 0x01010101))

    def total(self, start: Value, levels: Sequence[Value], activations: Sequence[Value]) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        for pair in zip(levels, activations, strict=True):
            start = self.code.intrinsic(name, self.words, start, *pair)
        return start


class _Avx2(ByteDots):
    """Products of an unsigned and a signed byte, summed in 16 bits for as long as they fit."""

    def total(self, start: Value, levels: Sequence[Value], activations: Sequence[Value]) -> Value:
        shorts = ir.VectorType(I16, 2 * self.lanes)
        pairs = []
        for level, x in zip(*(map(self.as_bytes, e) for e in (levels, activations)), strict=True):
            if self.level_bits == 8:  # the level's sign moves to the activation
                level, x = (self._call("psign.b", x.type, each, level) for each in (level, x))
            pairs.append(self._call("pmadd.ub.sw", shorts, level, x))
        fitting = max(1, 128 >> self.level_bits)
        for first in range(0, len(pairs), fitting):
            some = reduce(self.builder.add, pairs[first : first + fitting])
            start = self.builder.add(
                start, self._call("pmadd.wd", self.words, some, splat(shorts, 1))
            )
        return start

    def _call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        return self.code.intrinsic(f"llvm.x86.avx2.{name}", result, *arguments)


class _ArmDot(ByteDots):
    def total(self, start: Value, levels: Sequence[Value], activations: Sequence[Value]) -> Value:
        for pair in zip(levels, activations, strict=True):
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            start = self.code.intrinsic(name, self.words, start, *map(self.as_bytes, pair))
        return start


class _Widening(ByteDots):
    """Any processor: even and odd bytes multiply in 16 bits, whose halves then add in 32."""

    def total(self, start: Value, levels: Sequence[Value], activations: Sequence[Value]) -> Value:
        builder, shorts = self.builder, ir.VectorType(I16, 2 * self.lanes)
        for pair in zip(levels, activations, strict=True):
            halves = (self._halves(builder.bitcast(each, shorts)) for each in pair)
            both = builder.add(*map(builder.mul, *halves))
            start = reduce(builder.add, self._halves(builder.bitcast(both, self.words)), start)
        return start

    def _halves(self, numbers: Value) -> list[Value]:
        half = splat(numbers.type, numbers.type.element.width // 2)
        return [
            self.builder.ashr(each, half) for each in (self.builder.shl(numbers, half), numbers)
        ]


def byte_dots(code: Code, target: Target, level_bits: int, widest: int) -> ByteDots:
    if target.has("avx512vnni"):
        return _Vnni(code, widest, level_bits)
    if target.has("avx2"):
        return (_Vnni if target.has("avxvnni") else _Avx2)(code, 8, level_bits)
    # LLVM lists no features under macOS.
    has_dot = target.has("dotprod") or target.cpu.startswith("apple-m")
    return (_ArmDot if has_dot else _Widening)(code, 4, level_bits)
