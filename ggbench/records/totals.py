"""Adds a model's cases up. The spread of whole rounds gives the interval."""

import math
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from ggbench.records import stats
from ggbench.records.estimates import Estimate
from ggbench.records.run import CaseRecord

MOST_UNACCOUNTED = 0.02  # of the bytes that are read, which for experts are few of the weights


def totalled(estimate: Estimate, cases: Sequence[CaseRecord]) -> Estimate:
    medians = (None if part.case is None else cases[part.case].median_s for part in estimate.parts)
    parts = [
        replace(part, seconds=median_s and part.count * median_s)
        for part, median_s in zip(estimate.parts, medians, strict=True)
    ]
    estimate = replace(estimate, parts=parts, tokens_per_s=None, interval=None)
    if misses_much(estimate) or not parts or not all(part.seconds for part in parts):
        return estimate
    rate = estimate.batch / sum(part.seconds or 0 for part in parts)
    margin = stats.mean_ratio(_log_totals(estimate, cases)).margin
    return replace(
        estimate, tokens_per_s=rate, interval=stats.Ratio(math.log(rate), margin).interval
    )


def misses_much(estimate: Estimate) -> bool:
    return sum(estimate.unaccounted.values()) > MOST_UNACCOUNTED * estimate.read_bytes


def speed(estimate: Estimate, baseline: Estimate, cases: Sequence[CaseRecord]) -> stats.Ratio:
    """How many times as fast it is. Both have totals, from rounds that alternated."""
    assert estimate.tokens_per_s
    assert baseline.tokens_per_s
    rounds = zip(_log_totals(baseline, cases), _log_totals(estimate, cases), strict=False)
    margin = stats.mean_ratio([theirs - ours for theirs, ours in rounds]).margin
    return stats.Ratio(math.log(estimate.tokens_per_s / baseline.tokens_per_s), margin)


def _log_totals(estimate: Estimate, cases: Sequence[CaseRecord]) -> list[float]:
    each = (
        [part.count * statistics.median(samples) for samples in cases[part.case].samples_s]
        for part in estimate.parts
        if part.case is not None
    )
    return [math.log(sum(one_round)) for one_round in zip(*each, strict=False)]
