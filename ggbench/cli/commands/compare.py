from dataclasses import astuple

from ggbench.cli import terminal
from ggbench.cli.options import (
    RESULTS,
    GateOptions,
    OutputOptions,
    Plot,
    ResultsDir,
    Runs,
    taking,
)
from ggbench.cli.output import Destination
from ggbench.ops.errors import InputError
from ggbench.records.archive import DRIFT, LATEST, Archive
from ggbench.records.gate import Finding, Gate
from ggbench.records.pairing import gated_pairs
from ggbench.records.settings import BASELINE
from ggbench.reports.comparison import ComparisonReport

EXAMPLES = "", "old new --fail-if-slower 5%"


@taking({"Options": [BASELINE, DRIFT]})
def command(
    output: OutputOptions,
    gate_options: GateOptions,
    runs: Runs = None,
    plot: Plot = None,
    results_dir: ResultsDir = RESULTS,
    **given: object,
) -> None:
    """The first run is the baseline. With none named, the two latest are compared. One run alone
    is compared within itself."""
    destination = Destination.choose(output, plot=plot, results_dir=results_dir, runs=runs or [])
    gate = Gate.parse(*astuple(gate_options))
    saved = Archive(results_dir, terminal.warn)
    matching, result = saved.match(runs or [], given), None
    if gate:
        first, *others = matching.runs
        if not others and not first.complete:
            raise InputError(
                "that run was interrupted, so the gate cannot judge it. Measure again."
            )
        if any(other.id == first.id for other in others):
            raise InputError("a run is gated against itself. Was the new one measured and saved?")
        if not runs or LATEST in runs:
            saved.require_no_damage_since(first if not runs else saved.find(LATEST))
        pairs = matching.pairs if others else gated_pairs(matching.cases, matching.pairs)
        known = [Finding("missing", index) for index in matching.unreached]
        known += [Finding("broken", index) for index in matching.newly_broken]
        result = gate.judge(matching.cases, pairs, matching.comparisons, known)
    destination.send(report := ComparisonReport(matching, result))
    if result and not result.passed:
        destination.fail(report.gate_sentences())
