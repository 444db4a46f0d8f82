"""The kernel for get-rows. The unit of work is one fetched row."""

from collections.abc import Iterator

from ggbench.backends.cpu.code import I32, I64, Index
from ggbench.backends.cpu.kernel import MIN_STREAMED_ROW_BYTES, Kernel, Memory, Units
from ggbench.backends.cpu.pieces import Piece, fills_lines, pieces
from ggbench.backends.cpu.quantising import decode
from ggbench.backends.cpu.target import CACHE_LINE_BYTES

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
    is_aligned = fills_lines(node.dtype, length, width)
    is_long = node.dtype.size_bytes(length) >= MIN_STREAMED_ROW_BYTES
    stream = kernel.streams and (is_aligned or is_long)
    row_bytes = table.dtype.size_bytes(length)

    def copy_row(source: Memory, coming: Memory, number: Index) -> None:
        out = kernel.result + number * length
        in_lines = stream and not is_aligned
        for piece in _in_lines(kernel, number) if in_lines else pieces(kernel, length, width):
            if kernel.streams and step == 1 and row_bytes > 8 * _AHEAD_BYTES:
                piece.prefetch(source, _AHEAD_BYTES // 4)
            elif kernel.streams and step == 1:
                piece.prefetch(coming)
            piece.store(
                out,
                piece.load(source, table.dtype, step),
                node.dtype,
                stream and fills_lines(node.dtype, piece.count),
            )

    def decode_row(source: Memory, coming: Memory, number: Index) -> None:
        dtype, out = table.dtype, kernel.result + number * length
        with code.count(0, length // dtype.block_elements) as block:
            at = block * dtype.block_bytes
            decode(kernel, dtype, source + at, out + block * dtype.block_elements, coming + at)

    write_row = decode_row if table.dtype.is_quantised else copy_row
    with code.count(kernel.begin, kernel.end) as number:
        source = chosen(number)
        coming = chosen((number + -(-_AHEAD_BYTES // row_bytes)).at_most(ids.elements - 1))
        write_row(source, coming, number)
    return Units(ids.elements)


def _in_lines(kernel: Kernel, row: Index) -> Iterator[Piece]:
    """Yield the pieces of a result's row that starts within a line. The long ones are aligned."""
    length, line = kernel.node.shape[0], CACHE_LINE_BYTES // kernel.node.dtype.itemsize
    head, cursor = (row * length).rounded_up(line) - row * length, kernel.code.variable(0)
    for until, count in ((head, 4), (head, 1), (length, line), (length, 4), (length, 1)):
        with kernel.code.advance(cursor, until, count) as column:
            yield Piece(kernel, column, count)
