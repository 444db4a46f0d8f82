import sys
from pathlib import Path
from typing import Annotated

import typer

from ggbench.cli import terminal
from ggbench.cli.options import RESULTS, RUN_HELP, ResultsDir, flag
from ggbench.ops.errors import InputError
from ggbench.records.archive import Archive
from ggbench.records.reading import read_runs
from ggbench.reports.layout import as_text
from ggbench.reports.listing import ListingReport
from ggbench.units import plural

EXAMPLES = "latest", "nightly~3 nightly~4 --yes"


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help=RUN_HELP)],
    yes: Annotated[bool, flag("--yes", "Do not ask.")] = False,
    results_dir: ResultsDir = RESULTS,
) -> None:
    """A label that repeats names only its latest run."""
    saved = Archive(results_dir, terminal.warn)
    chosen, copies = {}, set[Path]()
    for name in runs:
        path, *others = saved.files_of(name)
        if len(read_runs(path, lambda _: None)) > 1:
            raise InputError(f"{path} holds other runs too. To lose them all, delete that file.")
        chosen[path.absolute()] = saved.find(name)
        copies |= {other.absolute() for other in others}
    sys.stderr.write(as_text(ListingReport([*chosen.values()]).blocks(for_sharing=False)))
    if not (yes or _agrees(f"Remove {plural(len(chosen), 'run')} for good?")):
        terminal.tell("Nothing was removed. To remove without being asked, pass --yes.")
        raise typer.Exit(1)
    for path in chosen:
        path.unlink(missing_ok=True)  # two names may spell one file
        terminal.tell(f"Removed {path}")
    for copy in sorted(copies - chosen.keys()):
        terminal.tell(f"{copy} still holds a copy.")


def _agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
