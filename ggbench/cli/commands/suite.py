from typing import Annotated

import typer

from ggbench.cases.options import INPUT, ONLY_OPS
from ggbench.cli.commands.op import panels
from ggbench.cli.options import ActionOptions, GateOptions, OutputOptions, taking
from ggbench.records.settings import AXES

EXAMPLES = (
    "quick",
    "llm --backend cpu,ggml",
    "quick --op add,silu --ggml-lib old=a --ggml-lib new=b",
)


_PANELS = {title: [o for o in options if o is not INPUT] for title, options in panels(None).items()}
# A suite's ops take more dtypes than an expression does.
_PANELS["The work"] = [
    ONLY_OPS,
    *(AXES["dtype"].option if o.name == "dtype" else o for o in _PANELS["The work"]),
]
_PANELS["Where it runs"].append(AXES["repack"].option)


@taking(_PANELS)
def command(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME_OR_FILE", help="quick, dtypes, quants, llm, ggml or a TOML file."
        ),
    ],
    output: OutputOptions,
    actions: ActionOptions,
    gate: GateOptions,
    **given: object,
) -> None:
    """Options override the file's."""
    from ggbench.cases.suites import read_suite
    from ggbench.cli.measuring import command_line, measure_and_report
    from ggbench.cli.progress import ProgressListener

    measure_and_report(
        read_suite(name, given, ProgressListener(), command_line()), output, actions, gate
    )
