"""A conformance run as a matrix, with its failures under it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from ggbench.ops.dtypes import QUANTISED
from ggbench.records.checks import Outcome
from ggbench.records.run import SCHEMA
from ggbench.reports.formats import Sheet
from ggbench.reports.layout import MISSING, Block, Column, Heading, Statements, Table, Verbatim

_STATUSES = ("passed", "unsupported", "wrong", "failed")


@dataclass(frozen=True)
class CheckReport:
    seed: int
    outcomes: list[Outcome]

    def blocks(self, for_sharing: bool) -> list[Block]:
        targets: dict[str, list[Outcome]] = {}
        for outcome in self.outcomes:
            build = f":{outcome.build}" if outcome.build else ""
            targets.setdefault(f"{outcome.backend}{build} on {outcome.device}", []).append(outcome)
        blocks: list[Block] = []
        for title, outcomes in targets.items():
            reasons = Counter(o.reason for o in outcomes if o.status == "unsupported")
            blocks += [Heading(f"{title}: {_counts(outcomes)}"), *_matrices(outcomes)]
            blocks.append(
                Statements([f"{n} unsupported: {reason}" for reason, n in reasons.items()])
            )
            for o in outcomes:
                if o.command:
                    blocks += [Statements([fault_sentence(o)]), Verbatim([o.command])]
        legend = (
            "Cells count passed/unsupported/wrong cases; a crash counts as wrong. Bound used "
            "is the farthest that a passed result lay from the correctly rounded one, as a share "
            "of what its op allows. It is not what the dtype itself loses by rounding."
        )
        return [*blocks, Statements([legend, f"Seed {self.seed}: {_counts(self.outcomes)}."])]

    def document(self) -> object:
        counts = Counter[str](outcome.status for outcome in self.outcomes)
        totals = {status: counts[status] for status in _STATUSES}
        return {"schema": SCHEMA, "seed": self.seed, "totals": totals, "cases": self.outcomes}

    def sheet(self) -> Sheet:
        columns = [name for name in Outcome.__struct_fields__ if name != "largest_error"]
        return Sheet(columns, [{name: getattr(o, name) for name in columns} for o in self.outcomes])


def fault_sentence(o: Outcome) -> str:
    return f"{o.op} {o.dtype} case {o.case} ({o.about}) - {o.status}: {o.reason}"


def _counts(outcomes: Sequence[Outcome]) -> str:
    counts = Counter[str](outcome.status for outcome in outcomes)
    shown = [status for status in _STATUSES if counts[status] or status != "failed"]
    return ", ".join(f"{counts[status]} {status}" for status in shown)


def _matrices(outcomes: Sequence[Outcome]) -> list[Table]:
    """Tabulate the floats by op, and the quantised types that were tried by dtype.

    Many ops take a few floats, and a few ops take many quantised types.
    """
    tried = {outcome.dtype for outcome in outcomes if outcome.status != "unsupported"}
    floats = [outcome for outcome in outcomes if outcome.dtype not in QUANTISED]
    quantised = [o for o in outcomes if o.dtype in QUANTISED and o.dtype in tried]
    tables = _matrix(floats, "op", "dtype"), _matrix(quantised, "dtype", "op")
    return [table for table in tables if table.rows]


def _matrix(outcomes: Sequence[Outcome], down: str, across: str) -> Table:
    row_of, column_of = attrgetter(down), attrgetter(across)
    columns, rows = list(dict.fromkeys(map(column_of, outcomes))), []
    for name in dict.fromkeys(map(row_of, outcomes)):
        own, cells = [outcome for outcome in outcomes if row_of(outcome) == name], []
        for column in columns:
            counts = Counter(outcome.status for outcome in own if column_of(outcome) == column)
            cell = (
                f"{counts['passed']}/{counts['unsupported']}/{counts['wrong'] + counts['failed']}"
            )
            cells.append(cell if counts else MISSING)
        shares = [o.bound_used for o in own if o.bound_used is not None]
        rows.append([name, *cells, f"{max(shares):.0%}" if shares else MISSING])
    figures = [*columns, "bound used"]
    return Table([Column(down), *(Column(figure, numeric=True) for figure in figures)], rows)
