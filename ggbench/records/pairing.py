"""Which cases of one run are compared with which, and the comparison of two."""

import math
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ggbench.records import stats
from ggbench.records.case import CaseRecord
from ggbench.records.judge import Policy, judge
from ggbench.records.run import Comparison
from ggbench.records.settings import Settings, Spelled

Pair = tuple[int, int]  # baseline, case
_TIMES_AGREE_WITHIN = math.log(1.05)


def pair_up(
    works: Sequence[str],
    cases: Sequence[Spelled],
    preferred: Spelled,
    unsupported: Collection[int] = (),
) -> list[Pair]:
    """Pair each case, for each setting, with the first that differs from it in that one at most.

    So a repeated case is paired with its first instance. Cases with the `preferred` values count
    as first. A setting that only one side has, as fusion beside a peer, is no difference.
    """
    order = sorted(range(len(cases)), key=lambda i: -len(cases[i].items() & preferred.items()))
    pairs: dict[Pair, None] = {}
    for case, own in enumerate(cases):
        same_work = [other for other in order if works[other] == works[case]]
        builds = [other for other in same_work if cases[other].get("build")]
        if case in builds:  # it passes over a backend that cannot run the work
            same_work = [i for i in same_work if i in builds or i not in unsupported]
        for varied in own:
            free = {"backend", "build"} if varied == "backend" else {varied}
            candidates = builds if varied == "build" and case in builds else same_work
            baseline = next(i for i in candidates if differences(own, cases[i]) <= free)
            if baseline != case:
                pairs[baseline, case] = None
    return list(pairs)


def differences(a: Spelled, b: Spelled) -> set[str]:
    return {key for key in a.keys() & b.keys() if a[key] != b[key]}


def compare_in_run(
    cases: Sequence[CaseRecord],
    pair: Pair,
    paired: bool,
    heats: list[int] | None = None,
    error_rate: float | None = None,
) -> Comparison | None:
    """Compare two cases over the rounds that both ran in, or give None if there are none.

    `heats`, if given, lists the numbers of the only rounds to use.
    """
    baseline, case = (dict(zip(cases[i].heats, cases[i].samples_s, strict=True)) for i in pair)
    if not (shared := [heat for heat in heats or baseline if heat in baseline and heat in case]):
        return None
    rounds = [baseline[heat] for heat in shared], [case[heat] for heat in shared]
    ratio = stats.paired_ratio(*rounds, error_rate or stats.ERROR_RATE)
    return replace(comparison(cases, pair, ratio, paired), heats=heats, error_rate=error_rate)


def unconfirmed(suspect: Comparison) -> Comparison:
    return replace(suspect, verdict="inconclusive", unconfirmed=True)


def gated_pairs(cases: Sequence[Settings], pairs: Sequence[Pair]) -> list[Pair]:
    """Choose the pairs that a gate judges.

    If a run has builds or kernels, the gate is about those, and not about dtypes or peers.
    Each is judged beside its closest rival: another build, else its own backend, else any.
    """

    def closeness(pair: Pair) -> tuple[bool, bool]:
        baseline, case = (cases[index] for index in pair)
        return baseline.backend == case.backend, bool(baseline.build and case.build)

    def is_closest(pair: Pair) -> bool:
        named = {index for index in pair if cases[index].build}
        return all(closeness(other) <= closeness(pair) for other in builds if named & {*other})

    builds = [(a, b) for a, b in pairs if cases[a].build != cases[b].build]
    return [*filter(is_closest, builds)] or [*pairs]


def comparison(
    cases: Sequence[CaseRecord], pair: Pair, ratio: stats.Ratio, paired: bool
) -> Comparison:
    theirs, ours = (peak_bytes(cases[index]) for index in pair)
    return Comparison(
        baseline=pair[0],
        case=pair[1],
        time_ratio=ratio.value,
        interval=ratio.interval,
        verdict=judge(ratio.value, ratio.interval, Policy()).verdict,
        memory_ratio=ours / theirs if ours and theirs else None,
        paired=paired,
    )


def times_disagree(cases: Sequence[CaseRecord], found: Comparison) -> bool:
    """Whether the two medians tell another story than the ratio, which is made round by round."""
    theirs, ours = cases[found.baseline].median_s, cases[found.case].median_s
    if not (theirs and ours):
        return False
    of_medians, of_rounds = math.log(ours / theirs), math.log(found.time_ratio)
    points_back = found.verdict in ("faster", "slower") and of_medians * of_rounds <= 0
    return points_back or abs(of_medians - of_rounds) > _TIMES_AGREE_WITHIN


def peak_bytes(case: CaseRecord) -> int | None:
    """The measured peak of the memory that holds the tensors."""
    return case.vram_peak_bytes if case.vram_source else case.host_peak_bytes
