"""What all CUDA kernels share: helper functions, formulas as C, and the shape of a kernel."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ggbench.backends.devices import Device
from ggbench.ops.approximations import lower
from ggbench.ops.dtypes import Array, DType, bits
from ggbench.ops.formula import Term, evaluate
from ggbench.ops.tensors import Shape, Tensor

BLOCK_THREADS, WARP_THREADS = 256, 32
_LONGEST_GRID = 2**31 - 1, 65535, 65535

# RawModule would append -ftz=true, which turns subnormals into zero.
OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--prec-div=true", "--prec-sqrt=true")

# These instructions are written out so that compiling needs no toolkit headers.
INTRINSICS = r"""
__device__ inline float widen_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
__device__ inline unsigned short narrow_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
__device__ inline float rough_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
// The sum, and the products of four signed bytes with four others.
__device__ inline int dot4(unsigned a, unsigned b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
// Adds the product of a warp's 16x16 and 16x8 matrices to its 16x8 sums. It needs sm_80.
#define ADD_PRODUCT(type) \
    __device__ inline void add_product_##type(float* sums, unsigned a0, unsigned a1, unsigned a2, \
                                              unsigned a3, unsigned b0, unsigned b1) { \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 " \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
                     : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
    }
ADD_PRODUCT(f16)
ADD_PRODUCT(bf16)
__device__ inline float* dynamic_shared() {
    extern __shared__ float words[];
    return words;
}
"""

PRELUDE = r"""
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

__device__ inline float widen_f32(u32 bits) { return __uint_as_float(bits); }
__device__ inline u32 narrow_f32(float value) { return __float_as_uint(value); }
__device__ inline float widen_bf16(u16 bits) { return __uint_as_float((u32)bits << 16); }
__device__ inline u16 narrow_bf16(float value) {
#if __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

// IEEE division spends most of its instructions on divisors that cannot occur here.
__device__ inline float quotient(float a, float divisor) {
    // The instruction would flush the reciprocal of the largest divisors to zero.
    const float reciprocal = rough_reciprocal(divisor * 0.25f) * 0.25f, rough = a * reciprocal;
    const float refined = fmaf(-fmaf(rough, divisor, -a), reciprocal, rough);
    return refined == refined ? refined : rough;
}

// How many of a window's elements lie in its row, but at least one.
__device__ inline float in_bounds(i64 left, i64 size, i64 length) {
    const i64 count = (left + size < length ? left + size : length) - (left > 0 ? left : 0);
    return count > 0 ? count : 1;
}

// N elements that move in accesses of up to 16 bytes.
template <int BYTES> struct alignas(BYTES) Access { u32 words[BYTES / 4]; };
template <class T, int N> union Pack {
    static constexpr int BYTES = N * sizeof(T), ACCESSES = (BYTES + 15) / 16;
    typedef Access<BYTES / ACCESSES> Piece;
    T lanes[N];
    Piece pieces[ACCESSES];
    __device__ void load(const T* from) {
        for (int n = 0; n < ACCESSES; ++n) pieces[n] = ((const Piece*)from)[n];
    }
    __device__ void store(T* to) const {
        for (int n = 0; n < ACCESSES; ++n) ((Piece*)to)[n] = pieces[n];
    }
};
template <class T> union Pack<T, 1> {
    T lanes[1];
    __device__ void load(const T* from) { lanes[0] = *from; }
    __device__ void store(T* to) const { *to = lanes[0]; }
};

// N words that start `skew` bytes into a word, which is 0 or 2. Nothing after them is read.
template <int N> __device__ inline Pack<u32, N> skewed_words(const u8* from, int skew) {
    u32 words[N + 1];
    for (int n = 0; n < N; ++n) words[n] = ((const u32*)(from - skew))[n];
    words[N] = *(const u16*)(from + 4 * N - 2);
    Pack<u32, N> pack;
    for (int n = 0; n < N; ++n) pack.lanes[n] = __funnelshift_r(words[n], words[n + 1], 8 * skew);
    return pack;
}

// A byte of a word, less `zero`. Beside 2^23 f32 counts in ones, which spares a conversion.
__device__ inline float byte_less(u32 word, int byte, float zero) {
    return widen_f32(__byte_perm(word, 0x4B000000, 0x7440 + byte)) - (8388608.f + zero);
}

// Adds N values over a team, which halves the values that each thread keeps at every step.
// Member m is left with the sums from number m * N / TEAM on. Both counts are powers of two.
template <int N, int TEAM> __device__ inline void spread_sums(float* values) {
    if constexpr (TEAM > 1) {
        const bool is_upper = N > 1 && (threadIdx.x & TEAM / 2);
        for (int n = 0; n < (N + 1) / 2; ++n) {
            const float lower = values[n], upper = values[n + N / 2];
            const float other = __shfl_xor_sync(~0u, is_upper ? lower : upper, TEAM / 2);
            values[n] = (is_upper ? upper : lower) + other;
        }
        spread_sums<(N + 1) / 2, TEAM / 2>(values);
    }
}
"""

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "quotient": "quotient({}, {})",
    "neg": "-{}",
    "abs": "fabsf({})",
    "sqrt": "sqrtf({})",
    "fma": "fmaf({}, {}, {})",
    "below": "{} < {} ? {} : {}",
    "at_most": "{} <= {} ? {} : {}",
    "round_f16": "widen_f16(narrow_f16({}))",
    "round_bf16": "widen_bf16(narrow_bf16({}))",
    "bits": "widen_f32({literal}u)",
    "bit_and": "widen_f32(narrow_f32({}) & narrow_f32({}))",
    "bit_xor": "widen_f32(narrow_f32({}) ^ narrow_f32({}))",
    "int_add": "widen_f32(narrow_f32({}) + narrow_f32({}))",
    "int_sub": "widen_f32(narrow_f32({}) - narrow_f32({}))",
    "shift_left": "widen_f32(narrow_f32({}) << {literal})",
    "shift_right": "widen_f32((int)narrow_f32({}) >> {literal})",
    "int_to_float": "(float)(int)narrow_f32({})",
}


@dataclass(frozen=True)
class KernelSource:
    """A kernel's CUDA source, and how it is launched.

    Its arguments are the addresses of the node, of its sources, and of the scratch if it has any.
    The kernels of one node share their scratch.
    """

    name: str
    text: str
    grid: tuple[int, ...]
    threads: int  # of a block
    scratch_bytes: int = 0
    shared_bytes: int = 0  # of `dynamic_shared()`


def wanted_threads(card: Device, per_multiprocessor: int = 2048) -> int:
    """Count the threads that keep a card's memory busy. The default suits 16 bytes a thread."""
    return per_multiprocessor * (card.multiprocessors or 1)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def module_text(kernels: Iterable[KernelSource]) -> str:
    return "\n".join([INTRINSICS, PRELUDE, *(kernel.text for kernel in kernels)])


def stored_type(dtype: DType) -> str:
    return f"u{8 * dtype.itemsize}"


def index_type(node: Tensor, threads: int) -> str:
    """Choose 32-bit indexes where that is safe: on a card they are several times cheaper."""
    return "int" if max(threads, *(t.elements for t in (node, *node.sources))) <= 2**30 else "i64"


def kernel(
    name: str,
    node: Tensor,
    grid: tuple[int, ...],
    body: Sequence[str],
    before: str = "",
    threads: int = BLOCK_THREADS,
    scratch_bytes: int = 0,
    resident: int = 0,
) -> KernelSource:
    """Wrap a body in a kernel with the pointers `out`, `in0`, `in1`... In place, two are equal.

    With `resident`, the compiler uses as many registers as let that many blocks share a
    multiprocessor. Otherwise it saves registers, and so has fewer loads under way.
    """
    bounds = f"{threads}, {resident}" if resident else threads
    assert all(length <= most for length, most in zip(grid, _LONGEST_GRID, strict=False))
    parameters = [f"{stored_type(node.dtype)}* out"]
    parameters += [f"const {stored_type(s.dtype)}* in{n}" for n, s in enumerate(node.sources)]
    parameters += ["float* scratch"] if scratch_bytes else []
    lines = [
        *([before] if before else []),
        f'extern "C" __global__ void __launch_bounds__({bounds})',
        f"{name}({', '.join(parameters)}) {{",
        *indented([f"typedef {index_type(node, grid[0] * threads)} index;", *body]),
        "}",
    ]
    return KernelSource(name, "\n".join(lines) + "\n", grid, threads, scratch_bytes)


def thread_kernel(
    name: str, node: Tensor, threads: int, body: Sequence[str], before: str = ""
) -> KernelSource:
    """A kernel whose body runs once for each `thread` below `threads`."""
    start = [
        f"const index thread = (index)blockIdx.x * {BLOCK_THREADS} + threadIdx.x;",
        f"if (thread >= {threads}) return;",
    ]
    grid = (math.ceil(threads / BLOCK_THREADS),)
    return kernel(name, node, grid, [*start, *body], before)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def unrolled(counter: str, count: int, body: Sequence[str]) -> list[str]:
    head = f"for (int {counter} = 0; {counter} < {count}; ++{counter}) {{"
    return ["#pragma unroll", head, *indented(body), "}"]


def float_literal(value: float) -> str:
    """Write a float literal, rounded to f32 here as the CPU's constants are."""
    packed = struct.pack("<f", value)
    if math.isfinite(value):
        return f"({struct.unpack('<f', packed)[0]:.8e}f)"
    return f"widen_f32({int.from_bytes(packed, 'little'):#x}u)"


def table(name: str, values: Array) -> str:
    """Declare a device array that holds the values as the bits of f32."""
    words = bits(DType.F32.encoded(values)).tolist() or [0]
    return f"alignas(16) __device__ const u32 {name}[] = {{{', '.join(map(hex, words))}}};"


def formula_lines(formulas: Sequence[Term], operands: Sequence[str]) -> tuple[list[str], list[str]]:
    """Statements that compute `formulas` from f32 `operands`, and the names of their values."""
    lines: list[str] = []

    def apply(term: Term, arguments: list[str]) -> str:
        if term.primitive == "constant":
            return float_literal(term.literal)
        value = _EXPRESSIONS[term.primitive].format(*arguments, literal=int(term.literal))
        lines.append(f"const float t{len(lines)} = {value};")
        return f"t{len(lines) - 1}"

    return lines, evaluate(lower(formulas, len(operands)), operands, apply)


def device_function(name: str, formula: Term, operands: int) -> str:
    """Write a device function that computes the formula, from f32 operands to an f32 result."""
    names = [f"x{k}" for k in range(operands)]
    lines, (value,) = formula_lines([formula], names)
    parameters = ", ".join(f"[[maybe_unused]] float {each}" for each in names)
    head = f"__device__ inline float {name}({parameters}) {{"
    return "\n".join([head, *indented([*lines, f"return {value};"]), "}"])


def within_warp(total: str, combined: str, members: int) -> list[str]:
    """Gives `members` neighbouring threads their total. `combined` joins it with `other`."""
    return [
        f"for (int distance = {min(members, WARP_THREADS) // 2}; distance; distance /= 2) {{",
        f"    const float other = __shfl_xor_sync(~0u, {total}, distance);",
        f"    {total} = {combined};",
        "}",
    ]


def row_start(tensor: Tensor, within: Shape, row: str = "row") -> str:
    """Write the offset at which `row` starts in `tensor`, tiled to the shape `within`."""
    if tensor.shape[1:] == within[1:] and tensor.is_contiguous:
        return f"{row} * {tensor.dtype.items(tensor.shape[0])}"
    terms = [
        f"{row} / {math.prod(within[1:axis])} % {tensor.shape[axis]} * {tensor.steps[axis]}"
        for axis in (1, 2, 3)
        if tensor.shape[axis] > 1
    ]
    return " + ".join(terms) or "0"


def pack_lanes(tensors: Sequence[Tensor], *lengths: int) -> int:
    """Choose a pack's lanes: 16 bytes of the narrowest tensor if that divides the lengths, or 1."""
    lanes = 16 // min(tensor.dtype.itemsize for tensor in tensors)
    return 1 if any(length % lanes for length in lengths) else lanes


def load_pack(pack: str, tensor: Tensor, row: str, column: str, lanes: int) -> list[str]:
    """Load a pack from the pointer `row`. The row's length is a multiple of `lanes`, or 1."""
    step = tensor.strides[0] * (tensor.shape[0] > 1)
    declaration = f"Pack<{stored_type(tensor.dtype)}, {lanes}> {pack};"
    if step == 1:
        return [declaration, f"{pack}.load({row} + {column});"]
    element = f"{pack}.lanes[lane] = {row}[({column} + lane) * {step}];"
    return [declaration, *unrolled("lane", lanes, [element])]


def store_pack(node: Tensor, address: str, lanes: int, value: str) -> list[str]:
    """Store a pack at `address`. `value` is an f32 expression that depends on `lane`."""
    lines = [
        f"Pack<{stored_type(node.dtype)}, {lanes}> result;",
        *unrolled("lane", lanes, [f"result.lanes[lane] = narrow_{node.dtype}({value});"]),
        f"result.store({address});",
    ]
    return ["{", *indented(lines), "}"]
