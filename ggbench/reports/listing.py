"""Saved runs, one line each."""

from dataclasses import dataclass

from ggbench.records.run import Run
from ggbench.reports.formats import Cell, Sheet
from ggbench.reports.kinds import report_of
from ggbench.reports.layout import Block, Column, Table

_COLUMNS = ["id", "label", "created", "complete", "machine", "measured", "cases"]


@dataclass(frozen=True)
class ListingReport:
    runs: list[Run]

    def blocks(self, for_sharing: bool) -> list[Block]:
        def cut(text: str, width: int) -> str:
            return text if for_sharing or len(text) <= width else text[: width - 1] + "…"

        rows = [
            [
                run.id[:8],
                f"{run.created:%Y-%m-%d %H:%M}",
                cut(run.label or "", 14),
                cut(machine_name(run), 12),
                cut(("" if run.complete else "(incomplete) ") + report_of(run).subject, 26),
            ]
            for run in self.runs
        ]
        titles = ("id", "date (UTC)", "label", "machine", "measured")
        return [Table([Column(title) for title in titles], rows)] if rows else []

    def document(self) -> object:
        return self.sheet().rows

    def sheet(self) -> Sheet:
        def cells(run: Run) -> list[Cell]:
            created = run.created.isoformat(timespec="seconds")
            return [
                run.id,
                run.label,
                created,
                run.complete,
                machine_name(run),
                report_of(run).subject,
                len(run.cases),
            ]

        return Sheet(_COLUMNS, [dict(zip(_COLUMNS, cells(run), strict=True)) for run in self.runs])


def machine_name(run: Run) -> str:
    """The cards that the run used, then the processor."""
    cards = (case.device_name for case in run.cases if case.device_name and case.device != "cpu")
    return ", ".join(dict.fromkeys([*cards, run.environment.processor]))
