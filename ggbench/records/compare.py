"""Matches the cases of saved runs, and compares those that do the same work."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ggbench.ops.errors import InputError
from ggbench.records import stats
from ggbench.records.deciding import error_rate
from ggbench.records.pairing import (
    Pair,
    compare_in_run,
    comparison,
    differences,
    pair_up,
)
from ggbench.records.run import CaseRecord, Comparison, Run
from ggbench.records.settings import Spelled, no_such_baseline


@dataclass(frozen=True)
class Matching:
    """Indexes count through the cases of all the runs, in order."""

    runs: list[Run]
    cases: list[CaseRecord]
    origins: list[int]  # each case's run
    pairs: list[Pair]
    comparisons: list[Comparison]  # of the pairs that have a time on both sides
    one_sided: list[int]
    drift: float

    @property
    def spans_runs(self) -> bool:
        return any(self.origins[c.baseline] != self.origins[c.case] for c in self.comparisons)

    @property
    def unreached(self) -> list[int]:
        """Cases that were ok in the first run, and that a later, interrupted run lacks."""
        reached = {(baseline, self.origins[case]) for baseline, case in self.pairs}
        interrupted = [n for n, run in enumerate(self.runs) if n and not run.complete]
        return [
            index
            for index, case in enumerate(self.runs[0].cases)
            if case.status == "ok" and any((index, n) not in reached for n in interrupted)
        ]

    @property
    def newly_broken(self) -> list[int]:
        """Wrong or failed cases of later runs that have no baseline."""
        later = (index for index in self.one_sided if self.origins[index])
        return [index for index in later if self.cases[index].status in ("wrong", "failed")]

    @property
    def status_changes(self) -> list[Pair]:
        return [(a, b) for a, b in self.pairs if self.cases[a].status != self.cases[b].status]


def match_runs(runs: Sequence[Run], baseline: Spelled, drift: float) -> Matching:
    """The baselines are the cases with the `baseline` values, or else those of the first run."""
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
            if cases[a].status != cases[b].status
        ]
    else:
        pairs = []
        for number in range(len(runs)):
            own = [i for i, origin in enumerate(origins) if origin == number and i not in chosen]
            near_first = sorted(chosen, key=lambda i: origins[i] != number)
            pairs += _match(cases, near_first, own)
    if not pairs:
        raise InputError(
            "there are no cases in common: a pair needs the same op, shape and parameters. "
            "`ggbench list` shows what each run measured."
        )
    compared = (_compare(runs, cases, origins, pair, drift) for pair in pairs)
    matched = {index for pair in pairs for index in pair}
    one_sided = [index for index in range(len(cases)) if index not in matched]
    return Matching(list(runs), cases, origins, pairs, [c for c in compared if c], one_sided, drift)


def _match(cases: Sequence[CaseRecord], baselines: list[int], others: list[int]) -> list[Pair]:
    """Equal settings first. What remains on both sides is paired by the fewest differences."""
    settings = {index: cases[index].spelled for index in (*baselines, *others)}
    by_work: dict[str, list[int]] = {}
    for index in baselines:
        by_work.setdefault(cases[index].work, []).append(index)
    twins: dict[int, int] = {}
    for case in others:
        equal = [
            i
            for i in by_work.get(cases[case].work, [])
            if not differences(settings[i], settings[case])
        ]
        if equal:  # repeats match in order
            twins[case] = next((i for i in equal if i not in twins.values()), equal[0])
    pairs = []
    for case in others:
        spare = [i for i in by_work.get(cases[case].work, []) if i not in twins.values()]
        distances = {i: _distance(settings[i], settings[case]) for i in spare}
        if case in twins or spare:
            pairs.append((twins.get(case, min(spare, key=distances.__getitem__, default=0)), case))
    return pairs


def _distance(a: Spelled, b: Spelled) -> tuple[int, bool, int]:
    """Another backend brings its own build, device and threads, which only break ties."""
    differing = differences(a, b)
    other_backend = "backend" in differing
    counted = differing - {"build", "device", "threads"} if other_backend else differing
    return len(counted), other_backend, len(differing)


def _compare(
    runs: Sequence[Run],
    cases: Sequence[CaseRecord],
    origins: Sequence[int],
    pair: Pair,
    drift: float,
) -> Comparison | None:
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
    ratio = stats.unpaired_ratio(baseline.samples_s, case.samples_s, drift)
    return comparison(cases, pair, ratio, paired=False)
