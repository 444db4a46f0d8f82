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
from ggbench.records.archive import Archive
from ggbench.reports.export import ExportReport

EXAMPLES = "--all -o report.csv", "old new -o runs.md"


@taking({})
def command(
    output: OutputOptions,
    runs: Runs = None,
    everything: Everything = False,
    samples: Annotated[bool, flag("--samples", "One row per sample.")] = False,
    results_dir: ResultsDir = RESULTS,
) -> None:
    """By default the latest, as CSV."""
    destination = Destination.choose(output, "csv", results_dir=results_dir, runs=runs or [])
    saved = Archive(results_dir, terminal.warn)
    destination.send(ExportReport(saved.chosen(runs or [], everything), samples))
