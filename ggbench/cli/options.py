"""The options that commands share, in groups. None means that an option was not given."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option


def option(metavar: str, help_text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help_text)


def flag(name: str, help_text: str) -> Any:
    return Option(name, help=help_text)


Texts = list[str] | None
Text = str | None
Number = int | None
ResultsDir = Annotated[
    Path, Option(metavar="DIR", envvar="GGBENCH_RESULTS_DIR", help="The folder of saved runs.")
]
DEFAULT_RESULTS_DIR = Path("results")
Plot = Annotated[Path | None, option("FILE", "Also draw the results, as PNG or SVG.")]
Baseline = Annotated[Texts, option("KEY=VALUE", "What the others are compared with: dtype=f32.")]
Backends = Annotated[Texts, option("LIST", "What runs it; see `ggbench devices`. [default: auto]")]
Devices = Annotated[Texts, option("LIST", "Where it runs: cpu, cuda:0 or just 0.")]
Threads = Annotated[Texts, option("LIST", "CPU threads. [default: the usable physical cores]")]
GgmlLibs = Annotated[Texts, option("NAME=DIR", "A ggml build to use. Repeat to race several.")]


@dataclass(frozen=True)
class CaseOptions:
    """What to measure. Lists multiply out into cases."""

    dtype: Annotated[
        Texts, option("LIST", "f32, f16 or bf16; f16:f32 gives each input its own. [default: f32]")
    ] = None
    size: Annotated[
        Texts,
        option(
            "LIST",
            "Elements, with K, M and G as powers of 1,024: 500M, 5e8. 4K..1G doubles and "
            "4K..1G:4 quadruples.",
        ),
    ] = None
    shape: Annotated[
        Texts, option("SHAPE", "Up to four axes, fastest first: 4096x512. Repeat for several.")
    ] = None
    b_shape: Annotated[Texts, option("SHAPE", "The shape of b, which tiles over a.")] = None
    input: Annotated[
        Texts, option("NAME=SHAPE:DTYPE", "One input's own shape, dtype or both: c=4096:f32.")
    ] = None
    inplace: Annotated[bool, flag("--inplace", "Write the result over an input.")] = False
    fusion: Annotated[
        Texts, option("LIST", "on for one kernel, off for one per op. [default: on]")
    ] = None
    backend: Backends = None
    device: Devices = None
    threads: Threads = None
    ggml_lib: GgmlLibs = None
    kernel_file: Annotated[
        Texts, option("NAME=FILE", "Your own kernel(out, *inputs), raced on the first backend.")
    ] = None


@dataclass(frozen=True)
class MethodOptions:
    """How to measure."""

    rounds: Annotated[Number, option("N", "Fresh worker processes per case. [default: 5]")] = None
    samples: Annotated[Number, option("N", "Timings per round. [default: 10]")] = None
    warmup: Annotated[Number, option("N", "Untimed calls per round. [default: 2]")] = None
    seed: Annotated[Number, option("N", "Seed of the input values. [default: 0]")] = None
    verify: Annotated[
        Text, option("auto|full", "auto samples results above 16M elements. [default: auto]")
    ] = None
    fill: Annotated[Text, option("A,B", "Constant inputs instead of seeded ones: 1.5,2.5")] = None
    head: Annotated[Number, option("N", "Show the first N results.")] = None
    ceiling: Annotated[bool, flag("--ceiling", "Show each case as a share of a copy.")] = False
    timeout: Annotated[
        float | None,
        option("SECONDS", "Stop a worker silent for this long. [default: 60, and 60 per GB moved]"),
    ] = None
    baseline: Baseline = None
    label: Annotated[Text, option("TEXT", "A name for the saved run.")] = None


@dataclass(frozen=True)
class ActionOptions:
    """What to do besides measuring and reporting, or instead."""

    no_save: Annotated[bool, flag("--no-save", "Do not save the run.")] = False
    results_dir: ResultsDir = DEFAULT_RESULTS_DIR
    plot: Plot = None
    dry_run: Annotated[bool, flag("--dry-run", "Only show the cases and their memory.")] = False
    dump_kernel: Annotated[
        Path | None, option("DIR", "Write our IR and assembly, or CUDA source and PTX.")
    ] = None
    profile: Annotated[
        Number, option("N", "Only run one case N times in this process, for perf or ncu.")
    ] = None


@dataclass(frozen=True)
class GateOptions:
    fail_if_slower: Annotated[
        Text, option("PERCENT", "Exit 1 if a case is clearly slower by more than this: 5%.")
    ] = None
    fail_if_larger: Annotated[
        Text, option("PERCENT", "Exit 1 if a case takes this much more memory.")
    ] = None
    fail_if_inconclusive: Annotated[
        bool, flag("--fail-if-inconclusive", "Exit 1 if a comparison cannot be decided.")
    ] = False


@dataclass(frozen=True)
class CheckOptions:
    op: Annotated[Texts, option("LIST", "Only these ops; expr is chains.")] = None
    dtype: Annotated[Texts, option("LIST", "Only these dtypes.")] = None
    case: Annotated[Number, option("N", "Only this case of each op and dtype.")] = None
    seed: Annotated[int, option("N", "Seed of the shapes and values.")] = 0
    backend: Annotated[Texts, option("LIST", "[default: cpu, and cuda where it works]")] = None
    device: Devices = None
    threads: Threads = None
    ggml_lib: GgmlLibs = None


@dataclass(frozen=True)
class FilterOptions:
    op: Annotated[Texts, option("LIST", "Only runs with one of these ops.")] = None
    dtype: Annotated[Texts, option("LIST", "Only runs with one of these dtypes.")] = None
    backend: Annotated[Texts, option("LIST", "Only runs with one of these backends.")] = None
    label: Annotated[Text, option("TEXT", "Only runs whose label contains this.")] = None
    machine: Annotated[Text, option("TEXT", "Only runs on a processor or card so named.")] = None
    since: Annotated[Text, option("DATE", "Only runs from this day on: 2026-01-31.")] = None
    limit: Annotated[Number, option("N", "Only the latest N.")] = None


@dataclass(frozen=True)
class OutputOptions:
    format: Annotated[Text, option("NAME", "table, json, csv or markdown.", "--format")] = None
    json: Annotated[bool, flag("--json", "Short for --format json.")] = False
    output: Annotated[
        Path | None, option("FILE", "Write here; the extension sets the format.", "--output", "-o")
    ] = None


def with_option_groups(
    command: Callable[..., None],
    without: Collection[str] = (),
    extra: Sequence[inspect.Parameter] = (),
) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as options, and hand the groups back.

    The `extra` options come first, and reach the command through its `**` parameter.
    """
    declared = [
        p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD
    ]
    groups: dict[str, Any] = {p.name: p.annotation for p in declared if is_dataclass(p.annotation)}
    flat = [*extra]
    for own in declared:
        members = (
            inspect.signature(groups[own.name]).parameters.values() if own.name in groups else [own]
        )
        flat += [p.replace(kind=p.KEYWORD_ONLY) for p in members if p.name not in without]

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


def examples(*commands: str) -> str:
    # \b keeps the help formatter from rewrapping the lines.
    return "\n".join(["\b", "Examples:", *(f"  ggbench {command}" for command in commands)])
