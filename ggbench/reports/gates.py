"""A gate's result in words: its verdict above a report, and its reasons below."""

from collections.abc import Sequence

from ggbench.records.deciding import FEW_COMPARISONS
from ggbench.records.gate import Finding, GateResult
from ggbench.reports import names, tables
from ggbench.reports.changes import WIDEST_INTERVAL, Change, Naming, at_worst
from ggbench.reports.layout import Block, Heading
from ggbench.reports.names import Row
from ggbench.units import plural

_NARROWING = (
    "If that is meant, narrow the comparison with --op, --size, --shape, --dtype or --backend, "
    "or pass --allow-missing."
)
_BUSY_BASELINE = "Undecided: the baseline ran on a busy machine, which could hide a slowdown."


def headline(gate: GateResult) -> str:
    if gate.verdict == "failed":
        return f"Failed: the gate stops {plural(len({f.case for f in gate.findings}), 'case')}."
    if gate.busy_baseline:
        return _BUSY_BASELINE
    if gate.verdict == "undecided":
        count = len({finding.case for finding in gate.looks_too_slow})
        looks = "looks" if count == 1 else "look"
        return f"Undecided: {plural(count, 'case')} {looks} too slow, but that is not proven."
    return "Passed: the gate stops no case."


def opening(gate: GateResult | None) -> list[Block]:
    return [Heading(headline(gate))] if gate else []


def gate_sentences(
    rows: Sequence[Row], found: Sequence[Change], gate: GateResult | None
) -> list[str]:
    if gate is None:
        return []
    lines = [f"Gate failed: {_finding(rows, found, finding)}" for finding in gate.findings]
    if any(finding.kind == "missing" for finding in gate.findings):
        is_whole = all(row.run.complete for row in rows)
        lines.append(_NARROWING if is_whole else "A run was interrupted. Measure it again.")
    too_slow = _among(found, [f for f in gate.looks_too_slow if f not in gate.findings])
    lead = "Gate undecided" if gate.verdict == "undecided" else "Also undecided"
    lines += [f"{lead}: {change.about} looks {change.slowdown}." for change in too_slow]
    if gate.busy_baseline:
        return [*lines, "Gate undecided: measure the baseline again, on an idle machine."]
    if gate.passed:
        lines += _doubts(_among(found, gate.undecided))
    if (slowdown := gate.smallest_detectable_slowdown) is not None and slowdown < WIDEST_INTERVAL:
        lines.append(f"At this noise, a slowdown of {slowdown:.1%} would be proven in every case.")
    return lines


def _among(found: Sequence[Change], findings: Sequence[Finding]) -> list[Change]:
    pairs = {(finding.baseline, finding.case) for finding in findings}
    return [change for change in found if change.pair in pairs]


def _doubts(undecided: Sequence[Change]) -> list[str]:
    lead = "A slowdown past the threshold is not ruled out"
    if len(undecided) > FEW_COMPARISONS:
        return [f"{lead} in {len(undecided)} comparisons: {at_worst(undecided)}."]
    return [f"{lead}: {change.about} is {at_worst([change])}." for change in undecided]


def _finding(rows: Sequence[Row], found: Sequence[Change], finding: Finding) -> str:
    row = rows[finding.case]
    if finding.kind == "missing":
        return f"{_in_full(row, rows)} is in {row.run_name}, but missing from a later run."
    state = "failed to run" if row.case.status == "failed" else f"is {tables.status_word(row.case)}"
    if finding.baseline is None or rows[finding.baseline].case.status == row.case.status != "ok":
        where = f" in {row.run_name}" if row.run_name else ""
        return f"{_in_full(row, rows)} {state}{where}."
    if finding.kind == "broken":
        case, baseline, place = Naming(rows).pair(finding.baseline, finding.case)
        shared = " ".join(filter(None, place))
        return f"{case} {state}{f' ({shared})' if shared else ''}, unlike {baseline}."
    change = _among(found, [finding])[0]
    if finding.kind == "larger":
        return f"{change.about} takes more memory than allowed."
    if finding.kind == "slower":
        return f"{change.about} is {change.slowdown}."
    return f"{change.about} is inconclusive, and {at_worst([change])}."


def _in_full(row: Row, rows: Sequence[Row]) -> str:
    traits = dict.fromkeys(["dtype", "backend", *names.varying(rows)])
    settings = names.name(row, [trait for trait in traits if trait not in ("op", "shape", "run")])
    return f"{names.TRAITS['op'](row)} {names.size_name(row.case)} {settings}"
