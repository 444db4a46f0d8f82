"""The kernel for a 1-D pool of rows too short to fill vectors. The unit of work is a row.

Several rows are loaded at once, and one shuffle gives a tap of all their windows.
"""

from functools import reduce

from llvmlite import ir

from ggbench.backends.cpu.code import Index, Value, resized, shuffle
from ggbench.backends.cpu.kernel import Kernel, Units, padded_length
from ggbench.backends.cpu.pieces import Piece
from ggbench.backends.cpu.pool_arithmetic import Pooler
from ggbench.backends.cpu.target import CACHE_LINE_BYTES
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.tensors import Tensor

_MAX_WIDTH, _MAX_TAPS = 24, 8  # beyond these the usual kernel is as quick
_MAX_LANES = 32
_ALIGNED_ROWS = CACHE_LINE_BYTES // 4  # so many rows of f32 fill whole lines
_BATCH_RESULTS, _AHEAD_BYTES = 256, 2048


def has_short_rows(op: Pool, x: Tensor) -> bool:
    is_short = max(x.shape[0], op.columns.outputs(x.shape[0])) <= _MAX_WIDTH
    return op.is_1d and x.is_contiguous and is_short and op.columns.kernel <= _MAX_TAPS


def short_pool_kernel(kernel: Kernel, op: Pool) -> Units:
    code, width, outputs = kernel.code, kernel.node.sources[0].shape[0], kernel.node.shape[0]
    together = _MAX_LANES // padded_length(max(width, outputs))
    batch = _ALIGNED_ROWS * max(2, _BATCH_RESULTS // (_ALIGNED_ROWS * outputs))
    with kernel.staged(outputs, batch, margin=_MAX_LANES) as (result, first, stop):
        cursor = code.variable(first)
        for rows in sorted({together, 1}, reverse=True):
            with code.advance(cursor, stop, rows) as row:
                pooled = _pooled(kernel, op, row, rows)
                (result + row * outputs).store(pooled)  # the next rows overwrite its spare lanes
    return Units(kernel.node.elements // outputs, granule=_ALIGNED_ROWS)


def _pooled(kernel: Kernel, op: Pool, first_row: Index, rows: int) -> Value:
    code, pooler, window = kernel.code, Pooler(kernel), op.columns
    width, outputs = kernel.node.sources[0].shape[0], kernel.node.shape[0]
    piece = Piece(kernel, first_row * width, rows * width)
    if kernel.streams:
        piece.sweep(kernel.sources[0], _AHEAD_BYTES)
    loaded = (kernel.sources[0] + piece.column).load(piece.count)
    values = pooler.widen(resized(code, loaded, piece.lanes))
    # The lanes that each window takes from `values`. Padding takes the lane after them.
    padding, windows = piece.lanes, []
    for lane in range(padded_length(rows * outputs)):
        row, output = divmod(lane, outputs)
        left = output * window.stride - window.padding
        columns = range(left, left + window.kernel)
        real = range(width if row < rows else 0)
        windows.append([row * width + c if c in real else padding for c in columns])
    start = piece.arithmetic.constant(op.start)
    taps = [shuffle(code, values, start, lanes) for lanes in zip(*windows, strict=True)]
    counts = [max(1.0, float(window.kernel - lanes.count(padding))) for lanes in windows]
    return pooler.finish(reduce(pooler.combine, taps), ir.Constant(taps[0].type, counts))
