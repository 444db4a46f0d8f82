"""Several runs for use elsewhere."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from ggbench.records.run import SCHEMA, Run
from ggbench.reports.changes import Change
from ggbench.reports.formats import Sheet
from ggbench.reports.kinds import report_of
from ggbench.reports.layout import Block, Column, Table
from ggbench.reports.names import Row
from ggbench.reports.report import RunReport
from ggbench.reports.sharing import data_without_homes
from ggbench.reports.sheets import sample_sheet, summary_sheet


@dataclass(frozen=True)
class ExportReport:
    runs: list[Run]
    content: Literal["runs", "summary", "samples"] = "runs"

    def blocks(self, for_sharing: bool) -> list[Block]:
        if self.content == "runs":
            return [block for run in self.runs for block in report_of(run).blocks(for_sharing=True)]
        sheet = self.sheet()
        cells = [
            ["" if row[c] is None else str(row[c]) for c in sheet.columns] for row in sheet.rows
        ]
        return [Table([Column(name) for name in sheet.columns], cells)]

    def document(self) -> object:
        content = {self.content: self.runs if self.content == "runs" else self.sheet().rows}
        return data_without_homes(msgspec.to_builtins({"schema": SCHEMA, **content}))

    def sheet(self) -> Sheet:
        reports = [RunReport(run) for run in self.runs]
        if self.content == "summary":
            return summary_sheet([each for report in reports for each in _results(report)])
        sheets = [sample_sheet(r.rows) if self.content == "samples" else r.sheet() for r in reports]
        return Sheet(sheets[0].columns, [row for sheet in sheets for row in sheet.rows])


def _results(report: RunReport) -> list[tuple[Row, Change | None]]:
    """Give each case with its first comparison."""
    first = {change.comparison.case: change for change in reversed(report.changes)}
    return [(row, first.get(number)) for number, row in enumerate(report.rows)]
