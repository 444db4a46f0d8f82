"""One command for each op in the catalog."""

from collections.abc import Iterable

import typer

from ggbench.cli.options import CaseOptions, OutputOptions, RunOptions, with_option_groups
from ggbench.ops.recipe import Recipe


def add_op_command(app: typer.Typer, recipe: Recipe) -> None:
    def command(cases: CaseOptions, run: RunOptions, output: OutputOptions) -> None:
        from ggbench.cli.expand import expand_cases
        from ggbench.cli.measuring import measure_and_report

        measure_and_report(expand_cases(recipe, cases), run, output)

    applies = {"b_shape": recipe.operands == 2, "inplace": recipe.elementwise}
    app.command(
        recipe.name,
        help=recipe.summary,
        epilog=examples(f"{recipe.name} {example}" for example in recipe.examples),
    )(with_option_groups(command, without=[name for name in applies if not applies[name]]))


def examples(commands: Iterable[str]) -> str:
    # \b keeps the help formatter from rewrapping the lines.
    return "\n".join(["\b", "Examples:", *(f"  ggbench {command}" for command in commands)])
