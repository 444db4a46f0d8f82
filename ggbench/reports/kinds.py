"""Which report a saved run gets."""

from ggbench.records.run import Run
from ggbench.reports.models import ModelReport
from ggbench.reports.report import RunReport
from ggbench.reports.reviews import ReviewReport


def report_of(run: Run, with_footer: bool = False) -> RunReport:
    kind = ReviewReport if run.review else ModelReport if run.model and run.estimates else RunReport
    return kind(run, with_footer=with_footer)
