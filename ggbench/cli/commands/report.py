import contextlib
from pathlib import Path
from typing import Annotated

from ggbench.cli import terminal
from ggbench.cli.options import (
    RESULTS,
    Everything,
    OutputOptions,
    ResultsDir,
    Runs,
    option,
)
from ggbench.cli.output import Destination
from ggbench.ops.errors import InputError
from ggbench.records.archive import Archive
from ggbench.reports.comparison import ComparisonReport
from ggbench.reports.export import ExportReport
from ggbench.reports.formats import Renderable

EXAMPLES = ("old new -o report.html",)


def command(
    runs: Runs = None,
    everything: Everything = False,
    output: Annotated[Path, option("FILE", "The page to write.", None, "--output", "-o")] = Path(
        "report.html"
    ),
    results_dir: ResultsDir = RESULTS,
) -> None:
    """By default the latest."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report is a web page, so {output} should end in .html.")
    options = OutputOptions(output=output)
    destination = Destination.choose(options, results_dir=results_dir, runs=runs or [])
    saved = Archive(results_dir, terminal.warn)
    chosen = saved.chosen(runs or [], everything)
    report: Renderable = ExportReport(chosen)
    if len(chosen) > 1:
        with contextlib.suppress(InputError):  # runs of different work still make a page
            report = ComparisonReport(saved.match(chosen, {}))
    destination.send(report)
