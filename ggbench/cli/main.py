"""The `ggbench` command. Commands import what they need when they run, so help is quick."""

import io
import re
import sys
from typing import Annotated

import typer

import ggbench
from ggbench.cli import op_commands, run_commands, terminal
from ggbench.cli.check import check
from ggbench.cli.devices import devices
from ggbench.cli.options import examples, with_option_groups
from ggbench.ops.catalog import RECIPES
from ggbench.ops.errors import InputError

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "add --dtype f16 --size 500M",
        "mul --shape 4096x512 --b-shape 4096 --backend cpu,torch",
        'expr "silu(a*b+c)" --size 100M --fusion on,off',
        "compare old new --fail-if-slower 5%",
    ),
)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Time and memory of large tensor ops in ggml's style, verified and compared."""
    if version or context.invoked_subcommand is None:
        print(f"ggbench {ggbench.__version__}" if version else context.get_help())
        raise typer.Exit


for _recipe in RECIPES.values():
    op_commands.add_op_command(app, _recipe)
for _name, _command, _without, _examples in (
    (
        "expr",
        op_commands.expr,
        op_commands.NOT_FOR_EXPRESSIONS,
        [
            '"silu(a*b+c)" --size 100M --fusion on,off',
            '"gelu(x+bias)" --shape 4096x512 --input bias=4096',
        ],
    ),
    ("suite", op_commands.suite, ("b_shape", "input"), ["quick", "llm --backend cpu,ggml"]),
    ("check", check, (), ["", "--backend torch --op pool1d,pool2d", "--ggml-lib new=build"]),
    ("devices", devices, (), ["--json", "--ggml-lib new=build"]),
    ("list", run_commands.list_runs, (), ["--op add --dtype f16"]),
    ("show", run_commands.show, (), ["latest --format markdown", "--plot run.png"]),
    ("compare", run_commands.compare, (), ["", "old new --fail-if-slower 5%"]),
    ("export", run_commands.export, (), ["--all -o report.csv", "old new -o runs.md"]),
    ("report", run_commands.report, (), ["old new -o report.html"]),
):
    _epilog = examples(*(f"{_name} {example}".strip() for example in _examples))
    app.command(_name, epilog=_epilog)(with_option_groups(_command, _without))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    arguments = sys.argv[1:]
    if (
        len(arguments) > 1
        and arguments[0] == "expr"
        and re.match(r"-(?!-\w\w|-$|[oh]$)", arguments[1])
    ):
        arguments[1] = (
            f" {arguments[1]}"  # a unary minus, which the parser would take for an option
        )
    try:
        app(arguments, prog_name="ggbench")
    except InputError as error:
        terminal.tell(str(error), "error: ")
        sys.exit(2)
