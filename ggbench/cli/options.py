"""The options that only the command line has, and how a command takes those and a request's."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from ggbench.ops.options import Option

Command: TypeAlias = Callable[..., None]
Text: TypeAlias = str | None
OUTPUT, GATE = "The output", "The gate"


def option(metavar: str, help_text: str, panel: str | None = None, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_text, rich_help_panel=panel)


def flag(name: str, help_text: str, panel: str | None = None) -> Any:
    return typer.Option(name, help=help_text, rich_help_panel=panel)


RUN_HELP = "An id or its start, a label, `latest` or a path. `nightly~1` is the one before."
Runs = Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help=RUN_HELP)]
Everything = Annotated[bool, flag("--all", "Every saved run.")]
Plot = Annotated[Path | None, option("FILE", "Also draw the results, as PNG or SVG.", OUTPUT)]
ResultsDir = Annotated[
    Path,
    typer.Option(
        metavar="DIR",
        envvar="GGBENCH_RESULTS_DIR",
        help="The folder of saved runs.",
        rich_help_panel=OUTPUT,
    ),
]
RESULTS = Path("results")


@dataclass(frozen=True)
class OutputOptions:
    format: Annotated[
        Text, option("NAME", "table, json, csv, markdown or html.", OUTPUT, "--format")
    ] = None
    json: Annotated[bool, flag("--json", "Short for --format json.", OUTPUT)] = False
    output: Annotated[
        Path | None,
        option("FILE", "Write here; the extension sets the format.", OUTPUT, "--output", "-o"),
    ] = None


@dataclass(frozen=True)
class ActionOptions:
    """What to do besides measuring and reporting, or instead."""

    no_save: Annotated[bool, flag("--no-save", "Do not save the run.", OUTPUT)] = False
    results_dir: ResultsDir = RESULTS
    plot: Plot = None
    dry_run: Annotated[bool, flag("--dry-run", "Only show the cases and their memory.", OUTPUT)] = (
        False
    )
    dump_kernel: Annotated[
        Path | None, option("DIR", "Write our IR and assembly, or CUDA source and PTX.", OUTPUT)
    ] = None
    profile: Annotated[
        int | None,
        option("N", "Only run one case N times in this process, for perf or ncu.", OUTPUT),
    ] = None


@dataclass(frozen=True)
class GateOptions:
    fail_if_slower: Annotated[
        Text,
        option("PERCENT", "Exit 1 if a case is over this much slower, and 3 if it looks so.", GATE),
    ] = None
    fail_if_larger: Annotated[
        Text, option("PERCENT", "Exit 1 if a case takes this much more memory.", GATE)
    ] = None
    fail_if_inconclusive: Annotated[
        bool, flag("--fail-if-inconclusive", "Exit 1 if a comparison cannot be decided.", GATE)
    ] = False


def taking(panels: Mapping[str, Sequence[Option[Any]]]) -> Callable[[Command], Command]:
    """Show typer the panels' options, and the fields of each dataclass parameter.

    The command gets the dataclasses back, and the options as typed through its `**given`.
    """

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
        flat = [p for p in own if p.name not in groups]
        flat += [_parameter(each, title) for title, options in panels.items() for each in options]
        flat += [
            p for group in groups.values() for p in inspect.signature(group).parameters.values()
        ]

        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def flattened(**values: Any) -> None:
            grouped = {
                name: group(**{field.name: values.pop(field.name) for field in fields(group)})
                for name, group in groups.items()
            }
            command(**grouped, **values)

        flattened.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
        flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
        return flattened

    return decorate


def _parameter(each: Option[Any], panel: str) -> inspect.Parameter:
    """Make typer's parameter for an option. It defaults to None, so a suite sees what was given."""
    annotation: object = Annotated[bool | None, flag(each.flag, each.help, panel)]
    if each.syntax.metavar:
        text = f"{each.help} [default: {each.default}]" if each.default else each.help
        shown = option(each.syntax.metavar, text, panel, each.flag)
        annotation = Annotated[list[str] | None, shown] if each.repeats else Annotated[Text, shown]
    return inspect.Parameter(
        each.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
