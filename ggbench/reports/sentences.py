"""Comparisons and the method, in plain sentences."""

from collections.abc import Sequence

from ggbench.records.gate import GateResult
from ggbench.records.run import Comparison, Run
from ggbench.reports import names
from ggbench.reports.names import Row
from ggbench.units import plural, significant

_VERBS = {
    "faster": "{case} is faster than {baseline}",
    "slower": "{case} is slower than {baseline}",
    "same": "{case} is the same as {baseline}",
    "inconclusive": "{case} against {baseline} is inconclusive",
    None: "{case} against {baseline}",
}
_FINDINGS = {
    "slower": "is slower than allowed",
    "larger": "takes more memory than allowed",
    "broken": "is not ok",
    "missing": "was never reached by the interrupted run",
    "inconclusive": "is inconclusive",
}


def comparison_sentences(rows: Sequence[Row], comparisons: Sequence[Comparison]) -> list[str]:
    context = names.varying(rows)
    sentences = [_sentence(rows, comparison, context) for comparison in comparisons]
    if any(comparison.verdict is None for comparison in comparisons):
        sentences.append("One round gives no interval and no verdict. Use --rounds 5.")
    if any(c.verdict == "inconclusive" and c.paired for c in comparisons):
        rounds = 2 * max(row.run.settings.rounds for row in rows)
        sentences.append(
            f"To settle what is inconclusive, try --rounds {rounds} or an idle machine."
        )
    return sentences


def method_sentence(run: Run) -> str:
    measured = [case for case in run.cases if case.status == "ok"]
    if not measured:
        return "Nothing was timed."
    rounds = min(run.settings.rounds, *(len(case.samples_s) for case in measured))
    how = "in full" if all(case.verified == "full" for case in measured) else "by sampling"
    text = f"Medians of {plural(rounds, 'round')} of {plural(run.settings.samples, 'sample')}"
    if not run.complete:
        text = f"Incomplete run. {text}" + (" or more" if len(measured) > 1 else "")
    return f"{text}. Results verified {how}."


def ceiling_sentences(run: Run) -> list[str]:
    lines = []
    for device in dict.fromkeys(copy.device for copy in run.ceilings):
        copies = [copy for copy in run.ceilings if copy.device == device]
        if rates := sorted(copy.bandwidth_gbs for copy in copies if copy.bandwidth_gbs):
            extent = " to ".join(dict.fromkeys(map(significant, (rates[0], rates[-1]))))
            forms = {form for copy in copies if copy.form for form in copy.form.split(" or ")}
            nominal = copies[0].nominal_bandwidth_gbs
            lines.append(
                f"The copy ceiling on {device} is {extent} GB/s ({', '.join(sorted(forms))})"
                + (f"; the nominal bandwidth is {nominal:,.0f} GB/s." if nominal else ".")
            )
        lines += {f"No ceiling on {device}: {copy.reason}" for copy in copies if copy.reason}
    return lines


def gate_sentences(rows: Sequence[Row], gate: GateResult | None) -> list[str]:
    if gate is None:
        return []
    case_names = names.case_names(rows)
    lines = [f"Gate failed: {case_names[f.case]} {_FINDINGS[f.kind]}." for f in gate.findings]
    if (slowdown := gate.smallest_detectable_slowdown) is not None:
        lines.append(f"The smallest slowdown that this gate could have detected is {slowdown:.1%}.")
    return ["Gate passed.", *lines] if gate.passed else lines


def pair_names(rows: Sequence[Row], comparison: Comparison, context: Sequence[str]) -> list[str]:
    """The case, its baseline, and what the two share that others do not."""
    baseline, case = rows[comparison.baseline], rows[comparison.case]
    differing = names.varying([baseline, case])
    if "backend" in differing:  # unequal threads or devices must not pass unseen
        differing += [
            trait
            for trait in ("device", "threads")
            if len({names.TRAITS[trait](row) for row in (baseline, case)} - {""}) > 1
        ]
    common = [t for t in context if names.TRAITS[t](baseline) == names.TRAITS[t](case)]
    shared = names.name(case, common)
    if len(differing) > 1 and "run" in differing:
        differing.remove("run")
        sides = (f"{names.name(row, differing)} in {row.run_name}" for row in (case, baseline))
        return [*sides, shared]
    if not differing:
        return ["the repeat", "the first measurement", shared]
    return [names.name(case, differing), names.name(baseline, differing), shared]


def _sentence(rows: Sequence[Row], comparison: Comparison, context: Sequence[str]) -> str:
    case, baseline, shared = pair_names(rows, comparison, context)
    text = _VERBS[comparison.verdict].format(case=case, baseline=baseline)
    text += f" ({shared})" if shared else ""
    text += f": {significant(comparison.time_ratio)}x the time"
    if comparison.interval:
        low, high = map(significant, comparison.interval)
        text += f" (95%: {low} to {high})"
    if comparison.memory_ratio:
        text += f", {significant(comparison.memory_ratio)}x the memory"
    return text + "."
