"""Which blocks of a result the reference is asked about. Each comes as indexes and their values."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ggbench.backends.protocol import Program
from ggbench.ops.dtypes import Array, bits
from ggbench.ops.graph import op_of
from ggbench.ops.repetition import Repetition
from ggbench.ops.tensors import Tensor

Pieces: TypeAlias = Iterator[tuple[Array, Array]]

MOST_POISONED = 4096  # of one result, that are looked into
_SEEDED_WINDOWS = 32
_SCAN_BLOCKS = 1 << 22
_CACHED_BLOCKS = 1 << 18
_PROBE_SPACING = 1021  # prime, so that the probes drift through every lane and column
_PROBES_PER_ROW = 8  # one could be right by chance, as a relu's zero is


def everything(program: Program, tensor: Tensor, window: int) -> Pieces:
    return _windows(program, tensor, range(0, tensor.blocks, window), window)


def first_periods(program: Program, tensor: Tensor, repetition: Repetition, window: int) -> Pieces:
    for starts, heads in _heads(program, tensor, repetition):
        yield from _in_windows(
            (starts + np.arange(repetition.period)).ravel(), heads.ravel(), window
        )


def unlike_first_periods(
    program: Program, tensor: Tensor, repetition: Repetition, window: int
) -> Pieces:
    """The blocks that do not repeat the first period of their span, bit for bit."""
    period, span = repetition.period, repetition.span
    width = min(span, max(1, _CACHED_BLOCKS // period) * period)
    for starts, heads in _heads(program, tensor, repetition):
        repeated = np.tile(heads, -(-width // period))[:, :width]
        as_bytes = repeated.tobytes()
        for column in range(0, span, width):
            columns = min(width, span - column)
            # Several spans come together only if each is taken whole.
            actual = program.read(tensor, int(starts[0, 0]) + column, len(starts) * columns)
            if not _begins_with(as_bytes, actual):
                unlike = np.flatnonzero(bits(actual) != bits(repeated[:, :columns].ravel()))
                yield from _in_windows(starts[0, 0] + column + unlike, actual[unlike], window)


def unlike_block(program: Program, tensor: Tensor, block: Array) -> Pieces:
    """Yield the places where an input differs from its repeated `block`, with their values."""
    repeated = np.tile(block, max(1, min(tensor.blocks, _CACHED_BLOCKS) // len(block)))
    as_bytes = repeated.tobytes()
    for start in range(0, tensor.blocks, len(repeated)):
        actual = program.read(tensor, start, min(len(repeated), tensor.blocks - start))
        if not _begins_with(as_bytes, actual):
            unlike = np.flatnonzero(bits(actual) != bits(repeated[: len(actual)]))
            yield start + unlike, actual[unlike]


def sample(
    program: Program,
    tensor: Tensor,
    window: int,
    seed: Sequence[int],
    poison: Array,
    rows_collapse: bool,
) -> Pieces:
    """Yield a sample of a tensor: both ends, seeded windows, any poison, and probes.

    The probes meet every row. In place they are also what finds a stretch left unwritten.
    """
    count, block = tensor.blocks, tensor.dtype.block_elements
    last = max(0, count - window)
    seeded = np.random.default_rng(seed).integers(0, last + 1, _SEEDED_WINDOWS)
    if tensor.op and op_of(tensor).verified_by == "row":
        seeded -= seeded % tensor.shape[0]
    yield from _windows(program, tensor, [0, last, *seeded.tolist()], window)
    row = next((length for length in tensor.shape if length > 1 or rows_collapse), 1) // block
    spacing = min(_PROBE_SPACING, max(1, row - 1))  # not `row`, or all would lie in one column
    run = np.arange(min(spacing, -(-_PROBES_PER_ROW * spacing // (row * block))))
    scan = _SCAN_BLOCKS // block
    for start in range(0, count, scan):
        chunk = program.read(tensor, start, min(scan, count - start))
        chosen = (np.arange(-start % spacing, len(chunk), spacing)[:, None] + run).ravel()
        chosen = chosen[chosen < len(chunk)]
        # The maximum is quicker than a search, and only NaNs reach the poison.
        if block > 1 or bits(chunk).max() >= poison:
            chosen = np.append(np.flatnonzero(bits(chunk) == poison)[:MOST_POISONED], chosen)
        yield from _in_windows(start + chosen, chunk[chosen], window)


def _begins_with(expected: bytes, actual: Array) -> bool:
    """Compare bit for bit. That is nearly twice as fast as in NumPy."""
    return expected.startswith(actual.view("u1").data)


def _heads(program: Program, tensor: Tensor, repetition: Repetition) -> Pieces:
    """Yield a few spans at a time: a column of their starts, and each one's first period."""
    period, span = repetition.period, repetition.span
    together = max(1, _CACHED_BLOCKS // span)
    for first in range(0, tensor.blocks, together * span):
        starts = np.arange(first, min(first + together * span, tensor.blocks), span)
        read = program.read(tensor, first, len(starts) * span if together > 1 else period)
        yield starts[:, None], read.reshape(len(starts), -1)[:, :period]


def _windows(program: Program, tensor: Tensor, starts: Sequence[int], window: int) -> Pieces:
    for start in starts:
        stop = min(start + window, tensor.blocks)
        yield np.arange(start, stop), program.read(tensor, start, stop - start)


def _in_windows(indexes: Array, values: Array, window: int) -> Pieces:
    for first in range(0, len(indexes), window):
        yield indexes[first : first + window], values[first : first + window]
