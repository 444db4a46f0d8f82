"""Kernels that turn floats into quantised blocks and back."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from ggbench.backends.blocks import FORMATS, GROUP, RUN, Bits, Field
from ggbench.backends.cuda.source import (
    KernelSource,
    load_pack,
    row_start,
    store_pack,
    thread_kernel,
    unrolled,
)
from ggbench.ops.dtypes import DType
from ggbench.ops.tensors import Tensor

_NO_BITS = Bits(0, 0, 0)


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
    body = [
        f"const index row = thread / {per_row}, column = thread % {per_row} * {GROUP};",
        *load_pack("x", x, f"(in0 + {row_start(x, x.shape)})", "column", GROUP),
        "float peak = 0;",
        *unrolled("lane", GROUP, [f"if (fabsf({value}) > fabsf(peak)) peak = {peak};"]),
        f"const float scale = peak / {layout.peak}, factor = scale ? 1 / scale : 0;",
        f"union {{ u16 pairs[{size // 2}]; u8 bytes[{size}]; }} block = {{}};",
        f"block.pairs[{layout.scale_byte // 2}] = narrow_f16(scale);",
        *stores,
        *unrolled("n", size // 2, [f"((u16*)out)[thread * {size // 2} + n] = block.pairs[n];"]),
    ]
    return thread_kernel(name, node, node.blocks, body)


def dequantise_kernel(name: str, node: Tensor) -> KernelSource:
    (x,) = node.sources
    return decoding_kernel(name, node, x.dtype, [f"in0 += {row_start(x, x.shape)};"])


def decoding_kernel(name: str, node: Tensor, dtype: DType, to_row: Sequence[str]) -> KernelSource:
    """Generate a kernel that decodes blocks, with a thread for each pack of the result.

    `to_row` moves `in0` to the source of its `row`.
    """
    lanes, length = 16 // node.dtype.itemsize, node.shape[0]
    lines, value = decoded_pack(dtype, "in0")
    body = [
        f"const index first = thread * {lanes}, row = first / {length}, column = first % {length};",
        *to_row,
        *lines,
        *store_pack(node, "out + first", lanes, value),
    ]
    return thread_kernel(name, node, node.elements // lanes, body)


def decoded_pack(dtype: DType, row: str) -> tuple[list[str], str]:
    """Give statements, and then an expression for the weight at `column + lane` of a row."""
    layout = FORMATS[dtype]

    def factor(byte: int, fields: list[Field]) -> str:
        whole = f" * {_field_of_run(fields, 'block')}" if fields[0] else ""
        return f"widen_f16(*(const u16*)(block + {byte})){whole}"

    level = _field_of_run([run.level for run in layout.runs], f"(block + column % {RUN} + lane)")
    lines = [
        f"const u8* block = {row} + column / {dtype.block_elements} * {dtype.block_bytes};",
        f"const int run = column % {dtype.block_elements} / {RUN};",
        f"const float scale = {factor(layout.scale_byte, [run.scale for run in layout.runs])};",
    ]
    value = f"scale * ({level} - {layout.zero})"
    if layout.minimum_byte is None:
        return lines, value
    minimum = factor(layout.minimum_byte, [run.minimum for run in layout.runs])
    return [*lines, f"const float minimum = {minimum};"], f"{value} - minimum"


def _field_of_run(fields: Sequence[Field], block: str) -> str:
    """The field of the run that the variable `run` names."""

    def of_run(part: Sequence[Bits], what: Callable[[Bits], int]) -> str:
        """Write an expression that picks the value for the variable `run`.

        The values are packed into constants, eight to each, which is cheaper than a load.
        """
        if len(set(values := [what(bits) for bits in part])) == 1:
            return str(values[0])
        low, high = (int.from_bytes(bytes(values[at : at + 8]), "little") for at in (0, 8))
        return f"(u8)((run < 8 ? {low:#x}ull : {high:#x}ull) >> run % 8 * 8)"

    terms = []
    for part in zip_longest(*fields, fillvalue=_NO_BITS):
        byte = f"{block}[{of_run(part, lambda bits: bits.byte)}]"
        if part[0].width == 8:
            return f"(signed char){byte}"
        shift, mask = of_run(part, lambda bits: bits.shift), of_run(part, lambda bits: bits.mask)
        terms.append(f"({byte} >> {shift} & {mask}) << {part[-1].place}")
    return f"({' | '.join(terms)})"
