from typing import Annotated

import typer

from ggbench.cases.request import read_label
from ggbench.cli import terminal
from ggbench.cli.options import RESULTS, RUN_HELP, ResultsDir
from ggbench.ops.errors import quoted
from ggbench.records.archive import Archive
from ggbench.records.store import relabel

EXAMPLES = "latest baseline", 'nightly~2 ""'


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)],
    label: Annotated[str, typer.Argument(metavar="LABEL", help='The new label, or "" for none.')],
    results_dir: ResultsDir = RESULTS,
) -> None:
    saved = Archive(results_dir, terminal.warn)
    found, new = saved.find(run), read_label({"label": label or None})
    relabel(saved.files_of(run)[0], found, new)
    was, now = (f"the label {quoted(each)}" if each else "no label" for each in (found.label, new))
    terminal.tell(f"Run {found.id} had {was}, and now has {now}.")
