"""Pools the runs that repeat the same cases, so that a contrast within them has one answer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from ggbench.records.case import CaseRecord
from ggbench.records.compare import Matching
from ggbench.records.deciding import MOST_ROUNDS
from ggbench.records.pairing import Pair, compare_in_run, differences, unconfirmed
from ggbench.records.run import Comparison, Run
from ggbench.records.yardstick import was_busy

_ROUNDS_APART = 1000 * MOST_ROUNDS  # so that no two runs have a round with the same number


def pooled(matching: Matching) -> Matching:
    """Merge the cases that repeat one another. Each then counts as its last run's."""
    keys = _keys(matching)
    members: dict[object, list[int]] = {}
    for index, key in enumerate(keys):
        members.setdefault(key, []).append(index)
    places = {key: place for place, key in enumerate(members)}
    cases = [_merged(matching, indexes) for indexes in members.values()]
    by_pair: dict[Pair, list[Comparison]] = {}
    for each in matching.comparisons:
        pair = places[keys[each.baseline]], places[keys[each.case]]
        if all(cases[place].status == "ok" for place in pair):
            by_pair.setdefault(pair, []).append(each)
    return replace(
        matching,
        cases=cases,
        origins=[matching.origins[indexes[-1]] for indexes in members.values()],
        pairs=[*by_pair],
        comparisons=[_together(matching, cases, *entry) for entry in by_pair.items()],
        one_sided=[],
        missing=[],
    )


def repeat_a_contrast(between: Matching) -> bool:
    """Whether runs make comparisons of their own, and what they share ran with the same code."""

    def differs_in_code(pair: Pair) -> bool:
        cases = [between.cases[index] for index in pair]
        codes = {
            _code_and_machine(between.runs[between.origins[i]], between.cases[i]) for i in pair
        }
        return len(codes) > 1 and differences(cases[0].spelled, cases[1].spelled) <= {"build"}

    has_own = any(run.comparisons for run in between.runs)
    has_jobs = any(run.job for run in between.runs)
    return has_own and not has_jobs and not any(map(differs_in_code, between.pairs))


def _code_and_machine(run: Run, case: CaseRecord) -> str:
    """Make a key that is equal for cases that the same code ran on the same kind of machine."""
    machine = run.environment.processor, case.device_name, run.environment.variables
    code = run.environment.versions, case.versions, case.file_hashes
    return repr((machine, code, run.settings.fill))


def _keys(matching: Matching) -> list[object]:
    """Give equal keys to the cases that are to be merged."""
    origins = matching.origins
    apart = {c.case for c in matching.comparisons if origins[c.baseline] != origins[c.case]}
    seen: Counter[object] = Counter()
    keys: list[object] = []
    for index, (origin, case) in enumerate(zip(origins, matching.cases, strict=True)):
        key = case.work, case.setting_values, _code_and_machine(matching.runs[origin], case)
        seen[origin, key] += 1  # a case that is listed twice in one run stays two cases
        keys.append(index if index in apart else (key, seen[origin, key]))
    return keys


def _merged(matching: Matching, indexes: Sequence[int]) -> CaseRecord:
    """Join the rounds. The figures stay one run's, since a mean of two days was never measured."""
    cases = {matching.origins[index]: matching.cases[index] for index in indexes}
    timed = {origin: case for origin, case in cases.items() if case.status == "ok"}
    wrong = [case for case in cases.values() if case.status == "wrong"]
    if wrong or not timed:
        return (wrong or [*cases.values()])[-1]
    idle = [case for origin, case in timed.items() if not was_busy(matching.runs[origin].yardstick)]
    return structs.replace(
        (idle or [*timed.values()])[-1],
        heats=[origin * _ROUNDS_APART + n for origin, case in timed.items() for n in case.heats],
        samples_s=[samples for case in timed.values() for samples in case.samples_s],
    )


def _together(
    matching: Matching, cases: Sequence[CaseRecord], pair: Pair, repeats: Sequence[Comparison]
) -> Comparison:
    """Compare two merged cases over the rounds that counted in each run."""
    last = structs.replace(repeats[-1], baseline=pair[0], case=pair[1])
    if len(repeats) == 1:
        return last
    heats = [
        matching.origins[each.case] * _ROUNDS_APART + heat
        for each in repeats
        for heat in each.heats or matching.cases[each.case].heats
    ]
    # Each run stopped when it had a verdict, so the strictest of their error rates still applies.
    strictest = min((each.error_rate for each in repeats if each.error_rate), default=None)
    took_turns = all(each.paired for each in repeats)
    found = compare_in_run(cases, pair, took_turns, heats, strictest) or last
    return unconfirmed(found) if all(each.unconfirmed for each in repeats) else found
