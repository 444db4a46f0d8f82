"""The commands on saved runs. Their work is in `saved`, which is imported only when one runs."""

from pathlib import Path
from typing import Annotated

import typer

from ggbench.cli.options import (
    DEFAULT_RESULTS_DIR,
    Baseline,
    FilterOptions,
    GateOptions,
    OutputOptions,
    Plot,
    ResultsDir,
    flag,
    option,
)

_RUN_HELP = "An id or its start, a label, `latest` or a path."
Runs = Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help=_RUN_HELP)]
Everything = Annotated[bool, flag("--all", "Every saved run.")]


def list_runs(
    filters: FilterOptions, output: OutputOptions, results_dir: ResultsDir = DEFAULT_RESULTS_DIR
) -> None:
    """List saved runs, oldest first."""
    from ggbench.cli import saved

    saved.list_runs(saved.archive(results_dir), filters, output)


def show(
    output: OutputOptions,
    run: Annotated[str, typer.Argument(metavar="[RUN]", help=_RUN_HELP)] = "latest",
    plot: Plot = None,
    results_dir: ResultsDir = DEFAULT_RESULTS_DIR,
) -> None:
    """Show a saved run again, in any format."""
    from ggbench.cli import saved

    saved.show(saved.archive(results_dir), run, output, plot)


def compare(
    gate: GateOptions,
    output: OutputOptions,
    runs: Runs = None,
    baseline: Baseline = None,
    drift: Annotated[
        str, option("PERCENT", "How much a machine's speed may differ between runs.")
    ] = "10%",
    plot: Plot = None,
    results_dir: ResultsDir = DEFAULT_RESULTS_DIR,
) -> None:
    """Compare saved runs, and gate a change.

    The first run is the baseline. With none named, the two latest are compared. One run alone
    is compared within itself.
    """
    from ggbench.cli import saved

    saved.compare(saved.archive(results_dir), runs or [], baseline or [], drift, gate, output, plot)


def export(
    output: OutputOptions,
    runs: Runs = None,
    everything: Everything = False,
    samples: Annotated[bool, flag("--samples", "One row per sample.")] = False,
    results_dir: ResultsDir = DEFAULT_RESULTS_DIR,
) -> None:
    """Export runs as CSV, JSON or Markdown. By default the latest, as CSV."""
    from ggbench.cli import saved

    saved.export(saved.archive(results_dir), runs or [], everything, samples, output)


def report(
    runs: Runs = None,
    everything: Everything = False,
    output: Annotated[Path, option("FILE", "The page to write.", "--output", "-o")] = Path(
        "report.html"
    ),
    results_dir: ResultsDir = DEFAULT_RESULTS_DIR,
) -> None:
    """Write one self-contained HTML page about runs. By default the latest."""
    from ggbench.cli import saved

    saved.report(saved.archive(results_dir), runs or [], everything, output)
