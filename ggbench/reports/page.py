"""One self-contained HTML page: the conclusion first, then a chart, then details that fold away."""

import base64
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from ggbench.records.deciding import FEW_COMPARISONS
from ggbench.reports import gates, machine, names, tables
from ggbench.reports.changes import Change, advice, bottom_line, speed_scale
from ggbench.reports.comparison import ComparisonReport
from ggbench.reports.export import ExportReport
from ggbench.reports.formats import Renderable
from ggbench.reports.kinds import report_of
from ggbench.reports.layout import Block, Column, Statements, Table, Verbatim, printable
from ggbench.reports.plans import PlanReport
from ggbench.reports.report import JobReport, RunReport
from ggbench.reports.sharing import without_homes
from ggbench.units import plural, significant, time_unit

MOST_PICTURED_RUNS, MOST_CHARTED_CHANGES = 20, 60
Section = dict[str, object]


def html_page(
    report: Renderable, on_progress: Callable[[float, str], None] = lambda *_: None
) -> str:
    page: Section = {"title": "ggbench", "blocks": [], "sections": []}
    if isinstance(report, ComparisonReport):
        runs = [*map(report_of, report.matching.runs)]
        page |= _summary(report, report.warnings(), report.unmatched())
        details = {"title": "The comparison in full", "blocks": report.blocks(for_sharing=False)}
        page["sections"] = [details, *_run_sections(runs, on_progress)]
    elif isinstance(report, ExportReport) and len(report.runs) == 1:
        return html_page(report_of(report.runs[0]))
    elif isinstance(report, ExportReport):
        page["title"] = plural(len(report.runs), "run")
        page["conclusion"] = ["These runs are not compared. Each has its own conclusion below."]
        page["sections"] = _run_sections([*map(report_of, report.runs)], on_progress)
    elif isinstance(report, JobReport):
        page |= {"title": report.title, "conclusion": report.conclusion}
        page["blocks"] = report.blocks(for_sharing=True)[1:]
        if charted := report.charted:
            page["chart"] = _chart(charted, [*dict.fromkeys(c.contrast for c in charted)])
        else:
            page["sections"] = [{"title": "Pictures", "pictures": _pictures(report)}]
    elif isinstance(report, RunReport) and report.rows and not isinstance(report, PlanReport):
        page |= _summary(report, [f"Warning: {text}" for text in report.run.warnings], [])
        page["blocks"] = [] if report.changes else tables.case_tables(report.rows)
        page["sections"] = [
            {"title": "All figures", "blocks": _figures(report)},
            {"title": "Pictures", "pictures": _pictures(report)},
            {"title": "Machine and method", "blocks": _environment(report)},
        ]
    else:
        page["blocks"] = report.blocks(for_sharing=True)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(without_homes(value)) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(page)


def _summary(
    report: RunReport | ComparisonReport, warnings: list[str], notes: list[str]
) -> Section:
    rows, found = report.rows, report.changes
    contrasts = list(dict.fromkeys(change.contrast for change in found))
    label = rows[0].run.label if isinstance(report, RunReport) else None
    what = tables.title(rows)
    dates = dict.fromkeys(f"{row.run.created:%Y-%m-%d}" for row in (rows[0], rows[-1]))
    varied = " and ".join(t for t in names.varying(rows) if t not in ("op", "shape"))
    troubles = tables.trouble_notes([row for row in rows if row.case.reason], rows)
    few = len(contrasts) <= FEW_COMPARISONS
    title = label or (" and ".join(contrasts) if few else f"Compared by {varied}")
    incomplete = (
        [] if all(row.run.complete for row in rows) else ["This is from an incomplete run."]
    )
    verdict = [gates.headline(report.gate)] if report.gate else []
    return {
        "title": title or what,
        "subtitle": f"{what}, {' to '.join(dates)}" if title else " to ".join(dates),
        "conclusion": [*verdict, *_conclusion(report), *report.gate_sentences()],
        "warnings": [*incomplete, *troubles, *advice(found), *notes, *warnings],
        "chart": _chart(found, contrasts) if found else None,
    }


def _conclusion(report: RunReport | ComparisonReport) -> list[str]:
    rows, found = report.rows, report.changes
    if found:
        return bottom_line(found) or [change.sentence() for change in found]
    times = [row.case.median_s for row in rows if row.case.median_s]
    if not times:
        return ["Nothing was timed."]
    unit, scale = time_unit(min(times))
    extent = " to ".join(dict.fromkeys(significant(t * scale) for t in (min(times), max(times))))
    return [f"{plural(len(times), 'case')} gave verified results, in {extent} {unit} a call."]


def _chart(found: Sequence[Change], contrasts: list[str]) -> Section:
    """Describe a chart for the browser to draw, so that its text is readable at any width."""
    largest = sorted(found, key=lambda change: -abs(math.log(change.speed)))[:MOST_CHARTED_CHANGES]
    shown = [change for change in found if change in largest]
    low, high, ticks = speed_scale(shown)

    def percent(speed: float) -> float:
        return round(100 * math.log(speed / low) / math.log(high / low), 2)

    marks = [
        {
            "label": change.shared or change.contrast,
            "text": f"{significant(change.speed)}x {change.verdict}",
            "hint": change.sentence(),
            "colour": contrasts.index(change.contrast),
            "at": percent(change.speed),
            "ends": [*map(percent, change.bar(low, high))],
        }
        for change in shown
    ]
    cut = (
        f"These are the {len(shown)} largest of {len(found):,} changes."
        if len(shown) < len(found)
        else ""
    )
    legend = {contrasts.index(change.contrast): change.contrast for change in shown}
    return {
        "marks": marks,
        "ticks": {f"{t:g}x": percent(t) for t in ticks},
        "one": percent(1),
        "legend": legend,
        "cut": cut,
    }


def _run_sections(
    reports: Sequence[RunReport], on_progress: Callable[[float, str], None]
) -> list[Section]:
    sections: list[Section] = []
    for number, report in enumerate(reports, 1):
        run, pictured = report.run, len(reports) - number < MOST_PICTURED_RUNS
        what = f"{names.measured(run.cases)}, {run.created:%Y-%m-%d %H:%M}"
        blocks = [*report.blocks(for_sharing=False), *_environment(report)]
        if not pictured:
            blocks.append(Statements([f"Only the last {MOST_PICTURED_RUNS} runs have pictures."]))
        warned = f" ({plural(len(run.warnings), 'warning')})" if run.warnings else ""
        title = (f"{run.label}: {what}" if run.label else what) + warned
        sections.append(
            {"title": title, "blocks": blocks, "pictures": _pictures(report) if pictured else {}}
        )
        done = max(0, number - max(0, len(reports) - MOST_PICTURED_RUNS))  # pictures take the time
        on_progress(
            max(done, 0.1) / min(len(reports), MOST_PICTURED_RUNS),
            f"run {number} of {len(reports)}",
        )
    return sections


def _figures(report: RunReport) -> list[Block]:
    rows = report.rows
    sentences = [change.sentence() for change in report.changes]
    return [
        *tables.case_tables(rows),
        Statements([*tables.notes(rows, rows), *sentences, *report.method()]),
    ]


def _pictures(report: RunReport) -> dict[str, str]:
    from ggbench.reports import plots  # matplotlib is slow to import

    if not any(case.status == "ok" for case in report.run.cases):
        return {}
    if isinstance(report, JobReport):
        pictures = {report.title: report.picture("svg")}
    else:
        pictures = {
            "The cases' figures": plots.results_picture(report.rows, "svg"),
            "The distribution of the samples": plots.samples_picture(report.rows, "svg"),
        }
    return {caption: base64.b64encode(svg).decode() for caption, svg in pictures.items()}


def _environment(report: RunReport) -> list[Block]:
    run = report.run
    facts = {"id": run.id, "date": f"{run.created:%Y-%m-%d %H:%M %Z}", **machine.facts(run)}
    facts["load average"] = ", ".join(map(str, run.environment.load_average))
    rows = [*map(list, facts.items()), *(["warning", text] for text in run.warnings)]
    return [
        Table([Column("fact"), Column("value")], rows),
        Verbatim([run.command] if run.command else []),
    ]
