"""The kernel for timestep embeddings. The unit of work is one timestep's row."""

import math

from ggbench.backends.cpu.code import Index
from ggbench.backends.cpu.kernel import Kernel, Memory, Units
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.approximations import cosine_and_sine
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.dtypes import DType
from ggbench.ops.formula import operand

_LINE = CACHE_LINE_BYTES // 4
_MAX_STAGED_BYTES = 64 << 10  # it lives on a thread's stack


def embedding_kernel(kernel: Kernel) -> Units:
    dim, timesteps, _, _ = kernel.node.shape
    batch = _LINE // math.gcd(dim, _LINE)  # rows that fill whole lines
    aligned = dim % (2 * _LINE) == 0
    if kernel.streams and not aligned and 4 * dim * batch <= _MAX_STAGED_BYTES:
        with kernel.staged(dim, batch) as (result, first, stop):
            _rows(kernel, result, first, stop, stream=False)
    else:
        _rows(kernel, kernel.result, kernel.begin, kernel.end, kernel.streams and aligned)
    return Units(timesteps, granule=batch)


def _rows(kernel: Kernel, result: Memory, first: Index, stop: Index, stream: bool) -> None:
    code, op = kernel.code, kernel.node.op
    assert isinstance(op, TimestepEmbedding)
    with code.count(first, stop) as timestep:
        row = result + timestep * op.dim
        if op.half:
            frequencies = kernel.table(DType.F32.encoded(op.frequencies()))
            lanes = min(max(_LINE, 2 * kernel.target.lanes), 1 << op.half.bit_length() - 1)
            arithmetic = kernel.arithmetic(lanes)
            t = (kernel.sources[0] + timestep).gather([0] * lanes)
            with code.cover(code.index(0), code.index(op.half), lanes) as column:
                factors = [
                    arithmetic.widen(x, DType.F32) for x in (t, (frequencies + column).load(lanes))
                ]
                values = arithmetic.evaluate(cosine_and_sine(operand(0) * operand(1)), factors)
                for start, value in zip((0, op.half), values, strict=True):
                    destination = row + (column + start)
                    (destination.stream if stream else destination.store)(value)
        if op.dim % 2:
            (row + (op.dim - 1)).store(kernel.arithmetic(1).constant(0))
