from dataclasses import astuple
from typing import Annotated

from msgspec.structs import replace

from ggbench.cli import terminal
from ggbench.cli.options import (
    GATE,
    RESULTS,
    GateOptions,
    OutputOptions,
    Plot,
    ResultsDir,
    Runs,
    flag,
    taking,
)
from ggbench.cli.output import Destination
from ggbench.ops.errors import InputError
from ggbench.records.archive import DRIFT, LATEST, Archive
from ggbench.records.compare import Matching
from ggbench.records.gate import Finding, Gate, GateResult, troubled
from ggbench.records.narrowing import FILTERS
from ggbench.records.pairing import gated_pairs
from ggbench.records.settings import BASELINE
from ggbench.records.yardstick import was_busy
from ggbench.reports.comparison import ComparisonReport

EXAMPLES = (
    "",
    "nightly~1 nightly",
    "old new --fail-if-slower 5%",
    "old new --op add --size 4M --fail-if-slower 5%",
)


@taking({"Options": [BASELINE, DRIFT], "The cases": [*FILTERS]})
def command(
    output: OutputOptions,
    gate_options: GateOptions,
    runs: Runs = None,
    allow_missing: Annotated[
        bool, flag("--allow-missing", "Gate only the cases that the later runs still have.", GATE)
    ] = False,
    plot: Plot = None,
    results_dir: ResultsDir = RESULTS,
    **given: object,
) -> None:
    """The first run is the baseline. With none named, the two latest are compared. One run alone
    is compared within itself."""
    destination = Destination.choose(output, plot=plot, results_dir=results_dir, runs=runs or [])
    gate = Gate.parse(*astuple(gate_options))
    saved = Archive(results_dir, terminal.warn)
    # With nothing in common, a gate still has the missing cases to name.
    matching, result = saved.match(runs or [], given, may_be_empty=bool(gate)), None
    if gate:
        saved.require_no_damage_since(runs or [f"{LATEST}~1", LATEST])
        result = _judge(gate, matching, allow_missing)
    destination.send(report := ComparisonReport(matching, result))
    if result:
        destination.conclude(result.verdict, report.gate_sentences())


def _judge(gate: Gate, matching: Matching, allow_missing: bool) -> GateResult:
    (first, *others), cases = matching.runs, matching.cases
    if not others:
        if not first.complete:
            raise InputError(
                "that run was interrupted, so the gate cannot judge it. Measure again."
            )
        pairs = gated_pairs(cases, matching.pairs)
        return gate.apply(cases, pairs, matching.comparisons, troubled(cases))
    if any(other.id == first.id for other in others):
        raise InputError("a run is gated against itself. Was the new one measured and saved?")
    missing = (
        index
        for index, run in matching.missing
        if not (allow_missing and matching.runs[run].complete)
    )
    known = [Finding("missing", index) for index in dict.fromkeys(missing)]
    known += [Finding("broken", index) for index in matching.newly_broken]
    result = gate.apply(cases, matching.pairs, matching.comparisons, known)
    against_busy = (
        drift.source == "busy" and was_busy(matching.runs[baseline].yardstick)
        for (baseline, _), drift in matching.drifts
    )
    if result.passed and gate.slower is not None and any(against_busy):
        return replace(result, passed=False, verdict="undecided", busy_baseline=True)
    return result
