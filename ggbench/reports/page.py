"""One self-contained HTML page about some runs."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from ggbench.records.run import Run
from ggbench.reports import machine, plots
from ggbench.reports.comparison import ComparisonReport
from ggbench.reports.layout import Block, Column, Table, Verbatim, printable
from ggbench.reports.report import RunReport
from ggbench.reports.sharing import without_homes


def html_page(runs: Sequence[Run], comparison: ComparisonReport | None) -> str:
    sections = [_run_section(run) for run in runs]
    if comparison:
        pictures = {
            "Time and memory of the compared cases": plots.results_picture(comparison.rows, "svg")
        }
        sections.insert(
            0, _section("Comparison", comparison.blocks(for_sharing=False), pictures, [])
        )
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(without_homes(value)) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(sections=sections)


def _run_section(run: Run) -> dict[str, object]:
    report, pictures = RunReport(run), {}
    if any(case.status == "ok" for case in run.cases):
        pictures["Results"] = plots.results_picture(report.rows, "svg")
        pictures["The distribution of the samples"] = plots.samples_picture(report.rows, "svg")
    facts = {"id": run.id, "date": f"{run.created:%Y-%m-%d %H:%M %Z}", **machine.facts(run)}
    facts["load average"] = ", ".join(map(str, run.environment.load_average))
    rows = [*map(list, facts.items()), *(["warning", text] for text in run.warnings)]
    environment: list[Block] = [Table([Column("fact"), Column("value")], rows)]
    environment += [Verbatim([run.command])] if run.command else []
    title = f"Run {run.label or run.id}"
    return _section(title, report.blocks(for_sharing=False), pictures, environment)


def _section(
    title: str, blocks: list[Block], pictures: dict[str, bytes], environment: list[Block]
) -> dict[str, object]:
    encoded = {caption: base64.b64encode(svg).decode() for caption, svg in pictures.items()}
    return {"title": title, "blocks": blocks, "pictures": encoded, "environment": environment}
