"""The command of an op or a list of ops, made from their declarations."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ggbench.cases.options import RUN_OPTIONS, place_options, work_options
from ggbench.cli.options import ActionOptions, Command, GateOptions, OutputOptions, taking
from ggbench.ops.declaration import Op
from ggbench.ops.options import Option

Panels: TypeAlias = dict[str, Sequence[Option[Any]]]


def panels(op: type[Op] | None) -> Panels:
    return {
        "The work": work_options(op),
        "Where it runs": place_options(op),
        "The method": RUN_OPTIONS,
    }


def command_for(*ops: type[Op]) -> Command:
    @taking(_joined([*map(panels, ops)]))
    def command(
        output: OutputOptions, actions: ActionOptions, gate: GateOptions, **given: object
    ) -> None:
        from ggbench.cli.measuring import measure_and_report, op_request, request_of_several

        request = request_of_several(ops, given) if ops[1:] else op_request(ops[0], given)
        measure_and_report(request, output, actions, gate)

    if ops[1:]:
        command.__doc__ = "Several ops as one run. Each takes the options and dtypes that it has."
    elif shape := ops[0].operands[0].default_shape:
        command.__doc__ = f"The default shape is {shape}."
    return command


def _joined(each: Sequence[Panels]) -> Panels:
    """Join the ops' panels. Where several have an option, the first one's help is shown."""
    joined: dict[str, dict[str, Option[Any]]] = {}
    for title, options in (panel for own in each for panel in own.items()):
        for option in options:
            joined.setdefault(title, {}).setdefault(option.name, option)
    return {title: [*options.values()] for title, options in joined.items()}
