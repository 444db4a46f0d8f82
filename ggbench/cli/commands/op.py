"""The command of each op, made from its declaration."""

from collections.abc import Sequence
from typing import Any

from ggbench.cases.options import RUN_OPTIONS, place_options, work_options
from ggbench.cli.options import ActionOptions, Command, GateOptions, OutputOptions, taking
from ggbench.ops.declaration import Op
from ggbench.ops.options import Option


def panels(op: type[Op] | None) -> dict[str, Sequence[Option[Any]]]:
    return {
        "The work": work_options(op),
        "Where it runs": place_options(op),
        "The method": RUN_OPTIONS,
    }


def command_for(op: type[Op]) -> Command:
    @taking(panels(op))
    def command(
        output: OutputOptions, actions: ActionOptions, gate: GateOptions, **given: object
    ) -> None:
        from ggbench.cli.measuring import measure_and_report, op_request

        measure_and_report(op_request(op, given), output, actions, gate)

    shape = op.operands[0].default_shape
    command.__doc__ = f"The default shape is {shape}." if shape else ""
    return command
