from pathlib import Path
from typing import Annotated

from ggbench.cli import terminal
from ggbench.cli.options import (
    RESULTS,
    Everything,
    OutputOptions,
    ResultsDir,
    Runs,
    Text,
    option,
    taking,
)
from ggbench.cli.output import Destination, as_page
from ggbench.ops.errors import InputError
from ggbench.records.archive import DRIFT, Archive
from ggbench.records.compare import within_runs
from ggbench.records.narrowing import FILTERS, narrowed
from ggbench.records.repeats import repeat_a_contrast
from ggbench.records.settings import BASELINE
from ggbench.reports.comparison import ComparisonReport
from ggbench.reports.export import ExportReport

EXAMPLES = "old new -o report.html", '--all --baseline dtype=f32 --title "f16 for inference"'


@taking({"Options": [BASELINE, DRIFT], "The cases": [*FILTERS]})
def command(
    runs: Runs = None,
    everything: Everything = False,
    title: Annotated[Text, option("TEXT", "The page's heading.")] = None,
    output: Annotated[Path, option("FILE", "The page to write.", None, "--output", "-o")] = Path(
        "report.html"
    ),
    results_dir: ResultsDir = RESULTS,
    **given: object,
) -> None:
    """By default the latest. Runs that repeat a comparison with the same code are pooled."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report is a web page, so {output} should end in .html.")
    options = OutputOptions(output=output)
    destination = Destination.choose(options, results_dir=results_dir, runs=runs or [])
    saved = Archive(results_dir, terminal.warn)
    chosen = saved.chosen(runs or [], everything)
    chosen = [run for run in narrowed(chosen, given) if run.cases or run.job] or chosen
    between = None
    if len(chosen) > 1:
        between = saved.match(chosen, {DRIFT.name: given.get(DRIFT.name)}, may_be_empty=True)
    beside = ComparisonReport(between) if between and between.pairs else None
    if BASELINE.values(given):
        asked = saved.match(chosen, given)
        page = as_page(ComparisonReport(asked), title, None if asked.drifts else beside)
    elif beside is None:
        page = as_page(ExportReport(chosen), title)
    elif repeat_a_contrast(beside.matching):
        page = as_page(ComparisonReport(within_runs(chosen)), title, beside)
    else:
        page = as_page(beside, title)
    destination.write(page)
