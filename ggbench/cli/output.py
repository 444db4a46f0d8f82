"""Where results go, and in which format."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import typer

from ggbench.cli import terminal
from ggbench.cli.options import RESULTS, OutputOptions
from ggbench.files import require_writable, write_atomically
from ggbench.ops.errors import InputError, unknown
from ggbench.records.archive import Archive
from ggbench.reports import formats
from ggbench.reports.comparison import ComparisonReport
from ggbench.reports.formats import Format, Renderable
from ggbench.reports.history import HistoryReport
from ggbench.reports.report import RunReport

_MAX_REASONS = 10
_EXIT_CODES = {"failed": 1, "unexercised": 2, "undecided": 3}


def as_page(
    report: Renderable, title: str | None = None, between: ComparisonReport | None = None
) -> str:
    from ggbench.cli.progress import ProgressListener
    from ggbench.reports.page import html_page

    with (listener := ProgressListener()).showing():
        return html_page(report, title, between, listener.progress)


FORMATS = formats.FORMATS | {"html": Format(as_page, (".html", ".htm"))}


@dataclass(frozen=True)
class Destination:
    format: Format
    path: Path | None
    plot: Path | None

    @classmethod
    def choose(
        cls,
        options: OutputOptions,
        default: str = "table",
        plot: Path | None = None,
        results_dir: Path = RESULTS,
        runs: Sequence[str] = (),
    ) -> "Destination":
        """Check the options now, so that a mistake costs no measuring. `runs` are to be read."""
        for written in (options.output, plot):
            Archive(results_dir, terminal.warn).protect(written, runs)
        if plot:
            if plot.suffix.lower() not in (".png", ".svg"):
                raise InputError(f"cannot tell the format of {plot}. End it in .png or .svg.")
            require_writable(plot)
        name, path = _named_format(options), options.output
        if path is None or str(path) == "-":
            return cls(FORMATS[name or default], None, plot)
        require_writable(path)
        implied = [key for key, f in FORMATS.items() if path.suffix.lower() in f.extensions]
        if not name and not implied:
            extensions = ", ".join(format.extensions[0] for format in FORMATS.values())
            raise InputError(
                f"cannot tell the format of {path} from its name. "
                f"End it in one of {extensions}, or pass --format."
            )
        return cls(FORMATS[name or implied[0]], path, plot)

    def send(self, report: Renderable) -> None:
        self.write(self.format.render(report))
        if (
            self.plot
            and isinstance(report, RunReport | ComparisonReport | HistoryReport)
            and report.rows
        ):
            write_atomically(self.plot, report.picture(self.plot.suffix[1:].lower()))
            terminal.tell(f"Wrote {self.plot}")

    def fail(self, reasons: Sequence[str]) -> NoReturn:
        self._explain(reasons, "failed: ")
        raise typer.Exit(1)

    def conclude(self, verdict: str, reasons: Sequence[str]) -> None:
        """Exit with the code of a gate's or a review's verdict, unless it passed."""
        if code := _EXIT_CODES.get(verdict):
            self._explain(reasons)
            raise typer.Exit(code)

    def _explain(self, reasons: Sequence[str], prefix: str = "") -> None:
        """Say why on stderr, unless its reader has just seen that in the report."""
        is_prose = self.format in (FORMATS["table"], FORMATS["markdown"])
        if is_prose and self.path is None and _streams_meet():
            return
        lines = [*reasons[:_MAX_REASONS]]
        if len(reasons) > _MAX_REASONS:
            lines.append(f"... and {len(reasons) - _MAX_REASONS} more.")
        terminal.tell("\n".join(lines), prefix)

    def write(self, text: str) -> None:
        if self.path:
            write_atomically(self.path, text.encode(self.format.file_encoding(text)))
            terminal.tell(f"Wrote {self.path}")
        elif self.format is FORMATS["table"] and sys.stdout.isatty():
            _print_with_emphasis(text)
        else:
            sys.stdout.write(text)
            sys.stdout.flush()


def _streams_meet() -> bool:
    """Whether stdout and stderr go to one place, as on a terminal or after 2>&1."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:  # one of them is no real file
        return False


def _named_format(options: OutputOptions) -> str | None:
    if options.format is None:
        return "json" if options.json else None
    spelling = options.format.strip().lower()
    name = {"md": "markdown", "text": "table"}.get(spelling, spelling)
    if name not in FORMATS:
        raise unknown("format", options.format, FORMATS)
    if options.json and name != "json":
        raise InputError(f"--json and --format {name} disagree. Give one of them.")
    return name


def _print_with_emphasis(plain: str) -> None:
    from rich.console import Console
    from rich.text import Text

    text = Text(plain)
    text.highlight_regex(r"\bfaster\b", "bold green")
    text.highlight_regex(r"\b(slower|(?<!\b0 )wrong|failed)\b", "bold red")
    text.highlight_regex(r"\b(inconclusive|[Uu]ndecided|unsupported|too large)\b", "yellow")
    Console().print(text, end="", soft_wrap=True)
