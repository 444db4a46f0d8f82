"""Follows each case through a series of runs, and finds where its time changed."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ggbench.records.case import CaseRecord
from ggbench.records.run import Run
from ggbench.records.yardstick import was_busy

_SMALLEST_STEP = math.log(1.02)  # less is what the judge calls the same
_STANDARD_ERRORS = 5  # that a step must exceed. It is strict, since every run is a candidate
_USUAL_NOISE, _RUNS_IT_COUNTS_AS = 0.05, 2  # a few runs can agree by chance


@dataclass(frozen=True)
class Level:
    """Runs in a row that took about the same time, by their numbers."""

    runs: list[int]
    median_s: float


@dataclass(frozen=True, eq=False)
class Series:
    cases: dict[int, CaseRecord]  # by the number of the run
    busy_runs: frozenset[int]  # their times say little about the code

    @property
    def latest(self) -> CaseRecord:
        return self.cases[max(self.cases)]

    @cached_property
    def times_s(self) -> dict[int, float]:
        return {number: case.median_s for number, case in self.cases.items() if case.median_s}

    @cached_property
    def levels(self) -> list[Level]:
        numbers = [number for number in self.times_s if number not in self.busy_runs]
        times = [self.times_s[number] for number in numbers]
        edges = [0, *steps_in([*map(math.log, times)]), len(times)] if times else []
        return [Level(numbers[a:b], statistics.median(times[a:b])) for a, b in pairwise(edges)]


def series_in(runs: Sequence[Run]) -> list[Series]:
    """Gather the cases with equal work and settings, in the order of the newest run."""
    gathered: dict[object, dict[int, CaseRecord]] = {}
    for number, run in reversed([*enumerate(runs)]):
        seen: Counter[object] = Counter()
        for case in run.cases:
            key = case.work, case.setting_values
            seen[key] += 1
            gathered.setdefault((key, seen[key]), {})[number] = case
    busy = frozenset(number for number, run in enumerate(runs) if was_busy(run.yardstick))
    series = []
    for cases in gathered.values():
        is_on_host = next(iter(cases.values())).device == "cpu"
        series.append(Series(dict(reversed(cases.items())), busy if is_on_host else frozenset()))
    return series


def steps_in(logs: Sequence[float]) -> list[int]:
    """Find the places at which a series of log times moves to another level, and stays there."""
    if len(logs) < 2:
        return []
    noise = _noise(logs)
    values = _without_spikes(np.array(logs), noise)
    starts = _best_partition(values, step_cost=(_STANDARD_ERRORS * noise) ** 2)
    levels = [np.median(part) for part in np.split(values, starts)]
    sizes = (abs(after - before) for before, after in pairwise(levels))
    return [start for start, size in zip(starts, sizes, strict=True) if size > _SMALLEST_STEP]


def _noise(logs: Sequence[float]) -> float:
    """Estimate a run's standard deviation from neighbouring runs, which steps hardly affect."""
    gaps = sorted(abs(after - before) for before, after in pairwise(logs))
    usual = gaps[: -1 - len(gaps) // 20]  # the largest may be steps
    squares = sum(gap**2 / 2 for gap in usual) + _RUNS_IT_COUNTS_AS * _USUAL_NOISE**2
    return math.sqrt(squares / (len(usual) + _RUNS_IT_COUNTS_AS))


def _without_spikes(values: np.ndarray, noise: float) -> np.ndarray:
    """Put in line each value that lies far from both of its neighbours."""
    padded = np.pad(values, 1, mode="edge")
    middles = np.median([padded[:-2], values, padded[2:]], axis=0)
    return np.where(abs(values - middles) > 2 * noise, middles, values)


def _best_partition(values: np.ndarray, step_cost: float) -> list[int]:
    """Find the steps that give the least sum of squared errors, if each step has a cost too."""
    sums = np.concatenate([[0], np.cumsum(values - values.mean())])
    costs, last_starts = np.zeros(len(sums)), [0]
    lengths = np.arange(len(values), 0, -1)
    for end in range(1, len(sums)):
        # The sum of the squared values is the same for every partition, so it is left out.
        candidates = costs[:end] - (sums[end] - sums[:end]) ** 2 / lengths[-end:]
        last_starts.append(int(candidates.argmin()))
        costs[end] = candidates[last_starts[end]] + step_cost
    starts = [len(values)]
    while start := last_starts[starts[0]]:
        starts.insert(0, start)
    return starts[:-1]
