from typing import Annotated

import typer

from ggbench.cases.options import EXPRESSION
from ggbench.cli.commands.op import panels
from ggbench.cli.options import ActionOptions, GateOptions, OutputOptions, taking

EXAMPLES = (
    '"silu(a*b+c)" --size 100M --fusion on,off',
    '"gelu(x+bias)" --shape 4096x512 --input bias=4096',
    '"rms_norm(x+r)*w" --shape 4096x512 --input w=4096',
)


@taking(panels(None))
def command(
    text: Annotated[str, typer.Argument(metavar="EXPRESSION", help=EXPRESSION.help)],
    output: OutputOptions,
    actions: ActionOptions,
    gate: GateOptions,
    **given: object,
) -> None:
    """Names are input tensors. Numbers, + - * /, brackets and ops as functions make the graph."""
    from ggbench.cli.measuring import measure_and_report, op_request

    measure_and_report(op_request(None, given | {EXPRESSION.name: text}), output, actions, gate)
