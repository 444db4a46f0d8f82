"""The commands that measure: one for each op in the catalog, `expr` and `suite`."""

import inspect
from typing import Annotated

import typer

from ggbench.cli.options import (
    ActionOptions,
    CaseOptions,
    GateOptions,
    MethodOptions,
    OutputOptions,
    Texts,
    examples,
    option,
    with_option_groups,
)
from ggbench.ops.recipe import Parameter, Recipe

_METAVARS = {"number": "LIST", "word": "LIST", "pair": "AxB", "axes": "AXES"}
NOT_FOR_EXPRESSIONS = ("b_shape",)


def inapplicable_options(recipe: Recipe) -> list[str]:
    applies = {"b_shape": recipe.operands == 2, "inplace": recipe.elementwise}
    return ["input", "fusion", *(name for name in applies if not applies[name])]


def add_op_command(app: typer.Typer, recipe: Recipe) -> None:
    def command(
        cases: CaseOptions,
        method: MethodOptions,
        actions: ActionOptions,
        gate: GateOptions,
        output: OutputOptions,
        **parameters: Texts,
    ) -> None:
        from ggbench.cli.expand import expand_cases
        from ggbench.cli.graphs import op_workloads
        from ggbench.cli.measuring import measure_and_report

        workloads = op_workloads(recipe, cases, parameters)
        measure_and_report(expand_cases(workloads, cases), method, actions, gate, output)

    app.command(
        recipe.name,
        short_help=recipe.summary,
        help=f"{recipe.summary} The default shape is {recipe.default_shape}.",
        epilog=examples(*(f"{recipe.name} {example}" for example in recipe.examples)),
    )(with_option_groups(command, inapplicable_options(recipe), [*map(_option, recipe.parameters)]))


def _option(parameter: Parameter) -> inspect.Parameter:
    default = f" [default: {parameter.default}]" if parameter.default else ""
    annotation = Annotated[Texts, option(_METAVARS[parameter.kind], parameter.help + default)]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(parameter.name, kind, default=None, annotation=annotation)


def expr(
    expression: Annotated[str, typer.Argument(metavar="EXPRESSION", help="Such as silu(a*b+c).")],
    cases: CaseOptions,
    method: MethodOptions,
    actions: ActionOptions,
    gate: GateOptions,
    output: OutputOptions,
) -> None:
    """A chain of element-wise ops, fused or not.

    Names are input tensors. Numbers, + - * /, brackets and the unary ops make the graph.
    """
    from ggbench.cli.expand import expand_cases
    from ggbench.cli.graphs import expression_workloads
    from ggbench.cli.measuring import measure_and_report

    workloads = expression_workloads(expression, cases)
    measure_and_report(expand_cases(workloads, cases), method, actions, gate, output)


def suite(
    name: Annotated[
        str, typer.Argument(metavar="NAME_OR_FILE", help="quick, dtypes, llm or a TOML file.")
    ],
    cases: CaseOptions,
    method: MethodOptions,
    actions: ActionOptions,
    gate: GateOptions,
    output: OutputOptions,
) -> None:
    """A list of cases as one run. Options override the file's."""
    from ggbench.cli.measuring import measure_and_report
    from ggbench.cli.suites import read_suite

    measure_and_report(*read_suite(name, cases, method), actions, gate, output)
