"""The `ggbench` command. Commands import what they need when they run, so help is quick."""

import io
import sys
from typing import Annotated

import typer

import ggbench
from ggbench.cli import terminal
from ggbench.cli.devices import devices
from ggbench.cli.op_commands import add_op_command, examples
from ggbench.cli.options import with_option_groups
from ggbench.ops.catalog import RECIPES
from ggbench.ops.errors import InputError

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        [
            "add --dtype f16 --size 500M",
            "add --dtype f32,f16 --size 500M",
            "mul --shape 4096x512 --b-shape 4096 --backend cpu,torch",
        ]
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
    add_op_command(app, _recipe)
app.command()(with_option_groups(devices))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="ggbench")
    except InputError as error:
        terminal.tell(str(error), "error: ")
        sys.exit(2)
