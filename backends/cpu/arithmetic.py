"""Vector arithmetic in LLVM IR: dtype conversions, and the primitives of a formula.

Vectors have any length. LLVM splits a long one over several registers, which interleaves
independent work.
"""

from collections.abc import Sequence
from functools import partial

from llvmlite import ir

from ggbench.backends.cpu import avx512_approximations as avx512
from ggbench.backends.cpu.code import I16, I32, Code, Value, shuffle
from ggbench.backends.cpu.target import Target
from ggbench.ops.approximations import Functions, lower
from ggbench.ops.dtypes import DType
from ggbench.ops.formula import Term, call, evaluate

F16, F32 = ir.HalfType(), ir.FloatType()
_FLOAT_INSTRUCTIONS = {name: f"f{name}" for name in ("add", "sub", "mul", "div", "neg")}
_FLOAT_INSTRUCTIONS["quotient"] = "fdiv"
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fmuladd"}
_INTEGER_INSTRUCTIONS = {
    "bit_and": "and_",
    "bit_xor": "xor",
    "int_add": "add",
    "int_sub": "sub",
    "shift_left": "shl",
    "shift_right": "ashr",
}


class Arithmetic:
    """Works on vectors of one length. Stored values are integers of their dtype's width."""

    def __init__(self, code: Code, target: Target, lanes: int, is_from_bf16: bool = False) -> None:
        """If all values stem from bf16, a NaN has no low bits that rounding could carry."""
        self._is_from_bf16 = is_from_bf16
        self._code, self._builder, self._target, self._lanes = code, code.builder, target, lanes
        self._floats, self._words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
        self._shorts, self._halves = ir.VectorType(I16, lanes), ir.VectorType(F16, lanes)

    def evaluate(self, formulas: Sequence[Term], operands: Sequence[Value]) -> list[Value]:
        shorter = avx512.FUNCTIONS if self._target.has("avx512dq") else {}
        own: Functions = {**shorter, "nearest_bf16": partial(call, "nearest_bf16")}
        return evaluate(lower(formulas, len(operands), own), operands, self._apply)

    def widen(self, stored: Value, dtype: DType) -> Value:
        builder = self._builder
        if dtype is DType.F32:
            return self._as_floats(stored)
        if dtype is DType.BF16:
            return self._as_floats(builder.shl(builder.zext(stored, self._words), self._word(16)))
        if self._target.converts_f16:
            return builder.fpext(builder.bitcast(stored, self._halves), self._floats)
        return self._widen_f16_by_hand(builder.zext(stored, self._words))

    def narrow(self, value: Value, dtype: DType, exact: bool = False) -> Value:
        """Round to nearest, ties to even, unless the dtype is known to hold the `exact` value."""
        builder = self._builder
        if dtype is DType.F32:
            return self._as_words(value)
        if dtype is DType.BF16 and exact:
            return builder.trunc(builder.lshr(self._as_words(value), self._word(16)), self._shorts)
        if dtype is DType.BF16:
            return builder.trunc(self._round_to_bf16(value), self._shorts)
        if self._target.converts_f16:
            return builder.bitcast(builder.fptrunc(value, self._halves), self._shorts)
        return builder.trunc(self._narrow_f16_by_hand(self._as_words(value)), self._shorts)

    def widen_pairs(self, stored: Value) -> Value:
        """Widen the even bf16, and then the odd ones. A shift and a mask do, without a shuffle."""
        half = Arithmetic(self._code, self._target, self._lanes // 2)
        pairs = self._builder.bitcast(stored, half._words)
        even = self._builder.shl(pairs, half._word(16))
        odd = self._builder.and_(pairs, half._word(-1 << 16))
        return self._as_floats(shuffle(self._code, even, odd, range(self._lanes)))

    def narrow_pairs(self, value: Value) -> Value:
        """Round to bf16, and undo the order that `widen_pairs` gave."""
        half, rounded = self._lanes // 2, self._round_to_bf16(value)
        even, odd = (shuffle(self._code, rounded, rounded, range(n, n + half)) for n in (0, half))
        pairs = self._builder.or_(even, self._builder.shl(odd, ir.Constant(odd.type, [16] * half)))
        return self._builder.bitcast(pairs, self._shorts)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self._code.intrinsic(f"llvm.fmuladd.v{self._lanes}f32", self._floats, a, b, c)

    def from_whole(self, numbers: Value) -> Value:
        return self._builder.sitofp(numbers, self._floats)

    def constant(self, value: float) -> Value:
        return ir.Constant(self._floats, [F32(float(value))] * self._lanes)

    def _apply(self, term: Term, arguments: list[Value]) -> Value:
        builder, name = self._builder, term.primitive
        if name in _FLOAT_INSTRUCTIONS:
            return getattr(builder, _FLOAT_INSTRUCTIONS[name])(*arguments)
        if name in _INTRINSICS:
            intrinsic = f"llvm.{_INTRINSICS[name]}.v{self._lanes}f32"
            return self._code.intrinsic(intrinsic, self._floats, *arguments)
        if name in _INTEGER_INSTRUCTIONS:
            words = [*map(self._as_words, arguments), self._word(int(term.literal))][:2]
            return self._as_floats(getattr(builder, _INTEGER_INSTRUCTIONS[name])(*words))
        if name in avx512.PRIMITIVES:
            return avx512.apply(self._code, name, arguments)
        match name:
            case "constant":
                return self.constant(term.literal)
            case "bits":
                return self._as_floats(self._word(int(term.literal)))
            case "below" | "at_most":
                holds = builder.fcmp_ordered("<" if name == "below" else "<=", *arguments[:2])
                return builder.select(holds, *arguments[2:])
            case "normal_exponent" if self._target.prefers.has_quick_subnormals:
                return arguments[0]
            case "normal_exponent":
                lowest = self.constant(-100)
                is_lower = builder.fcmp_ordered("<", arguments[0], lowest)
                return builder.select(is_lower, lowest, arguments[0])
            case "nearest_bf16":  # the compiler then drops the exact rounding that follows
                rounded = self._round_to_bf16(arguments[0], ties_to_even=False)
                return self._as_floats(builder.shl(rounded, self._word(16)))
            case "int_to_float":
                return builder.sitofp(self._as_words(arguments[0]), self._floats)
        return self._round(arguments[0], DType(name.removeprefix("round_")))

    def _round(self, value: Value, dtype: DType) -> Value:
        if dtype is DType.BF16:  # without leaving the 32-bit lanes
            return self._as_floats(self._builder.shl(self._round_to_bf16(value), self._word(16)))
        return self.widen(self.narrow(value, dtype), dtype)

    def _round_to_bf16(self, value: Value, ties_to_even: bool = True) -> Value:
        rounded = self._shift_rounding(self._as_words(value), 16, ties_to_even)
        if self._is_from_bf16:
            return rounded
        is_nan = self._builder.fcmp_unordered("uno", value, value)
        return self._builder.select(is_nan, self._word(0x7FC0), rounded)

    # Without conversion instructions LLVM would call a runtime library once per element.

    def _widen_f16_by_hand(self, half: Value) -> Value:
        builder, word = self._builder, self._word
        magnitude = builder.and_(half, word(0x7FFF))
        shifted = builder.shl(magnitude, word(13))
        normal = builder.add(shifted, word((127 - 15) << 23))
        subnormal = builder.fmul(builder.sitofp(magnitude, self._floats), self.constant(2**-24))
        finite = builder.select(self._below(magnitude, 0x0400), self._as_words(subnormal), normal)
        special = builder.or_(shifted, word(0x7F800000))
        unsigned = builder.select(self._below(magnitude, 0x7C00), finite, special)
        sign = builder.shl(builder.and_(half, word(0x8000)), word(16))
        return self._as_floats(builder.or_(unsigned, sign))

    def _narrow_f16_by_hand(self, single: Value) -> Value:
        builder, word = self._builder, self._word
        magnitude = builder.and_(single, word(0x7FFFFFFF))
        normal = self._shift_rounding(builder.sub(magnitude, word((127 - 15) << 23)), 13)
        # Beside 0.5, f32 has the spacing of f16's subnormals, so the adder does the rounding.
        beside_half = builder.fadd(self._as_floats(magnitude), self.constant(0.5))
        subnormal = builder.sub(self._as_words(beside_half), word(0x3F000000))
        finite = builder.select(self._below(magnitude, (127 - 14) << 23), subnormal, normal)
        special = builder.select(self._below(magnitude, 0x7F800001), word(0x7C00), word(0x7E00))
        unsigned = builder.select(self._below(magnitude, (127 + 16) << 23), finite, special)
        return builder.or_(unsigned, builder.and_(builder.lshr(single, word(16)), word(0x8000)))

    def _shift_rounding(self, words: Value, places: int, ties_to_even: bool = True) -> Value:
        builder, word = self._builder, self._word
        is_odd = builder.and_(builder.lshr(words, word(places)), word(1))
        bias = builder.add(is_odd if ties_to_even else word(1), word((1 << (places - 1)) - 1))
        return builder.lshr(builder.add(words, bias), word(places))

    def _below(self, words: Value, limit: int) -> Value:
        return self._builder.icmp_signed("<", words, self._word(limit))

    def _word(self, value: int) -> Value:
        return ir.Constant(self._words, [I32(value)] * self._lanes)

    def _as_floats(self, words: Value) -> Value:
        return self._builder.bitcast(words, self._floats)

    def _as_words(self, floats: Value) -> Value:
        return self._builder.bitcast(floats, self._words)
