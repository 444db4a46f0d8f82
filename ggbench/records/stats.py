"""Ratios and their intervals. Everything here sees numbers only."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

ERROR_RATE = 0.05
_DISTURBED_BEYOND, _DISTURBED_FACTOR = math.log(1.15), 6


@dataclass(frozen=True)
class Ratio:
    """A time ratio, case over baseline, with the half-width of its interval. Both are logs."""

    log: float
    margin: float | None
    drift: tuple[float, float] = (0, 0)  # moves the interval's lower and upper end further out

    @property
    def value(self) -> float:
        return math.exp(self.log)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.margin is None:
            return None
        margin = min(self.margin, 100)  # beyond any meaning, but short of overflow
        down, up = self.drift
        return math.exp(self.log - margin - down), math.exp(self.log + margin + up)


def round_log_ratio(baseline: Sequence[float], case: Sequence[float]) -> float:
    return statistics.median(
        math.log(ours / theirs) for theirs, ours in zip(baseline, case, strict=False)
    )


def mean_ratio(logs: Sequence[float], error_rate: float = ERROR_RATE) -> Ratio:
    """Average the rounds' log ratios. Rounds are independent; samples of one process are not."""
    logs = _undisturbed(logs)
    if len(logs) < 2:
        return Ratio(logs[0], None)
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(statistics.fmean(logs), _t_quantile(len(logs) - 1, error_rate) * error)


def paired_ratio(
    baseline: Sequence[Sequence[float]],
    case: Sequence[Sequence[float]],
    error_rate: float = ERROR_RATE,
) -> Ratio:
    """Estimate the time ratio of two cases that were measured in the same rounds."""
    return mean_ratio(
        [round_log_ratio(*rounds) for rounds in zip(baseline, case, strict=True)], error_rate
    )


def unpaired_ratio(
    baseline: Sequence[Sequence[float]],
    case: Sequence[Sequence[float]],
    slower: float,
    faster: float,
) -> Ratio:
    """Give Welch's interval on the rounds' log medians, widened for what no interval sees.

    The machine alone may have made the case `slower` or `faster` by those fractions.
    """
    sides = [_undisturbed(_log_medians(rounds)) for rounds in (baseline, case)]
    log = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
    if min(map(len, sides)) < 2:
        return Ratio(log, None)
    variances = [statistics.variance(side) / len(side) for side in sides]
    margin = 0.0
    if total := sum(variances):
        weights = ((v / total) ** 2 / (len(s) - 1) for v, s in zip(variances, sides, strict=True))
        margin = _t_quantile(1 / sum(weights)) * math.sqrt(total)
    return Ratio(log, margin, (math.log1p(slower), math.log1p(faster)))


def time_interval(rounds: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """A 95% interval for one case's time, over its rounds."""
    return mean_ratio(_log_medians(rounds)).interval


def spread(samples: Sequence[float]) -> float | None:
    if len(samples) < 2:
        return None
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return (upper - lower) / 2 / median


def _log_medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    return [math.log(statistics.median(samples)) for samples in rounds]


def _undisturbed(logs: Sequence[float]) -> list[float]:
    """Leave out rounds that lie far from all the others, since something else was running.

    Far is over 15% from the median, and six times as far as any of the nearest four fifths of the
    rounds. So about one round in five may be left out, and of three rounds or fewer none.
    """
    middle = statistics.median(logs)
    farthest_usual = sorted(abs(log - middle) for log in logs)[-1 - (len(logs) + 1) // 5]
    limit = max(_DISTURBED_BEYOND, _DISTURBED_FACTOR * farthest_usual)
    return [log for log in logs if abs(log - middle) <= limit]


def _t_quantile(degrees_of_freedom: float, error_rate: float = ERROR_RATE) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - error_rate / 2))
