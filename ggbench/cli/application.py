"""The `ggbench` command. Only the chosen command's module is loaded, so help is quick."""

import importlib
import io
import os
import re
import sys
from typing import Annotated, NoReturn

import typer

import ggbench
from ggbench.cli.help import PanelCommand, PanelGroup, examples
from ggbench.ops.declaration import OPS, op_named
from ggbench.ops.errors import InputError, unknown

# By panel of the help. Every op has the command in `commands/op.py`.
COMMANDS = {
    "Ops": {
        **{name: op.summary for name, op in OPS.items()},
        "expr": "A chain of element-wise and row ops, fused or not.",
    },
    "Saved runs": {
        "list": "List saved runs, oldest first.",
        "show": "Show a saved run again, in any format.",
        "compare": "Compare saved runs, and gate a change.",
        "history": "Follow a label's cases over time, and mark where they changed.",
        "export": "Export runs as CSV, JSON or Markdown.",
        "report": "Write one self-contained HTML page about runs.",
        "relabel": "Give a saved run another label.",
        "remove": "Delete saved runs, after asking.",
    },
    "Other commands": {
        "suite": "A list of cases as one run.",
        "model": "A model's tokens per second and memory in llama.cpp, for each type.",
        "review": "Judge a change to ggml: is it right, faster, and nothing else slower?",
        "check": "Check every op and dtype against the reference.",
        "devices": "List the backends, their devices, and what is missing.",
    },
}
_NAMES = [name for panel in COMMANDS.values() for name in panel]
_EXAMPLES = (
    "add --dtype f16 --size 500M",
    "add,silu,gelu --dtype f32,f16 --size 1M,64M -o report.html",
    "mul --shape 4096x512 --b-shape 4096 --backend cpu,torch",
    'expr "silu(a*b+c)" --size 100M --fusion on,off',
    "compare old new --fail-if-slower 5%",
    "model llama-3-8b --dtype Q8_0,Q4_K_M",
    "review master",
)


def run(arguments: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if arguments[:1] == ["help"]:
        arguments = [*(word for word in arguments[1:2] if word != "help"), "--help"]
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    if arguments[:1] == ["expr"] and re.match(r"-(?!-\w\w|-$|[oh]$)", "".join(arguments[1:2])):
        arguments[1] = f" {arguments[1]}"  # a unary minus, which would be taken for an option
    try:
        if chosen and chosen == arguments[0] and ("," in chosen or op_named(chosen) in OPS):
            arguments = _with_ops_spelled(arguments)
            chosen = arguments[0]
        elif chosen and chosen == arguments[0] and chosen not in _NAMES:
            raise unknown("command", chosen, _NAMES)
        application(chosen)(arguments, prog_name="ggbench")
    except InputError as error:
        _exit(str(error), 2)
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        where = f" ({error.filename})" if error.filename else ""
        _exit(f"the system refused: {error.strerror or error}{where}. Mend that, and try again.", 1)


def _with_ops_spelled(arguments: list[str]) -> list[str]:
    """Spell the leading list of ops as the command that it is, even if it has spaces."""
    listed, *rest = arguments
    while listed.endswith(",") and rest and not rest[0].startswith("-"):
        listed += rest.pop(0)
    names = dict.fromkeys(op_named(word) for word in listed.split(",") if word.strip())
    for name in (name for name in names or [listed] if name not in OPS):
        raise unknown("op", name, OPS)
    return [",".join(names), *rest]


def _exit(message: str, code: int) -> NoReturn:
    from ggbench.cli import terminal

    terminal.tell(message, "error: ")
    sys.exit(code)


def application(chosen: str | None) -> typer.Typer:
    app = typer.Typer(
        cls=PanelGroup,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog=examples(*_EXAMPLES),
    )
    app.callback(invoke_without_command=True)(_top)
    for panel, summaries in COMMANDS.items():
        for name, summary in summaries.items():
            if name == chosen:
                _add_command(app, name, summary, panel)
            else:  # only ever listed
                app.command(name, help=summary, rich_help_panel=panel)(lambda: None)
    if chosen and "," in chosen and {*chosen.split(",")} <= OPS.keys():
        from ggbench.cli.commands.op import command_for

        app.command(chosen, cls=PanelCommand)(command_for(*map(OPS.__getitem__, chosen.split(","))))
    return app


def _add_command(app: typer.Typer, name: str, summary: str, panel: str) -> None:
    module = importlib.import_module(f"ggbench.cli.commands.{'op' if name in OPS else name}")
    command = module.command_for(OPS[name]) if name in OPS else module.command
    shown = OPS[name].examples if name in OPS else module.EXAMPLES
    app.command(
        name,
        cls=PanelCommand,
        short_help=summary,
        help=f"{summary}\n\n{command.__doc__ or ''}",
        epilog=examples(*(f"{name} {example}".strip() for example in shown)),
        rich_help_panel=panel,
    )(command)


def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Time and memory of large tensor ops in ggml's style, verified and compared."""
    if version or context.invoked_subcommand is None:
        print(f"ggbench {ggbench.__version__}" if version else context.get_help())
        raise typer.Exit
