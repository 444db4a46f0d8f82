"""The kinds of values that conformance cases put in the place of an input's ordinary ones."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
from numpy.random import Generator

from ggbench.ops.bounds import wide
from ggbench.ops.declaration import Values
from ggbench.ops.dtypes import Array, DType, bits
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.tensors import Tensor
from ggbench.worker.inputs import blocks_of_size, random_blocks

_SPECIAL = (
    *(0.0, -0.0, np.inf, -np.inf, np.nan, 1.0),
    *(2.0**-24, 2.0**-130, 65504.0, -3.0, 99_999.5, 123_456.7),
)
_STRETCH = 256  # the longest block that a kernel gives one scale
_FARTHEST_POSITION = 1 << 18


def with_values(
    graph: Graph, blocks: Mapping[Tensor, Array], values: Values, seed: int
) -> dict[Tensor, Array]:
    chance = np.random.default_rng(seed)
    chosen = {
        tensor: _KINDS[kind](tensor, blocks[tensor], chance)
        for tensor, kind in _kinds(graph, values)
    }
    return {**blocks, **chosen}


def _kinds(graph: Graph, values: Values) -> Iterator[tuple[Tensor, str]]:
    if isinstance(values, str):
        yield from ((tensor, values) for tensor in graph.variables)
        return
    for node in graph.nodes:
        for operand, source in zip(op_of(node).operands, node.sources, strict=False):
            if operand.name in values:
                yield source.storage, values[operand.name]


def _near(level: float, of: Tensor, ordinary: Array, chance: Generator) -> Array:
    return of.dtype.encoded(level + wide(ordinary))


def _uneven(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Scale each stretch of 32 values differently, so that all their bits are in use."""
    if of.dtype.is_quantised:
        return ordinary
    count = len(ordinary)
    sizes = 2 ** chance.uniform(-2, 0, count // 32 + 1).repeat(32)[:count]
    return of.dtype.encoded(wide(ordinary) * sizes * chance.uniform(0.5, 1, count))


def _special(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Scatter infinities, NaN, zeros and subnormals among the ordinary values."""
    places = chance.integers(len(ordinary), size=len(ordinary) // 8)
    return _special_at(places, of, ordinary.copy(), chance)


def _extreme(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Make every pattern of the upper 16 bits, and the special values."""
    length = min(of.elements, 65536 + len(_SPECIAL) * 3)
    patterns = np.resize(chance.permutation(65536), length)
    if of.dtype is DType.F32:
        patterns = patterns << 16 | chance.integers(65536, size=length)
    block = patterns.astype(bits(ordinary).dtype).view(ordinary.dtype)
    return _special_at(np.arange(length)[-len(_SPECIAL) * 3 :], of, block, chance)


def _special_at(places: Array, of: Tensor, block: Array, chance: Generator) -> Array:
    block[places] = of.dtype.encoded(chance.permutation(np.resize(_SPECIAL, len(places))))
    return block


def _zeros(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Fill every third stretch with zero bytes, as a cache is before its first use."""
    block = ordinary.copy()
    stretch = np.arange(len(block)) * of.dtype.block_elements // _STRETCH
    block[stretch % 3 == 1] = np.zeros(1, block.dtype)
    return block


def _small(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Make values as small as a real model's, whose blocks often have a subnormal scale."""
    if of.dtype.is_quantised:
        return _by_size(of.dtype, 101, chance, share=0.05)
    return of.dtype.encoded(wide(ordinary) / 2**8)


def _large(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Make values as large as a model's outliers. With small weights, their sums still fit f16."""
    return of.dtype.encoded(wide(ordinary) * 2**10)


def _outliers(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Make values in the hundreds, as some of a real model's keys and values are."""
    if of.dtype.is_quantised:
        return blocks_of_size(of.dtype, 101, (32, 256), chance)
    return of.dtype.encoded(wide(ordinary) * 2**6)


def _beyond_f16(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    return of.dtype.encoded(wide(ordinary) * 2**20)


def _any_scale(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Give each stretch of values its own magnitude, and make some stretches zero."""
    if of.dtype.is_quantised:
        return _zeros(of, _by_size(of.dtype, 101, chance, share=1), chance)
    least, most = (-10, 7) if of.dtype is DType.F16 else (-30, 14)
    exponents = chance.integers(least, most + 1, len(ordinary) // _STRETCH + 1)
    scaled = np.ldexp(wide(ordinary), exponents.repeat(_STRETCH)[: len(ordinary)])
    return _zeros(of, of.dtype.encoded(scaled), chance)


def _by_size(dtype: DType, count: int, chance: Generator, share: float) -> Array:
    """Random blocks from the smallest `share` of those whose values f16 can hold."""
    drawn = random_blocks(dtype, 32 * count, chance)
    peaks = abs(wide(drawn)).max(axis=1)
    held = np.flatnonzero((peaks >= 2**-24) & (peaks < 2**15))
    smallest = held[peaks[held] <= np.quantile(peaks[held], share)]
    blocks: Array = drawn[chance.choice(smallest, count)]
    return blocks


def _short_of_a_level(of: Tensor, exact: Array, chance: Generator) -> Array:
    """Shrink exact activations a little: rounding restores them, but truncating loses a level."""
    is_peak = np.arange(len(exact)) % 16 == 0
    return of.dtype.encoded(wide(exact) * np.where(is_peak, 1, 1 - 2**-14))


def _peaks(of: Tensor, exact: Array, chance: Generator) -> Array:
    """Give every activation the highest level, which overflows a sum that is too narrow."""
    return np.full_like(exact, abs(exact).max())


def _far(of: Tensor, ordinary: Array, chance: Generator) -> Array:
    """Draw positions of a long context, with negative ones as when a cache is shifted."""
    positions = chance.integers(-_FARTHEST_POSITION, _FARTHEST_POSITION, of.elements)
    positions[:2] = 0, -1
    return of.dtype.encoded(positions)


def _any_mask(of: Tensor, causal: Array, chance: Generator) -> Array:
    """Make a mask whose rows see windows with holes, as for sliding layers or several sequences.

    Its biases are whole numbers, which bf16 holds too. In some rows all are far below zero.
    """
    length, rows = of.shape[0], of.elements // of.shape[0]
    column, row = np.arange(length), np.arange(rows)[:, None]
    first = chance.integers(length // 4, length // 2, (rows, 1)) * (row % 3 != 2)
    last = chance.integers(length // 2, length, (rows, 1))
    seen = (first <= column) & (column <= last) & (chance.random((rows, length)) < 0.7)
    biases = chance.integers(-3, 3, (rows, length)) - 128 * (row % 4 == 1)
    return of.dtype.encoded(np.where(seen | (column == last), biases, -np.inf).ravel())


_KINDS: dict[str, Callable[[Tensor, Array, Generator], Array]] = {
    "ordinary": lambda of, ordinary, chance: ordinary,
    **{f"near {level}": partial(_near, level) for level in (100, 500, -500)},
    "uneven": _uneven,
    "special": _special,
    "extreme": _extreme,
    "zeros": _zeros,
    "small": _small,
    "large": _large,
    "outliers": _outliers,
    "beyond f16": _beyond_f16,
    "any scale": _any_scale,
    "short of a level": _short_of_a_level,
    "peaks": _peaks,
    "far": _far,
    "any mask": _any_mask,
}
