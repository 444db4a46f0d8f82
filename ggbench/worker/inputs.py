"""Input values: for each input one seeded block, repeated to its length."""

import functools
import itertools
import random
from collections.abc import Mapping, Sequence

import numpy as np

from ggbench.ops.bounds import wide
from ggbench.ops.declaration import Pattern, ValueRange
from ggbench.ops.dtypes import Array, DType, Kind
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.reference import Reference
from ggbench.ops.repetition import prime_from
from ggbench.ops.tensors import Tensor

Ranges = dict[Tensor, ValueRange | Pattern]

# Primes, so that no stride, tile or 32-bit wrap lands a wrong index on the right value.
_BLOCK_LENGTHS = (65521, 65519, 65497, 65479, 65449, 65447, 65437, 65423)
# Apart from each other and from zero, so that sums, differences and quotients stay normal.
_ALTERNATING = ValueRange(2, 4, signed=True), ValueRange(0.5, 1.5, signed=True)
_LONE = ValueRange(0.125, 4, signed=True)
_ALTERNATIVES = [
    ValueRange(sign * low, sign * high)
    for low, high in ((0.125, 4), (2, 4), (0.5, 1.5), (0.1, 0.4), (16, 32), (200, 400))
    for sign in (1, -1)
]
_SPANS_PER_BLOCK, _MAX_BLOCK_LENGTH, _PIECE = 16, 1 << 25, 1 << 16
_FEWEST_BLOCKS = 500
_ORDINARY_PEAKS = 0.25, 4
_SEARCH_STEPS = 400
_SEARCH_EVALUATIONS = 10_000  # of one node, so that long graphs do not search for minutes
_SEARCH_LENGTH = 2039


def input_blocks(
    graph: Graph,
    seed: int,
    fill: Sequence[float] | None,
    periods: Mapping[Tensor, int] | None = None,
) -> dict[Tensor, Array]:
    """Make each input's repeating block. `periods` gives some blocks' lengths, in elements."""
    has_domain = any(isinstance(node.op, Elementwise) for node in graph.nodes)
    ranges = _ranges_in_domain(graph) if has_domain and not fill else usual_ranges(graph)
    blocks = _blocks(graph, ranges, seed, periods or {})
    for tensor, value in zip(graph.variables, itertools.cycle(fill or ())):
        blocks[tensor] = tensor.dtype.encoded(np.full(len(blocks[tensor]), value))
    return blocks


def _blocks(
    graph: Graph, ranges: Ranges, seed: int, periods: Mapping[Tensor, int]
) -> dict[Tensor, Array]:
    blocks = {}
    for position, tensor in enumerate(graph.inputs):
        drawn, chance = ranges.get(tensor), np.random.default_rng([seed, position])
        period = periods.get(tensor)
        length = min(period or _block_length(position, drawn), tensor.elements)
        if tensor.dtype.is_quantised:
            ordinary = ordinary_blocks(tensor.dtype, seed)
            count = -(-length // tensor.dtype.block_elements)
            if period:
                blocks[tensor] = ordinary[chance.integers(len(ordinary), size=count)]
            else:
                blocks[tensor] = ordinary[chance.permutation(len(ordinary))[: tensor.blocks]]
            continue
        if drawn is None:
            values = np.full(length, tensor.constant)
        elif isinstance(drawn, Pattern):
            pieces = (np.arange(at, min(at + _PIECE, length)) for at in range(0, length, _PIECE))
            values = np.concatenate([tensor.dtype.encoded(drawn.values(p, chance)) for p in pieces])
        elif tensor.dtype.kind is Kind.INTEGER:
            values = _distinct(drawn, tensor.elements, chance)
            values = np.resize(values, period) if period else values
        else:
            values = drawn.low + (drawn.high - drawn.low) * chance.random(length)
            values *= chance.choice([-1, 1], length) if drawn.signed else 1
        blocks[tensor] = tensor.dtype.encoded(values)
    return blocks


def _block_length(position: int, drawn: ValueRange | Pattern | None) -> int:
    usual = _BLOCK_LENGTHS[position % len(_BLOCK_LENGTHS)]
    if isinstance(drawn, Pattern) and drawn.granule > 1:
        return prime_from(usual // drawn.granule) * drawn.granule
    if not isinstance(drawn, Pattern) or _SPANS_PER_BLOCK * drawn.span <= usual:
        return usual
    return prime_from(min(_SPANS_PER_BLOCK * drawn.span, _MAX_BLOCK_LENGTH))


@functools.lru_cache(maxsize=len(DType))
def ordinary_blocks(dtype: DType, seed: int) -> Array:
    """Random bytes that decode to values of ordinary size. They use every code of the format."""
    count = prime_from(max(_FEWEST_BLOCKS, _BLOCK_LENGTHS[0] // dtype.block_elements))
    return blocks_of_size(dtype, count, _ORDINARY_PEAKS, np.random.default_rng(seed))


def blocks_of_size(
    dtype: DType, count: int, peaks_between: tuple[float, float], chance: np.random.Generator
) -> Array:
    (low, high), found = peaks_between, np.empty(0, dtype.numpy)
    while len(found) < count:
        drawn = random_blocks(dtype, count, chance)
        peaks = abs(wide(drawn)).max(axis=1)
        found = np.concatenate([found, drawn[(low <= peaks) & (peaks <= high)]])
    return found[:count]


def random_blocks(dtype: DType, count: int, chance: np.random.Generator) -> Array:
    drawn = chance.integers(256, size=(count, dtype.block_bytes), dtype=np.uint8)
    if dtype is DType.NVFP4:  # its four scales have no sign, and backends differ on that bit
        drawn[:, :4] &= 0x7F
    return drawn.ravel().view(dtype.numpy)


def _distinct(span: ValueRange, count: int, chance: np.random.Generator) -> Array:
    """Draw ids that repeat only when all are taken, so that the bytes they select are known."""
    choices = int(span.high - span.low)
    return int(span.low) + chance.choice(choices, min(choices, count), replace=False)


def usual_ranges(graph: Graph) -> Ranges:
    variables = graph.variables
    usual = [_LONE] if len(variables) == 1 else _ALTERNATING
    best: Ranges = {
        tensor: usual[position % len(usual)] for position, tensor in enumerate(variables)
    }
    for node in graph.nodes:
        for operand, source in zip(op_of(node).operands, node.sources, strict=False):
            if (
                source.storage.op is None
                and source.constant is None
                and (wanted := operand.draw(node))
            ):
                earlier = best.get(source.storage)
                if source.dtype.kind is Kind.INTEGER and isinstance(earlier, ValueRange):
                    assert isinstance(wanted, ValueRange)  # ids must lie in each of their tables
                    wanted = min(earlier, wanted, key=lambda span: span.high)
                if operand.is_data or source.storage not in variables:
                    best[source.storage] = wanted
    return best


def _ranges_in_domain(graph: Graph) -> Ranges:
    """Start from the usual ranges, and change them for as long as a step leaves its domain."""
    best, variables = usual_ranges(graph), graph.variables
    least, chance = _share_out_of_domain(graph, best), random.Random(0)
    evaluations = len(graph.nodes) * max(1, graph.longest_reduction // _SEARCH_LENGTH)
    for step in range(min(_SEARCH_STEPS, _SEARCH_EVALUATIONS // evaluations)):
        if least == 0:
            break
        if step < len(_ALTERNATIVES):
            tried = best | dict.fromkeys(variables, _ALTERNATIVES[step])
        else:
            changed = chance.choices(variables, k=chance.randint(1, 2))
            tried = best | {tensor: chance.choice(_ALTERNATIVES) for tensor in changed}
        if (share := _share_out_of_domain(graph, tried)) < least:
            best, least = tried, share
    return best


def _share_out_of_domain(graph: Graph, ranges: Ranges) -> float:
    """Sum, over the nodes, the share of values that leave their domain.

    Subnormals count for little, because cancellation makes some anywhere.
    """
    short = dict.fromkeys(graph.variables, _SEARCH_LENGTH)
    reference, total = Reference(_blocks(graph, ranges, 0, short)), 0.0
    samples: dict[int, Array] = {}
    for node in (node for node in graph.nodes if isinstance(node.op, Elementwise)):
        indexes = samples.setdefault(node.elements, np.arange(min(node.elements, _SEARCH_LENGTH)))
        magnitudes = np.abs(wide(reference.at(node, indexes).value))
        smallest_normal = 2**-14 if node.dtype is DType.F16 else 2**-126
        subnormal = ((magnitudes > 0) & (magnitudes < smallest_normal)).mean()
        total += (~np.isfinite(magnitudes)).mean() + max(0, subnormal - 0.01) / 10
    return total
