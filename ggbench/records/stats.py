"""Summaries and verdicts. Everything here sees numbers only."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ggbench.records.run import Verdict

SAME_WITHIN = 0.02
DIFFERENT_BEYOND = 0.01


@dataclass(frozen=True)
class Ratio:
    """A time ratio, case over baseline, with the half-width of its 95% interval. Both are logs."""

    log: float
    margin: float | None

    @property
    def value(self) -> float:
        return math.exp(self.log)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.margin is None:
            return None
        return math.exp(self.log - self.margin), math.exp(self.log + self.margin)

    @property
    def verdict(self) -> Verdict | None:
        if self.interval is None:
            return None
        low, high = self.interval
        if low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN:
            return "same"
        if high < 1 - DIFFERENT_BEYOND:
            return "faster"
        return "slower" if low > 1 + DIFFERENT_BEYOND else "inconclusive"


def paired_ratio(baseline: Sequence[Sequence[float]], case: Sequence[Sequence[float]]) -> Ratio:
    """From rounds measured together. Samples of one process are not independent; rounds are."""
    logs = [
        statistics.median(math.log(ours / theirs) for theirs, ours in zip(*rounds, strict=False))
        for rounds in zip(baseline, case, strict=True)
    ]
    return Ratio(statistics.fmean(logs), _margin(logs))


def spread(samples: Sequence[float]) -> float | None:
    if len(samples) < 2:
        return None
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return (upper - lower) / 2 / median


def _margin(logs: Sequence[float]) -> float | None:
    if len(logs) < 2:
        return None
    return _t_quantile(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))


def _t_quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))
