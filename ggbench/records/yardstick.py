"""A run's yardstick, and how much of a difference between two runs may be the machine's.

`scripts/drift_study.py` tests these rules on real runs.
"""

import math
import statistics
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ggbench.records.case import Length, Positive

USUAL_DRIFT = 0.1
_LEAST_DRIFT = 0.03
_SENSITIVITY = 2  # a kernel may feel a change in the machine twice as much as the yardstick does
_FEWEST_READINGS_TO_NARROW = 3
_BUSY_BEYOND = 1 / 3  # of the time spent waiting for a core
_ANY_DRIFT = 1000  # threads that spin for one that has no core can lose almost any time


class Reading(Struct):
    """The times of a small piece of fixed work, which tell how fast the machine was just then."""

    memory_s: Positive
    arithmetic_s: Positive
    waiting_s: Annotated[float, Meta(ge=0)]  # the part of `arithmetic_s` spent without a core


class Yardstick(Struct):
    threads: Length
    readings: Annotated[list[Reading], Meta(min_length=1)]
    others_ran: bool = False  # other programs wanted the cores, both before the run and after it

    @property
    def was_busy(self) -> bool:
        """Whether other work took the cores for most of the run."""
        shares = (each.waiting_s / each.arithmetic_s for each in self.readings)
        return self.others_ran or statistics.median_low(shares) > _BUSY_BEYOND

    @property
    def times_s(self) -> tuple[float, float]:
        return (
            statistics.median(each.memory_s for each in self.readings),
            statistics.median(each.arithmetic_s for each in self.readings),
        )


class Drift(Struct, frozen=True):
    """How much slower, and how much faster, the machine alone may make a run. 0.1 is 10%."""

    slower: float
    faster: float
    source: Literal["given", "assumed", "yardstick", "busy"]
    memory_ratio: float | None = None  # the yardstick's time in this run over that in the baseline
    arithmetic_ratio: float | None = None


ASSUMED_DRIFT = Drift(USUAL_DRIFT, USUAL_DRIFT, "assumed")


def was_busy(yardstick: Yardstick | None) -> bool:
    return yardstick is not None and yardstick.was_busy


def time_ratios(baseline: Yardstick | None, other: Yardstick | None) -> list[float]:
    """The ratios for memory and for arithmetic, or none if the two did not do the same work."""
    if not (baseline and other and baseline.threads == other.threads):
        return []
    return [ours / theirs for theirs, ours in zip(baseline.times_s, other.times_s, strict=True)]


def drift_between(baseline: Yardstick | None, other: Yardstick | None) -> Drift:
    ratios = time_ratios(baseline, other)
    if was_busy(baseline) or was_busy(other):
        slower, faster = (_ANY_DRIFT if was_busy(one) else USUAL_DRIFT for one in (other, baseline))
        return Drift(slower, faster, "busy", *ratios)
    if not (baseline and other and ratios):
        return ASSUMED_DRIFT
    logs = [math.log(ratio) for ratio in ratios]
    slower, faster = _explained_by(max(logs)), _explained_by(-min(logs))
    either_way = min(max(slower, faster), USUAL_DRIFT)
    if min(len(baseline.readings), len(other.readings)) < _FEWEST_READINGS_TO_NARROW:
        either_way = USUAL_DRIFT
    return Drift(max(slower, either_way), max(faster, either_way), "yardstick", *ratios)


def _explained_by(log_ratio: float) -> float:
    return min((1 + _LEAST_DRIFT) * math.exp(_SENSITIVITY * log_ratio) - 1, _ANY_DRIFT)
