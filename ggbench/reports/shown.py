"""What the Python interface returns: records that print as their tables, in a notebook too."""

from dataclasses import dataclass

from msgspec.structs import asdict

from ggbench.records.case import CaseRecord
from ggbench.records.compare import Matching
from ggbench.records.run import Comparison, Run
from ggbench.reports.comparison import ComparisonReport
from ggbench.reports.formats import Cell, Renderable
from ggbench.reports.kinds import report_of
from ggbench.reports.layout import as_markdown, as_text
from ggbench.reports.report import RunReport


class _Shown:
    __slots__ = ()

    def _report(self) -> Renderable:
        raise NotImplementedError

    def rows(self) -> list[dict[str, Cell]]:
        """The CSV's rows, as `pandas.DataFrame` takes them."""
        sheet = self._report().sheet()
        return [{column: row[column] for column in sheet.columns} for row in sheet.rows]

    def __repr__(self) -> str:
        return as_text(self._report().blocks(for_sharing=False)).rstrip()

    def _repr_markdown_(self) -> str:
        return as_markdown(self._report().blocks(for_sharing=False))


class _WithWarnings(RunReport):
    def method(self) -> list[str]:
        return [*super().method(), *(f"Warning: {text}" for text in self.run.warnings)]


class ShownRun(_Shown, Run):
    @classmethod
    def of(cls, run: Run) -> "ShownRun":
        return cls(**asdict(run))

    def _report(self) -> Renderable:
        return report_of(self) if self.job else _WithWarnings(self)


@dataclass(frozen=True, repr=False)
class ShownComparison(_Shown):
    _matching: Matching

    @property
    def cases(self) -> list[CaseRecord]:
        """The cases of all the runs, in order."""
        return self._matching.cases

    @property
    def comparisons(self) -> list[Comparison]:
        return self._matching.comparisons

    def _report(self) -> Renderable:
        return ComparisonReport(self._matching)
