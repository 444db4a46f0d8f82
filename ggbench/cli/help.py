"""Help in panels, as plain text: typer's own panels need rich, which is slow to import."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup


class PanelGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: Any = self.commands
        rows = ((c.rich_help_panel, (name, c.short_help or c.help)) for name, c in commands.items())
        _write(formatter, rows)


class PanelCommand(TyperCommand):
    allow_extra_args = True  # so that we can say what to type instead

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = [*args]
        if stray := super().parse_args(ctx, args):
            from ggbench.cli.stray_words import stray_word_error  # it would slow every start

            metavars = {flag: p.metavar for p in self.get_params(ctx) for flag in p.opts}
            raise stray_word_error(typed, stray, metavars)
        return stray

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = (
            (getattr(p, "rich_help_panel", None) or f"{p.param_type_name.title()}s", record)
            for p in self.get_params(ctx)
            if (record := p.get_help_record(ctx))
        )
        _write(formatter, rows)


def examples(*commands: str) -> str:
    # \b keeps the help formatter from rewrapping the lines.
    return "\n".join(["\b", "Examples:", *(f"  ggbench {command}" for command in commands)])


def _write(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    panels: dict[str, list[tuple[str, str]]] = {}
    for title, row in rows:
        panels.setdefault(title, []).append(row)
    for title, panel in panels.items():
        with formatter.section(title):
            formatter.write_dl(panel)
