"""The kernel for rope. The unit of work is one head. A token's heads share their angles."""

import numpy as np

from ggbench.backends.cpu.code import Index, Value, shuffle
from ggbench.backends.cpu.kernel import Kernel, Memory, Units
from ggbench.backends.cpu.pieces import Piece, fills_lines, pieces, row_start
from ggbench.ops.approximations import cosine_and_sine
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.dtypes import DType
from ggbench.ops.formula import call, operand

_AHEAD_BYTES = 2048
_ANGLE = call("int_to_float", operand(0)) * operand(1)
_TURNED = call("fma", operand(0), operand(2), operand(1) * operand(3))


def rope_kernel(kernel: Kernel) -> Units:
    return _HeadWalker(kernel).generate()


class _HeadWalker:
    """Rotates heads: each element times a cosine, plus its partner times a signed sine."""

    def __init__(self, kernel: Kernel) -> None:
        assert isinstance(kernel.node.op, Rope)
        self.kernel, self.code, self.op = kernel, kernel.code, kernel.node.op
        self.x, self.is_neox = kernel.node.sources[0], self.op.mode == "neox"
        self.width = kernel.target.lanes if self.x.strides[0] > 1 else kernel.width
        self.span = self.op.half if self.is_neox else self.op.n_dims  # of the tables
        self.cosines, self.sines = (kernel.scratch(self.span, 4) for _ in range(2))
        lengths = self.x.shape[0], self.span, self.width
        self.streams = kernel.streams and fills_lines(self.x.dtype, *lengths)

    def generate(self) -> Units:
        kernel, (length, heads, tokens, _) = self.kernel, self.x.shape
        with self.code.count(kernel.begin // heads, (kernel.end - 1) // heads + 1) as token:
            self._fill_tables(kernel.sources[1] + token % tokens)
            first, stop = token * heads, (token + 1) * heads
            with self.code.count(first.at_least(kernel.begin), stop.at_most(kernel.end)) as head:
                self._head(head)
        return Units(self.x.elements // length)

    def _fill_tables(self, position: Memory) -> None:
        each = self.op.frequencies()
        signed = each if self.is_neox else np.stack([-each, each], axis=1).ravel()
        frequencies = self.kernel.table(DType.F32.encoded(signed))
        for piece in pieces(self.kernel, self.span):
            factors = piece.load(position, stride=0), self._ordered(piece).load(frequencies)
            cosine, sine = piece.arithmetic.evaluate(cosine_and_sine(_ANGLE), factors)
            piece.store(self.cosines, cosine)
            piece.store(self.sines, sine)

    def _ordered(self, piece: Piece) -> Piece:
        """Order the lanes to suit x. The tables are stored in that order."""
        return piece.ordered_for(self.x.dtype, self.x.strides[0])

    def _head(self, head: Index) -> None:
        x, op, step = self.x, self.op, self.x.strides[0]
        ahead = -(-_AHEAD_BYTES // x.dtype.size_bytes(x.shape[0]))
        source, coming = (
            self.kernel.sources[0] + row_start(x, x.shape, head + n) for n in (0, ahead)
        )
        result = self.kernel.result + head * x.shape[0]

        def load(piece: Piece, start: int) -> Value:
            return self._ordered(piece).load(source + start * step, x.dtype, step)

        for start in (*range(0, op.n_dims, self.span), op.n_dims):
            turns = start < op.n_dims
            for piece in pieces(
                self.kernel, self.span if turns else x.shape[0] - start, self.width
            ):
                if self.kernel.streams and step == 1:
                    piece.sweep(coming + start)
                value = load(piece, start)
                if turns:
                    if self.is_neox:
                        partner = load(piece, op.half - start)
                        partner = partner if start else self.code.builder.fneg(partner)
                    else:
                        apart = piece.lanes // 2 if self._ordered(piece).in_pairs else 1
                        swapped = [lane ^ apart for lane in range(piece.lanes)]
                        partner = shuffle(self.code, value, value, swapped)
                    operands = value, partner, piece.load(self.cosines), piece.load(self.sines)
                    (value,) = piece.arithmetic.evaluate([_TURNED], operands)
                self._ordered(piece).store(result + start, value, x.dtype, self.streams)
