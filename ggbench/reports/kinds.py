"""Which report a saved run gets."""

import pkgutil

from ggbench.records.run import Run
from ggbench.reports.report import RunReport
from ggbench.reports.reviews import ReviewReport


def report_of(run: Run, with_footer: bool = False) -> RunReport:
    kind: type[RunReport] = ReviewReport if run.review else RunReport
    if run.model and run.estimates:  # by name, since that package builds on this one
        adds_up_ops = run.estimates[0].case is None and bool(run.cases)
        name = "summed_report:SummedReport" if adds_up_ops else "report:ModelReport"
        kind = pkgutil.resolve_name(f"ggbench.model.{name}")
    return kind(run, with_footer=with_footer)
