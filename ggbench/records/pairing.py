"""Which cases of one run are compared with which, and the comparison of two."""

from collections.abc import Sequence

from msgspec.structs import replace

from ggbench.records import stats
from ggbench.records.run import CaseRecord, Comparison
from ggbench.records.settings import Settings, Spelled

Pair = tuple[int, int]  # baseline, case


def pair_up(works: Sequence[str], cases: Sequence[Spelled], preferred: Spelled) -> list[Pair]:
    """Pair each case, for each setting, with the first that differs from it in that one at most.

    So a repeated case is paired with its first instance. Cases with the `preferred` values count
    as first. A setting that only one side has, as fusion beside a peer, is no difference.
    """
    order = sorted(range(len(cases)), key=lambda i: -len(cases[i].items() & preferred.items()))
    pairs: dict[Pair, None] = {}
    for case, own in enumerate(cases):
        same_work = [other for other in order if works[other] == works[case]]
        for varied in own:
            free = {"backend", "build"} if varied == "backend" else {varied}
            baseline = next(i for i in same_work if differences(own, cases[i]) <= free)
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
    """From `heats`, or all the rounds that the two had together; None if there are none."""
    baseline, case = (dict(zip(cases[i].heats, cases[i].samples_s, strict=True)) for i in pair)
    if not (shared := [heat for heat in heats or baseline if heat in baseline and heat in case]):
        return None
    rounds = [baseline[heat] for heat in shared], [case[heat] for heat in shared]
    ratio = stats.paired_ratio(*rounds, error_rate or stats.ERROR_RATE)
    return replace(comparison(cases, pair, ratio, paired), heats=heats, error_rate=error_rate)


def unconfirmed(suspect: Comparison) -> Comparison:
    return replace(suspect, verdict="inconclusive", unconfirmed=True)


def gated_pairs(cases: Sequence[Settings], pairs: Sequence[Pair]) -> list[Pair]:
    """With builds or kernels in a run, a gate is about those, and not about dtypes or peers."""
    builds = [(a, b) for a, b in pairs if cases[a].build != cases[b].build]
    return [(a, b) for a, b in builds if cases[a].backend == cases[b].backend] or builds or [*pairs]


def comparison(
    cases: Sequence[CaseRecord], pair: Pair, ratio: stats.Ratio, paired: bool
) -> Comparison:
    theirs, ours = (peak_bytes(cases[index]) for index in pair)
    return Comparison(
        baseline=pair[0],
        case=pair[1],
        time_ratio=ratio.value,
        interval=ratio.interval,
        verdict=ratio.verdict,
        memory_ratio=ours / theirs if ours and theirs else None,
        paired=paired,
    )


def peak_bytes(case: CaseRecord) -> int | None:
    """The measured peak of the memory that holds the tensors."""
    return case.vram_peak_bytes if case.vram_source else case.host_peak_bytes
