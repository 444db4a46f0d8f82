"""The options that commands share, in groups."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Texts = list[str] | None
ResultsDir = Annotated[
    Path,
    Option(metavar="DIR", envvar="GGBENCH_RESULTS_DIR", help="The folder of saved runs."),
]
DEFAULT_RESULTS_DIR = Path("results")


def _listed(help_text: str, metavar: str = "LIST") -> Any:
    return Option(metavar=metavar, help=help_text)


@dataclass(frozen=True)
class CaseOptions:
    """What to measure. Lists multiply out into cases."""

    dtype: Annotated[
        Texts, _listed("f32, f16 or bf16; f16:f32 gives each operand its own. [default: f32]")
    ] = None
    size: Annotated[
        Texts,
        _listed(
            "Elements, with K, M and G as powers of 1,024: 500M, 5e8. 4K..1G doubles and "
            "4K..1G:4 quadruples. [default: 64M]"
        ),
    ] = None
    shape: Annotated[
        Texts, _listed("Up to four axes, fastest first: 4096x512. Repeat for several.", "SHAPE")
    ] = None
    b_shape: Annotated[
        Texts, _listed("The shape of b, which tiles over a. [default: a's shape]", "SHAPE")
    ] = None
    backend: Annotated[
        Texts, _listed("What runs the op; `ggbench devices` lists them. [default: auto]")
    ] = None
    device: Annotated[Texts, _listed("Where it runs; `ggbench devices` lists them.")] = None
    threads: Annotated[Texts, _listed("CPU threads. [default: the usable physical cores]")] = None
    inplace: Annotated[bool, Option("--inplace", help="Write the result over an input.")] = False


@dataclass(frozen=True)
class RunOptions:
    """How to measure, and what to keep."""

    rounds: Annotated[int, Option(metavar="N", help="Fresh worker processes per case.")] = 5
    samples: Annotated[int, Option(metavar="N", help="Timings per round.")] = 10
    warmup: Annotated[int, Option(metavar="N", help="Untimed calls at a round's start.")] = 2
    seed: Annotated[int, Option(metavar="N", help="Seed of the input values.")] = 0
    verify: Annotated[
        str,
        Option(
            metavar="auto|full",
            help="auto checks every element up to 16M and samples above that; full checks all.",
        ),
    ] = "auto"
    fill: Annotated[
        str | None, Option(metavar="A,B", help="Constant inputs instead of seeded ones: 1.5,2.5")
    ] = None
    head: Annotated[int, Option(metavar="N", help="Show the first N results.")] = 0
    timeout: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="Stop a worker that is silent for this long. [default: 60, plus 60 per GB moved]",
        ),
    ] = None
    label: Annotated[str | None, Option(metavar="TEXT", help="A name for the saved run.")] = None
    no_save: Annotated[bool, Option("--no-save", help="Do not save the run.")] = False
    results_dir: ResultsDir = DEFAULT_RESULTS_DIR
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the cases and their memory; measure nothing.")
    ] = False


@dataclass(frozen=True)
class OutputOptions:
    format: Annotated[
        str | None, Option("--format", metavar="NAME", help="table, json, csv or markdown.")
    ] = None
    json: Annotated[bool, Option("--json", help="Short for --format json.")] = False
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write here; the extension sets the format."),
    ] = None


def with_option_groups(
    command: Callable[..., None], without: Collection[str] = ()
) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as options, and hand the groups back."""
    declared = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in declared if is_dataclass(p.annotation)}
    flat = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in declared
        for parameter in (
            inspect.signature(own.annotation).parameters.values() if own.name in groups else [own]
        )
        if parameter.name not in without
    ]

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def flattened(**values: Any) -> None:
        grouped = {
            name: group(**{f.name: values.pop(f.name) for f in fields(group) if f.name in values})
            for name, group in groups.items()
        }
        command(**grouped, **values)

    flattened.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return flattened
