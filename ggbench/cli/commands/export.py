from typing import Annotated

from ggbench.cli import terminal
from ggbench.cli.options import (
    RESULTS,
    Everything,
    OutputOptions,
    ResultsDir,
    Runs,
    flag,
    taking,
)
from ggbench.cli.output import Destination
from ggbench.ops.errors import InputError
from ggbench.records.archive import Archive
from ggbench.reports.export import ExportReport

EXAMPLES = "--all --summary -o report.csv", "old new -o runs.md"


@taking({})
def command(
    output: OutputOptions,
    runs: Runs = None,
    everything: Everything = False,
    summary: Annotated[bool, flag("--summary", "Only the columns for a report.")] = False,
    samples: Annotated[bool, flag("--samples", "One row per sample.")] = False,
    results_dir: ResultsDir = RESULTS,
) -> None:
    """By default the latest, as CSV."""
    if summary and samples:
        raise InputError("--summary and --samples are different tables. Give one of them.")
    destination = Destination.choose(output, "csv", results_dir=results_dir, runs=runs or [])
    saved = Archive(results_dir, terminal.warn)
    chosen = saved.chosen(runs or [], everything)
    destination.send(
        ExportReport(chosen, "summary" if summary else "samples" if samples else "runs")
    )
