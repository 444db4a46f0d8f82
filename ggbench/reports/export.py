"""Several runs for use elsewhere."""

from dataclasses import dataclass

import msgspec

from ggbench.records.run import SCHEMA, Run
from ggbench.reports.formats import Sheet
from ggbench.reports.kinds import report_of
from ggbench.reports.layout import Block, Column, Table
from ggbench.reports.report import RunReport
from ggbench.reports.sharing import data_without_homes
from ggbench.reports.sheets import sample_sheet


@dataclass(frozen=True)
class ExportReport:
    runs: list[Run]
    samples: bool = False

    def blocks(self, for_sharing: bool) -> list[Block]:
        if not self.samples:
            return [block for run in self.runs for block in report_of(run).blocks(for_sharing=True)]
        sheet = self.sheet()
        cells = [
            ["" if row[c] is None else str(row[c]) for c in sheet.columns] for row in sheet.rows
        ]
        return [Table([Column(name) for name in sheet.columns], cells)]

    def document(self) -> object:
        content = {"samples": self.sheet().rows} if self.samples else {"runs": self.runs}
        return data_without_homes(msgspec.to_builtins({"schema": SCHEMA, **content}))

    def sheet(self) -> Sheet:
        reports = [RunReport(run) for run in self.runs]
        sheets = [sample_sheet(r.rows) if self.samples else r.sheet() for r in reports]
        return Sheet(sheets[0].columns, [row for sheet in sheets for row in sheet.rows])
