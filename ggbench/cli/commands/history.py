from typing import Annotated

import typer

from ggbench.cases.options import count
from ggbench.cli import terminal
from ggbench.cli.options import RESULTS, OutputOptions, Plot, ResultsDir, taking
from ggbench.cli.output import Destination
from ggbench.ops.errors import InputError, unknown
from ggbench.records.archive import LATEST, Archive
from ggbench.records.narrowing import FILTERS, narrowed
from ggbench.reports.history import HistoryReport

EXAMPLES = "nightly --plot history.png", "nightly --op add --dtype f16 -o history.csv"
_LIMIT = count("limit", 1, 10**18, "Only the latest N runs.")


@taking({"Options": [_LIMIT], "The cases": [*FILTERS]})
def command(
    output: OutputOptions,
    label: Annotated[
        str, typer.Argument(metavar="[LABEL]", help="A label. `latest` means every run.")
    ] = LATEST,
    plot: Plot = None,
    results_dir: ResultsDir = RESULTS,
    **given: object,
) -> None:
    destination = Destination.choose(output, plot=plot, results_dir=results_dir)
    saved = Archive(results_dir, terminal.warn)
    saved.latest(1)  # it explains an empty folder
    if not (runs := saved.labelled(label)):
        raise unknown(
            "label", label, [*{run.label: None for run in saved.runs if run.label}, LATEST]
        )
    report = HistoryReport(label, narrowed(runs[-(_LIMIT.value(given) or 0) :], given))
    if not report.rows:
        raise InputError("those runs have no cases. `ggbench list` shows what each run measured.")
    destination.send(report)
