"""Which report a saved run gets."""

from ggbench.records.run import Run
from ggbench.reports.report import RunReport
from ggbench.reports.reviews import ReviewReport


def report_of(run: Run, with_footer: bool = False) -> RunReport:
    return (ReviewReport if run.review else RunReport)(run, with_footer=with_footer)
