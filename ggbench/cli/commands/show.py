from typing import Annotated

import typer

from ggbench.cli import terminal
from ggbench.cli.options import (
    RESULTS,
    RUN_HELP,
    OutputOptions,
    Plot,
    ResultsDir,
    taking,
)
from ggbench.cli.output import Destination
from ggbench.ops.errors import InputError
from ggbench.records.archive import LATEST, Archive
from ggbench.reports.export import ExportReport
from ggbench.reports.kinds import report_of

EXAMPLES = "latest --format markdown", "--plot run.png"


@taking({})
def command(
    output: OutputOptions,
    run: Annotated[str, typer.Argument(metavar="[RUN]", help=RUN_HELP)] = LATEST,
    plot: Plot = None,
    results_dir: ResultsDir = RESULTS,
) -> None:
    destination = Destination.choose(output, plot=plot, results_dir=results_dir, runs=[run])
    runs = Archive(results_dir, terminal.warn).find_all(run)
    if len(runs) == 1:
        destination.send(report_of(runs[0], with_footer=True))
    elif plot:
        raise InputError(f"{run} holds {len(runs)} runs. Draw them with `compare --plot`.")
    else:
        destination.send(ExportReport(runs))
