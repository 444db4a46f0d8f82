"""Walks rows of a known length in vectors. What is left over is one vector, padded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggbench.backends.cpu.arithmetic import Arithmetic
from ggbench.backends.cpu.code import Index, Value, resized
from ggbench.backends.cpu.kernel import Kernel, Memory, padded_length
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.dtypes import DType
from ggbench.ops.tensors import Shape, Tensor

_MOST_MASKED_LANES = 32  # a longer vector would compute too many lanes for nothing


@dataclass(frozen=True)
class Piece:
    """`count` neighbouring elements of a row."""

    kernel: Kernel
    column: Index
    count: int
    in_pairs: bool = False  # the lanes hold the even elements, and then the odd ones

    @property
    def lanes(self) -> int:
        return padded_length(self.count)

    @property
    def arithmetic(self) -> Arithmetic:
        return self.kernel.arithmetic(self.lanes)

    @property
    def _is_masked(self) -> bool:
        """Without a mask, 7 elements would take three loads: of 4, of 2 and of 1."""
        is_short_and_padded = self.count < self.lanes <= _MOST_MASKED_LANES
        return is_short_and_padded and self.kernel.target.has("avx512bw")

    def ordered_for(self, dtype: DType, stride: int) -> "Piece":
        """Give the piece the order of lanes that is quickest for a row of that kind."""
        is_plain = self.count == self.kernel.width and stride == 1
        return replace(self, in_pairs=is_plain and dtype is DType.BF16)

    def split(self, width: int) -> list["Piece"]:
        assert not self.in_pairs
        starts = range(0, self.count, width)
        return [Piece(self.kernel, self.column + at, min(width, self.count - at)) for at in starts]

    def load(self, row: Memory, dtype: DType = DType.F32, stride: int = 1) -> Value:
        start, order = row + self.column * stride, list(range(self.count))
        if self.in_pairs and dtype is DType.BF16 and stride == 1:
            return self.arithmetic.widen_pairs(start.load(self.count))
        if self._is_masked and stride == 1:
            return self.arithmetic.widen(start.load_padded(self.count), dtype)
        if self.in_pairs:
            order = order[::2] + order[1::2]
        stored = start.gather([n * stride for n in order])
        return self.arithmetic.widen(resized(self.kernel.code, stored, self.lanes), dtype)

    def store(
        self, row: Memory, value: Value, dtype: DType = DType.F32, stream: bool = False
    ) -> None:
        if self._is_masked and not stream:
            (row + self.column).store_first(self.arithmetic.narrow(value, dtype), self.count)
            return
        if self.in_pairs:
            assert dtype is DType.BF16
            stored = self.arithmetic.narrow_pairs(value)
        else:
            stored = resized(self.kernel.code, self.arithmetic.narrow(value, dtype), self.count)
        ((row + self.column).stream if stream else (row + self.column).store)(stored)

    def prefetch(self, row: Memory, ahead_bytes: int = 0) -> None:
        for line in range(0, self.count * row.itemsize, CACHE_LINE_BYTES):
            (row + self.column).prefetch(ahead_bytes + line)

    def sweep(self, row: Memory, ahead_bytes: int = 0, level: int = 2) -> None:
        (row + self.column).sweep(self.count * row.itemsize, ahead_bytes, level)


def pieces(kernel: Kernel, length: int, width: int | None = None) -> Iterator[Piece]:
    """Yield a row's pieces. The caller's body is emitted in a loop, and again for the rest."""
    code, width = kernel.code, width or kernel.width
    whole = length - length % width
    if whole == width:
        yield Piece(kernel, code.index(0), width)
    elif whole:
        with code.advance(code.variable(0), whole, width) as column:
            yield Piece(kernel, column, width)
    if length > whole:
        yield Piece(kernel, code.index(whole), length - whole)


def row_start(tensor: Tensor, within: Shape, row: Index) -> Index:
    """The offset at which `row` starts in `tensor`, tiled to the shape `within`."""
    if tensor.shape[1:] == within[1:] and tensor.is_contiguous:
        return row * tensor.shape[0]
    offset = row * 0
    for length, stride, whole in zip(tensor.shape[1:], tensor.strides[1:], within[1:], strict=True):
        offset, row = offset + row % length * stride, row // whole
    return offset


def fills_lines(dtype: DType, *lengths: int) -> bool:
    return all(dtype.size_bytes(length) % CACHE_LINE_BYTES == 0 for length in lengths)
