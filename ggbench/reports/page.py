"""One self-contained HTML page: the conclusion, then pictures, then details that fold away."""

import base64
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from ggbench.reports import colours, gates, machine, names, sentences, tables
from ggbench.reports.changes import Change, advice, speed_scale
from ggbench.reports.comparison import ComparisonReport
from ggbench.reports.conclusions import conclusions
from ggbench.reports.export import ExportReport
from ggbench.reports.formats import Renderable
from ggbench.reports.history import HistoryReport
from ggbench.reports.kinds import report_of
from ggbench.reports.layout import Block, Column, Statements, Table, Verbatim, printable
from ggbench.reports.names import Row
from ggbench.reports.panels import panels
from ggbench.reports.plans import PlanReport
from ggbench.reports.report import JobReport, RunReport
from ggbench.reports.sharing import without_homes
from ggbench.units import enumerated, plural, significant, time_unit

MOST_PICTURED_RUNS, MOST_CHARTED_CHANGES = 20, 60
_MOST_OPEN_PANELS, _MOST_PANEL_LINES, _MOST_IN_A_TITLE = 8, 512, 4
_BETWEEN = "The runs against the first one"
Section = dict[str, object]


def html_page(
    report: Renderable,
    title: str | None = None,
    between: ComparisonReport | None = None,
    on_progress: Callable[[float, str], None] = lambda *_: None,
) -> str:
    """`between` compares the runs with one another, where `report` compares within them."""
    page: Section = {"title": "ggbench", "blocks": [], "sections": []}
    if isinstance(report, ComparisonReport):
        runs = [*map(report_of, report.matching.runs)]
        warnings = [*report.machine_differences(), *report.unmatched(), *report.warnings()]
        page |= _summary(report, *report.findings, [*_between_notes(between), *warnings])
        details = [{"title": "The comparison in full", "blocks": report.blocks(for_sharing=False)}]
        if between:
            details.append({"title": _BETWEEN, "blocks": between.blocks(for_sharing=False)})
        page["sections"] = [*details, *_run_sections(runs, on_progress)]
    elif isinstance(report, HistoryReport):
        page |= {"title": report.title, "conclusion": [Statements(report.conclusion())]}
        page["pictures"] = _encoded({"Each case's time, run by run": report.picture("svg")})
        page["blocks"] = report.blocks(for_sharing=True)[1:-1]
    elif isinstance(report, ExportReport) and len(report.runs) == 1:
        return html_page(report_of(report.runs[0]), title)
    elif isinstance(report, ExportReport):
        page["title"] = plural(len(report.runs), "run")
        page["conclusion"] = [Statements(["These runs are not compared. Each has its own below."])]
        page["sections"] = _run_sections([*map(report_of, report.runs)], on_progress)
    elif isinstance(report, JobReport):
        page |= {"title": report.title, "conclusion": [Statements(report.conclusion)]}
        page["blocks"] = report.blocks(for_sharing=True)[1:]
        if charted := report.charted:
            page["chart"] = _chart(report.rows, charted)
        else:
            page["sections"] = [{"title": "Pictures", "pictures": _pictures(report)}]
    elif isinstance(report, RunReport) and report.rows and not isinstance(report, PlanReport):
        warnings = [f"Warning: {text}" for text in report.run.warnings]
        page |= _summary(report, report.rows, report.changes, warnings)
        page["blocks"] = [] if report.changes else tables.case_tables(report.rows)
        page["sections"] = [
            {"title": "All figures", "blocks": _figures(report)},
            {"title": "Pictures", "pictures": _pictures(report)},
            {"title": "Machine and method", "blocks": _environment(report)},
        ]
    else:
        page["blocks"] = report.blocks(for_sharing=True)
    if title and title.strip():
        page["title"] = title
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(without_homes(value)) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(page)


def _summary(
    report: RunReport | ComparisonReport,
    rows: Sequence[Row],
    found: Sequence[Change],
    warnings: list[str],
) -> Section:
    runs = [report.run] if isinstance(report, RunReport) else report.matching.runs
    labels, what = {run.label for run in runs}, tables.title(rows)
    label = labels.pop() if len(labels) == 1 else None
    title = _contrast_title(rows, found) if found else label or what
    dates = " to ".join(
        dict.fromkeys(f"{f(run.created for run in runs):%Y-%m-%d}" for f in (min, max))
    )
    troubles = tables.trouble_notes([row for row in report.rows if row.case.reason], report.rows)
    incomplete = [] if all(run.complete for run in runs) else ["This is from an incomplete run."]
    verdict = [gates.headline(report.gate)] if report.gate else []
    findings = conclusions(rows, found) if found else [Statements(_extent_of_times(rows))]
    pictured = panels(rows, found) if len(rows) <= _MOST_PANEL_LINES else []
    about = [tables.UNEVEN_NOTE] if any(row.is_uneven for row in rows) else []
    about += report.pooling() if isinstance(report, ComparisonReport) else []
    about += [sentences.method_sentence(runs[0])] if len(runs) == 1 else []
    about += sentences.whose_kernels([row.case for row in rows])
    about += dict.fromkeys(machine.machine_sentence(run.environment) for run in runs)
    return {
        "title": title,
        "subtitle": ", ".join(part for part in (label, what, dates) if part and part != title),
        "conclusion": [Statements(verdict), *findings, Statements(report.gate_sentences())],
        "warnings": [*incomplete, *troubles, *warnings],
        "panels": pictured,
        "folds_panels": len(pictured) > _MOST_OPEN_PANELS,
        "chart": _chart(rows, found) if found else None,
        "about": about,
    }


def _contrast_title(rows: Sequence[Row], found: Sequence[Change]) -> str:
    cases, baselines = (
        [*dict.fromkeys(side)] for side in zip(*((c.case, c.baseline) for c in found), strict=True)
    )
    if len(baselines) == 1 and len(cases) <= _MOST_IN_A_TITLE:
        return f"{enumerated(cases)} against {baselines[0]}"
    return f"Compared by {enumerated(names.varying_settings(rows) or ['repeat'])}"


def _between_notes(between: ComparisonReport | None) -> list[str]:
    """Pooling must not hide that the same case took different times in different runs."""
    if not (
        moved := [c for c in between.changes if c.verdict in ("faster", "slower")]
        if between
        else []
    ):
        return []
    factor = significant(max(max(change.speed, 1 / change.speed) for change in moved))
    cases = plural(len({change.comparison.baseline for change in moved}), "case")
    return [f"{cases} changed in time between the runs, by up to {factor}x. See “{_BETWEEN}”."]


def _extent_of_times(rows: Sequence[Row]) -> list[str]:
    times = [row.case.median_s for row in rows if row.case.median_s]
    if not times:
        return ["Nothing was timed."]
    unit, scale = time_unit(min(times))
    extent = " to ".join(dict.fromkeys(significant(t * scale) for t in (min(times), max(times))))
    return [f"{plural(len(times), 'case')} gave verified results, in {extent} {unit} a call."]


def _chart(rows: Sequence[Row], found: Sequence[Change]) -> Section:
    """Describe a chart for the browser to draw, so that its text is readable at any width."""
    largest = sorted(found, key=lambda change: -abs(math.log(change.speed)))[:MOST_CHARTED_CHANGES]
    shown = [change for change in found if change in largest]
    low, high, ticks = speed_scale(shown)
    palette = colours.of_contrasts(rows, shown)

    def percent(speed: float) -> float:
        return round(100 * math.log(speed / low) / math.log(high / low), 2)

    marks = [
        {
            "label": change.shared or change.contrast,
            "text": f"{significant(change.speed)}x, {change.verdict}",
            "hint": change.sentence(),
            "colour": palette[change.contrast],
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
    return {
        "marks": marks,
        "ticks": {f"{t:g}x": percent(t) for t in ticks},
        "one": percent(1),
        "legend": palette,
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
    compared = [change.sentence() for change in report.changes]
    return [
        *tables.case_tables(rows),
        Statements(
            [*tables.notes(rows, rows), *compared, *advice(report.changes), *report.method()]
        ),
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
    return _encoded(pictures)


def _encoded(pictures: dict[str, bytes]) -> dict[str, str]:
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
