"""Which cases are compared with which, and the comparison of two."""

from collections.abc import Mapping, Sequence

from ggbench.records import stats
from ggbench.records.run import CaseRecord, Comparison

Pair = tuple[int, int]  # baseline, case


def pair_up(works: Sequence[str], settings: Sequence[Mapping[str, object]]) -> list[Pair]:
    """Pair each case with the first that does the same work and differs in at most one setting.

    There is one such baseline per setting. A repeated case is paired with its first instance.
    """
    pairs: dict[Pair, None] = {}
    for case, own in enumerate(settings):
        peers = [other for other, work in enumerate(works) if work == works[case]]
        for varied in own:
            fixed = [key for key in own if key != varied]
            baseline = next(i for i in peers if all(settings[i][key] == own[key] for key in fixed))
            if baseline != case:
                pairs[baseline, case] = None
    return list(pairs)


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
    return case.host_peak_bytes if case.device == "cpu" else case.vram_peak_bytes
