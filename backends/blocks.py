"""Where the bits of a quantised block lie. The CPU's and the card's generators both read this.

A weight is  scale · its run's scale · (level - zero)  -  minimum · its run's minimum.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ggbench.ops.dtypes import DType

RUN = 16  # neighbouring weights, whose levels lie in neighbouring bytes
GROUP = 2 * RUN  # activations that share a scale


class Bits(NamedTuple):
    """`width` bits of a byte, from `shift` on. They are a number's bits from `place` on."""

    byte: int
    shift: int = 0
    width: int = 8  # a whole byte is signed, and less is not
    place: int = 0

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1


Field: TypeAlias = tuple[Bits, ...]


@dataclass(frozen=True)
class WeightRun:
    level: Field  # of its first weight
    scale: Field = ()
    minimum: Field = ()


@dataclass(frozen=True)
class BlockFormat:
    runs: list[WeightRun]
    scale_byte: int = 0  # of an f16
    minimum_byte: int | None = None  # likewise
    zero: int = 0
    # Quantising gives this level, less the zero, to the largest magnitude. If it is negative, it
    # gives it to that very value, whatever its sign.
    peak: int = 0

    @property
    def level_bits(self) -> int:
        return sum(bits.width for bits in self.runs[0].level)

    @property
    def runs_per_scale(self) -> int:
        """How many of a group's runs share one scale."""
        return 2 if self.runs[0].scale == self.runs[1].scale else 1


def _q4_k_run(number: int) -> WeightRun:
    """Twelve bytes hold the eight groups' scales and minimums, of six bits each."""
    group, half = divmod(number, 2)
    level = (Bits(16 + group // 2 * GROUP + half * RUN, group % 2 * 4, 4),)
    if group < 4:
        return WeightRun(level, (Bits(4 + group, 0, 6),), (Bits(8 + group, 0, 6),))
    scale = Bits(8 + group, 0, 4), Bits(group, 6, 2, 4)
    return WeightRun(level, scale, (Bits(8 + group, 4, 4), Bits(4 + group, 6, 2, 4)))


def _q6_k_run(number: int) -> WeightRun:
    half, group, within = number // 8, number // 2 % 4, number % 2 * RUN
    low = Bits(64 * half + group % 2 * GROUP + within, group // 2 * 4, 4)
    high = Bits(128 + half * GROUP + within, 2 * group, 2, 4)
    return WeightRun((low, high), (Bits(192 + number),))


FORMATS = {
    DType.Q8_0: BlockFormat([WeightRun((Bits(2 + n * RUN),)) for n in range(2)], peak=127),
    DType.Q4_0: BlockFormat([WeightRun((Bits(2, 4 * n, 4),)) for n in range(2)], zero=8, peak=-8),
    DType.Q4_K: BlockFormat([*map(_q4_k_run, range(16))], minimum_byte=2),
    DType.Q6_K: BlockFormat([*map(_q6_k_run, range(16))], scale_byte=208, zero=32),
}
