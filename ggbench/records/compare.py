"""Matches the cases of saved runs, and compares those that do the same work."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from msgspec.structs import replace

from ggbench.ops.errors import InputError
from ggbench.ops.work import shapeless_key
from ggbench.records import stats
from ggbench.records.case import CaseRecord
from ggbench.records.deciding import error_rate
from ggbench.records.pairing import (
    Pair,
    compare_in_run,
    comparison,
    differences,
    pair_up,
)
from ggbench.records.run import Comparison, Run
from ggbench.records.settings import AXES, Spelled, no_such_baseline
from ggbench.records.yardstick import ASSUMED_DRIFT, Drift, drift_between


@dataclass(frozen=True)
class Matching:
    """The cases of some runs, paired up. Indexes count through all the runs' cases, in order."""

    runs: list[Run]
    cases: list[CaseRecord]
    origins: list[int]  # each case's run
    pairs: list[Pair]
    comparisons: list[Comparison]  # of the pairs that have a time on both sides
    one_sided: list[int]
    given_drift: float | None  # it overrides what the yardsticks say
    missing: list[tuple[int, int]]  # a case of the first run, and a later run that lacks it

    @property
    def drifts(self) -> list[tuple[Pair, Drift]]:
        """The allowances that were made between runs, each with the numbers of its two runs."""
        found = (
            ((self.origins[c.baseline], self.origins[c.case]), self.drift((c.baseline, c.case)))
            for c in self.comparisons
        )
        return [(runs, drift) for runs, drift in dict.fromkeys(found) if runs[0] != runs[1]]

    def drift(self, pair: Pair) -> Drift:
        if self.given_drift is not None:
            return Drift(self.given_drift, self.given_drift, "given")
        if any(self.cases[index].device != "cpu" for index in pair):
            return ASSUMED_DRIFT  # the yardstick says nothing about a card
        return drift_between(*(self.runs[self.origins[index]].yardstick for index in pair))

    @property
    def reshaped(self) -> list[Pair]:
        return [(a, b) for a, b in self.pairs if self.cases[a].shape != self.cases[b].shape]

    @property
    def newly_broken(self) -> list[int]:
        """The wrong or failed cases, in later runs, that have no baseline."""
        later = (index for index in self.one_sided if self.origins[index])
        return [index for index in later if self.cases[index].status in ("wrong", "failed")]

    @property
    def status_changes(self) -> list[Pair]:
        return [(a, b) for a, b in self.pairs if self.cases[a].status != self.cases[b].status]


def match_runs(
    runs: Sequence[Run], baseline: Spelled, drift: float | None = None, may_be_empty: bool = False
) -> Matching:
    """Pair each case with a baseline: one with the `baseline` values, or else in the first run."""
    cases = [case for run in runs for case in run.cases]
    origins = [number for number, run in enumerate(runs) for _ in run.cases]
    if baseline:
        chosen = [i for i, case in enumerate(cases) if baseline.items() <= case.spelled.items()]
        if not chosen:
            raise no_such_baseline(baseline, cases)
    else:
        chosen = [index for index, origin in enumerate(origins) if origin == 0]
    if len(runs) == 1 and not baseline:
        pairs = [(c.baseline, c.case) for c in runs[0].comparisons]
        pairs += [
            (a, b)
            for a, b in pair_up([case.work for case in cases], [case.spelled for case in cases], {})
            if cases[a].status != cases[b].status or cases[b].status == "failed"
        ]
    else:
        pairs = []
        for number in range(len(runs)):
            own = [i for i, origin in enumerate(origins) if origin == number and i not in chosen]
            near_first = sorted(chosen, key=lambda i: origins[i] != number)
            pairs += _match(cases, near_first, own)
    if not (pairs or may_be_empty):
        raise InputError(
            "there are no cases in common: a pair needs the same op, shape and parameters. "
            "`ggbench list` shows what each run measured."
        )
    matched = {index for pair in pairs for index in pair}
    one_sided = [index for index in range(len(cases)) if index not in matched]
    missing = [
        (index, number)
        for number in range(1, len(runs))
        for index in _missing(cases, origins, number, pairs, baseline)
    ]
    matching = Matching(list(runs), cases, origins, pairs, [], one_sided, drift, missing)
    matching.comparisons.extend(filter(None, (_compare(matching, pair) for pair in pairs)))
    return matching


def within_runs(runs: Sequence[Run]) -> Matching:
    """Gather the comparisons that each run made by itself."""
    cases = [case for run in runs for case in run.cases]
    origins = [number for number, run in enumerate(runs) for _ in run.cases]
    firsts = accumulate((len(run.cases) for run in runs), initial=0)
    comparisons = [
        replace(each, baseline=first + each.baseline, case=first + each.case)
        for run, first in zip(runs, firsts, strict=False)
        for each in run.comparisons
    ]
    pairs = [(each.baseline, each.case) for each in comparisons]
    return Matching(list(runs), cases, origins, pairs, comparisons, [], None, [])


def _missing(
    cases: Sequence[CaseRecord],
    origins: Sequence[int],
    run: int,
    pairs: Sequence[Pair],
    baseline: Spelled,
) -> list[int]:
    """The first run's cases that `run` lacks.

    Only the build may differ. Other settings make another case, unless `baseline` names them.
    """
    first, later = ([i for i, origin in enumerate(origins) if origin == n] for n in (0, run))
    must_agree = AXES.keys() - {"build", *baseline}
    present = {
        a
        for a, b in (*pairs, *_match(cases, first, later))
        if origins[b] == run and not differences(cases[a].spelled, cases[b].spelled) & must_agree
    }
    return [i for i in first if i not in present and cases[i].status != "unsupported"]


def _match(cases: Sequence[CaseRecord], baselines: list[int], others: list[int]) -> list[Pair]:
    """Pair the cases with equal settings first, and then the rest by the fewest differences."""
    settings = {index: cases[index].spelled for index in (*baselines, *others)}
    works = _works(cases, baselines, others)
    by_work: dict[str, list[int]] = {}
    for index in baselines:
        by_work.setdefault(works[index], []).append(index)
    twins: dict[int, int] = {}
    for case in others:
        equal = [
            i for i in by_work.get(works[case], []) if not differences(settings[i], settings[case])
        ]
        if equal:  # repeats match in order
            twins[case] = next((i for i in equal if i not in twins.values()), equal[0])
    pairs = []
    for case in others:
        spare = [i for i in by_work.get(works[case], []) if i not in twins.values()]
        distances = {i: _distance(settings[i], settings[case]) for i in spare}
        if case in twins or spare:
            pairs.append((twins.get(case, min(spare, key=distances.__getitem__, default=0)), case))
    return pairs


def _works(cases: Sequence[CaseRecord], baselines: list[int], others: list[int]) -> dict[int, str]:
    """Give each case the key of its work, by which it is paired.

    A case of one row that has no counterpart may take the key of a case on the other side that has
    as many elements in several rows.
    """
    works = {index: cases[index].work for index in (*baselines, *others)}
    shared = {works[index] for index in baselines} & {works[index] for index in others}
    keys = {
        index: key
        for index, case in ((index, cases[index]) for index in works)
        if case.work not in shared and (key := shapeless_key(case.op, case.shape, case.params))
    }
    for row in (index for index in keys if cases[index].shape[0] == cases[index].elements):
        opposite = baselines if row in others else others
        twin = next((index for index in opposite if keys.get(index) == keys[row]), row)
        works[row] = cases[twin].work
    return works


def _distance(a: Spelled, b: Spelled) -> tuple[int, bool, int]:
    """Rank how far apart two cases' settings are.

    Another backend brings its own build, device and threads, so those only break ties.
    """
    differing = differences(a, b)
    other_backend = "backend" in differing
    counted = differing - {"build", "device", "threads"} if other_backend else differing
    return len(counted), other_backend, len(differing)


def _compare(matching: Matching, pair: Pair) -> Comparison | None:
    runs, cases, origins = matching.runs, matching.cases, matching.origins
    baseline, case = (cases[index] for index in pair)
    if baseline.status != "ok" or case.status != "ok":
        return None
    if origins[pair[0]] == origins[pair[1]]:
        run, first = runs[origins[pair[0]]], origins.index(origins[pair[0]])
        for saved in (c for c in run.comparisons if (first + c.baseline, first + c.case) == pair):
            return replace(saved, baseline=pair[0], case=pair[1])
        took_turns, shared = (
            all(c.paired for c in run.comparisons),
            {*baseline.heats} & {*case.heats},
        )
        share = error_rate(len(shared)) if run.settings.max_time_s else None
        if together := compare_in_run(cases, pair, took_turns, error_rate=share):
            return together
    drift = matching.drift(pair)
    ratio = stats.unpaired_ratio(baseline.samples_s, case.samples_s, drift.slower, drift.faster)
    return comparison(cases, pair, ratio, paired=False)
