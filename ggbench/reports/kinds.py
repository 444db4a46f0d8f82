"""Chooses the report of a saved run."""

import pkgutil

from ggbench.records.run import JOBS, Run
from ggbench.reports.report import RunReport


def report_of(run: Run, with_footer: bool = False) -> RunReport:
    make = pkgutil.resolve_name(JOBS[run.job]) if run.job else RunReport
    report: RunReport = make(run, with_footer=with_footer)
    return report
