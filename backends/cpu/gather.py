"""The kernel for get-rows. The unit of work is one fetched row."""

from ggbench.backends.cpu.code import I32, I64, Index
from ggbench.backends.cpu.kernel import Kernel, Memory, Units
from ggbench.backends.cpu.pieces import fills_lines, pieces
from ggbench.backends.cpu.quantising import decode

_AHEAD_BYTES = 4096


def get_rows_kernel(kernel: Kernel) -> Units:
    code, node, (table, ids) = kernel.code, kernel.node, kernel.node.sources
    length, step = table.shape[0], table.strides[0]

    def chosen(number: Index) -> Memory:
        """Find the row that an id selects, never outside the table, though ids are checked."""
        stored = code.builder.extract_element((kernel.sources[1] + number).load(1), I32(0))
        row = code.index(code.builder.zext(stored, I64)).at_most(table.shape[1] - 1)
        return kernel.sources[0] + row * table.steps[1]

    width = kernel.target.lanes if step > 1 else kernel.width
    stream = kernel.streams and fills_lines(node.dtype, length, width)
    row_bytes = table.dtype.size_bytes(length)

    def copy_row(source: Memory, coming: Memory, out: Memory) -> None:
        for piece in pieces(kernel, length, width):
            if kernel.streams and step == 1 and row_bytes > 8 * _AHEAD_BYTES:
                piece.prefetch(source, _AHEAD_BYTES // 4)
            elif kernel.streams and step == 1:
                piece.prefetch(coming)
            piece.store(out, piece.load(source, table.dtype, step), node.dtype, stream)

    def decode_row(source: Memory, coming: Memory, out: Memory) -> None:
        dtype = table.dtype
        with code.count(0, length // dtype.block_elements) as block:
            at = block * dtype.block_bytes
            decode(kernel, dtype, source + at, out + block * dtype.block_elements, coming + at)

    write_row = decode_row if table.dtype.is_quantised else copy_row
    with code.count(kernel.begin, kernel.end) as number:
        source = chosen(number)
        coming = chosen((number + -(-_AHEAD_BYTES // row_bytes)).at_most(ids.elements - 1))
        write_row(source, coming, kernel.result + number * length)
    return Units(ids.elements)
