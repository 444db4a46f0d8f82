"""Where results go, and in which format."""

import sys
from dataclasses import dataclass
from pathlib import Path

from ggbench.cli import terminal
from ggbench.cli.options import OutputOptions
from ggbench.files import require_writable, write_atomically
from ggbench.ops.errors import InputError, unknown
from ggbench.reports.formats import FORMATS, Format, Renderable


@dataclass(frozen=True)
class Destination:
    format: Format
    path: Path | None

    @classmethod
    def choose(cls, options: OutputOptions, default: str = "table") -> "Destination":
        """Check the options now, so that a mistake costs no measuring."""
        name = _named_format(options)
        if options.output is None or str(options.output) == "-":
            return cls(FORMATS[name or default], None)
        path = options.output.expanduser()
        require_writable(path)
        implied = [key for key, f in FORMATS.items() if path.suffix.lower() in f.extensions]
        if not name and not implied:
            extensions = ", ".join(format.extensions[0] for format in FORMATS.values())
            raise InputError(
                f"cannot tell the format of {path} from its name. "
                f"End it in one of {extensions}, or pass --format."
            )
        return cls(FORMATS[name or implied[0]], path)

    def send(self, report: Renderable) -> None:
        text = self.format.render(report)
        if self.path:
            write_atomically(self.path, text.encode(self.format.file_encoding(text)))
            terminal.tell(f"Wrote {self.path}")
        elif self.format is FORMATS["table"] and sys.stdout.isatty():
            _print_with_emphasis(text)
        else:
            sys.stdout.write(text)
            sys.stdout.flush()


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
    text.highlight_regex(r"\b(slower|wrong|failed)\b", "bold red")
    text.highlight_regex(r"\b(inconclusive|unsupported|too large)\b", "yellow")
    Console().print(text, end="", soft_wrap=True)
