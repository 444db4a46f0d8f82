"""Kernels that turn floats into quantised blocks and back."""

import math
from collections.abc import Sequence

from ggbench.backends.blocks import FORMATS, GROUP, RUN
from ggbench.backends.cuda.decoding import decoded_pack
from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    KernelSource,
    kernel,
    load_pack,
    row_start,
    store_pack,
    thread_kernel,
    unrolled,
)
from ggbench.ops.tensors import Tensor


def quantise_kernel(name: str, node: Tensor) -> KernelSource:
    """Generate a kernel with a thread for each block.

    It does the same operations as ggml's reference, so that the bytes are the same.
    """
    (x,), layout, size = node.sources, FORMATS[node.dtype], node.dtype.block_bytes
    value, per_row = f"widen_{x.dtype}(x.lanes[lane])", node.shape[0] // GROUP
    scaled, peak = f"{value} * factor", value if layout.peak < 0 else f"fabsf({value})"
    if layout.zero:
        level = f"(int)fminf({scaled} + {layout.zero}.5f, {2 * layout.zero - 1})"
    else:
        level = f"(int)roundf({scaled})"
    stores = []
    for number, run in enumerate(layout.runs):
        (bits,) = run.level
        store = f"block.bytes[{bits.byte} + n] |= ({level} & {bits.mask}) << {bits.shift};"
        stores += unrolled("n", RUN, [f"const int lane = {number * RUN} + n;", store])
    pairs = size // 2
    own_pair = f"pairs[threadIdx.x * {pairs} + n] = block.pairs[n];"
    write = [
        f"const int pair = n * {BLOCK_THREADS} + threadIdx.x;",
        f"if (pair < left * {pairs}) ((u16*)out)[first * {pairs} + pair] = pairs[pair];",
    ]
    body = [
        f"const index first = (index)blockIdx.x * {BLOCK_THREADS}, left = {node.blocks} - first;",
        "const index number = first + ((int)threadIdx.x < left ? threadIdx.x : 0);",
        f"const index row = number / {per_row}, column = number % {per_row} * {GROUP};",
        *load_pack("x", x, f"(in0 + {row_start(x, x.shape)})", "column", GROUP),
        "float peak = 0;",
        *unrolled("lane", GROUP, [f"if (fabsf({value}) > fabsf(peak)) peak = {peak};"]),
        f"const float scale = peak / {layout.peak}, factor = scale ? 1 / scale : 0;",
        f"union {{ u16 pairs[{pairs}]; u8 bytes[{size}]; }} block = {{}};",
        f"block.pairs[{layout.scale_byte // 2}] = narrow_f16(scale);",
        *stores,
        "// The blocks meet in shared memory, so that neighbours write neighbouring bytes.",
        f"__shared__ u16 pairs[{BLOCK_THREADS * pairs}];",
        *unrolled("n", pairs, [own_pair]),
        "__syncthreads();",
        *unrolled("n", pairs, write),
    ]
    return kernel(name, node, (math.ceil(node.blocks / BLOCK_THREADS),), body)


def dequantise_kernel(name: str, node: Tensor) -> KernelSource:
    (x,) = node.sources
    return decoding_kernel(name, node, [f"in0 += {row_start(x, x.shape)};"])


def decoding_kernel(name: str, node: Tensor, to_row: Sequence[str]) -> KernelSource:
    """Generate a kernel that decodes blocks, with a thread for each pack of the result.

    `to_row` moves `in0` to the source of its `row`.
    """
    lanes, length = 16 // node.dtype.itemsize, node.shape[0]
    lines, level = decoded_pack(node.sources[0], "in0", lanes)
    has_minimum = FORMATS[node.sources[0].dtype].minimum_byte is not None
    value = f"scale * {level}" + " - minimum" * has_minimum
    body = [
        f"const index first = thread * {lanes}, row = first / {length}, column = first % {length};",
        *to_row,
        *lines,
        *store_pack(node, "out + first", lanes, value),
    ]
    return thread_kernel(name, node, node.elements // lanes, body)
