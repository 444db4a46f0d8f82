from datetime import date
from typing import Annotated

from ggbench.cases.options import count
from ggbench.cli import terminal
from ggbench.cli.options import (
    RESULTS,
    OutputOptions,
    ResultsDir,
    Text,
    option,
    taking,
)
from ggbench.cli.output import Destination
from ggbench.ops.errors import InputError, quoted
from ggbench.ops.options import SAVED_DTYPES, WORDS, Option
from ggbench.records.archive import Archive
from ggbench.records.run import Run
from ggbench.reports.listing import ListingReport, machine_name

EXAMPLES = ("--op add --dtype f16",)
_FIELDS = [
    Option(name, syntax, f"Only runs with one of these {name}s.")
    for name, syntax in (("op", WORDS), ("dtype", SAVED_DTYPES), ("backend", WORDS))
]
_LIMIT = count("limit", 1, 10**18, "Only the latest N.")


@taking({"Options": [*_FIELDS, _LIMIT]})
def command(
    output: OutputOptions,
    label: Annotated[Text, option("TEXT", "Only runs whose label contains this.")] = None,
    machine: Annotated[Text, option("TEXT", "Only runs on a processor or card so named.")] = None,
    since: Annotated[Text, option("DATE", "Only runs from this day on: 2026-01-31.")] = None,
    results_dir: ResultsDir = RESULTS,
    **given: object,
) -> None:
    destination = Destination.choose(output, results_dir=results_dir)
    saved = Archive(results_dir, terminal.warn)
    wanted, limit = {field.name: field.values(given) for field in _FIELDS}, _LIMIT.value(given)
    try:
        first_day = date.fromisoformat(since) if since else date.min
    except ValueError:
        raise InputError(f"cannot read the date {quoted(str(since))}. Write 2026-01-31.") from None

    def matches(run: Run) -> bool:
        texts = (label, run.label or ""), (machine, machine_name(run))
        return (
            run.created.date() >= first_day
            and all(part is None or part.casefold() in text.casefold() for part, text in texts)
            and any(
                all(not values or getattr(case, key) in values for key, values in wanted.items())
                for case in run.cases
            )
        )

    runs = [run for run in saved.runs if matches(run)][-(limit or 0) :]
    if not runs:
        terminal.tell(
            f"No run in {saved.folder} {'matches the filters' if saved.runs else 'is saved yet'}."
        )
    destination.send(ListingReport(runs))
