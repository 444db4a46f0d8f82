import contextlib
from pathlib import Path
from typing import Annotated

from ggbench.cli import terminal
from ggbench.cli.options import (
    RESULTS,
    Everything,
    ResultsDir,
    Runs,
    option,
)
from ggbench.files import require_writable, write_atomically
from ggbench.ops.errors import InputError
from ggbench.records.archive import Archive
from ggbench.reports.comparison import ComparisonReport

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
    from ggbench.reports.page import html_page

    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report is a web page, so {output} should end in .html.")
    require_writable(output)
    saved = Archive(results_dir, terminal.warn)
    saved.protect(output, runs or [])
    chosen, comparison = saved.chosen(runs or [], everything), None
    if len(chosen) > 1:
        with contextlib.suppress(InputError):  # runs of different work still make a page
            comparison = ComparisonReport(saved.match(chosen, {}))
    write_atomically(output, html_page(chosen, comparison).encode())
    terminal.tell(f"Wrote {output}")
