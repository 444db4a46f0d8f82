"""Which cases of one run are compared with which, and the comparison of two."""

from collections.abc import Sequence

from ggbench.records import stats
from ggbench.records.run import CaseRecord, Comparison
from ggbench.records.settings import Spelled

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


def compare_in_run(cases: Sequence[CaseRecord], pair: Pair, paired: bool) -> Comparison | None:
    """From the rounds that both cases had in the same heats; None if there are none."""
    baseline, case = (dict(zip(cases[i].heats, cases[i].samples_s, strict=True)) for i in pair)
    shared = [heat for heat in baseline if heat in case]
    if not shared:
        return None
    ratio = stats.paired_ratio([baseline[h] for h in shared], [case[h] for h in shared])
    return comparison(cases, pair, ratio, paired)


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
