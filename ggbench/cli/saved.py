"""What the commands on saved runs do."""

import contextlib
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import typer

from ggbench.cli import judging, parsing, terminal
from ggbench.cli.options import FilterOptions, GateOptions, OutputOptions
from ggbench.cli.output import Destination
from ggbench.files import require_writable, write_atomically
from ggbench.ops.errors import InputError, quoted
from ggbench.records.archive import Archive
from ggbench.records.compare import DEFAULT_DRIFT, match_runs
from ggbench.records.gate import Finding
from ggbench.records.run import Run
from ggbench.reports.comparison import ComparisonReport
from ggbench.reports.export import ExportReport
from ggbench.reports.listing import ListingReport, machine_name
from ggbench.reports.report import RunReport


def archive(folder: Path) -> Archive:
    return Archive(folder, terminal.warn)


def list_runs(saved: Archive, filters: FilterOptions, output: OutputOptions) -> None:
    destination = Destination.choose(output)
    if filters.limit is not None and filters.limit < 1:
        raise InputError(f"--limit must be 1 or more, not {filters.limit}.")
    wanted = {
        "op": [text.lower() for text in parsing.split_list("--op", filters.op or [])],
        "dtype": [
            *map(parsing.parse_dtype_label, parsing.split_list("--dtype", filters.dtype or []))
        ],
        "backend": [
            text.lower() for text in parsing.split_list("--backend", filters.backend or [])
        ],
    }
    try:
        since = date.fromisoformat(filters.since) if filters.since else date.min
    except ValueError:
        raise InputError(
            f"cannot read the date {quoted(str(filters.since))}. Write 2026-01-31."
        ) from None

    def matches(run: Run) -> bool:
        texts = (filters.label, run.label or ""), (filters.machine, machine_name(run))
        return (
            run.created.date() >= since
            and all(part is None or part.casefold() in text.casefold() for part, text in texts)
            and any(
                all(not values or getattr(case, key) in values for key, values in wanted.items())
                for case in run.cases
            )
        )

    runs = [run for run in saved.runs if matches(run)][-(filters.limit or 0) :]
    if not runs:
        which = "matches the filters" if saved.runs else "is saved yet"
        terminal.tell(f"No run in {saved.folder} {which}.")
    destination.send(ListingReport(runs))


def show(saved: Archive, name: str, output: OutputOptions, plot: Path | None) -> None:
    Destination.choose(output, plot=plot).send(RunReport(saved.find(name), with_footer=True))


def compare(
    saved: Archive,
    names: Sequence[str],
    baseline_texts: Sequence[str],
    drift: str,
    gate_options: GateOptions,
    output: OutputOptions,
    plot: Path | None,
) -> None:
    destination, gate = Destination.choose(output, plot=plot), judging.parse_gate(gate_options)
    baseline = dict(judging.parse_baseline(baseline_texts, also=("run", "label", "id")))
    runs = [saved.find(name) for name in names] or saved.latest(2)
    for key in baseline.keys() & {"run", "label", "id"}:
        runs = _baseline_first(runs, saved, baseline.pop(key))
    if len(runs) == 1 and len(runs[0].cases) < 2:
        raise InputError("that run has one case, so it needs another. Name a second run.")
    if gate and len(runs) == 1 and not runs[0].complete:
        raise InputError("that run was interrupted, so the gate cannot judge it. Measure again.")
    if gate and "latest" in names and runs[0] in runs[1:]:
        raise InputError("`latest` is the baseline itself. Was the new run measured and saved?")
    matching = match_runs(runs, baseline, judging.parse_percent("--drift", drift))
    result = None
    if gate:
        known = [Finding("missing", index) for index in matching.unreached]
        known += [Finding("broken", index) for index in matching.newly_broken]
        result = gate.judge(matching.cases, matching.pairs, matching.comparisons, known)
    destination.send(ComparisonReport(matching, result))
    if result and not result.passed:
        raise typer.Exit(1)


def export(
    saved: Archive, names: Sequence[str], everything: bool, samples: bool, output: OutputOptions
) -> None:
    destination = Destination.choose(output, default="csv")
    destination.send(ExportReport(_chosen(saved, names, everything), samples))


def report(saved: Archive, names: Sequence[str], everything: bool, path: Path) -> None:
    from ggbench.reports.page import html_page

    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report is a web page, so {path} should end in .html.")
    require_writable(path)
    runs, comparison = _chosen(saved, names, everything), None
    if len(runs) > 1:
        with contextlib.suppress(InputError):  # runs of different work still make a page
            comparison = ComparisonReport(match_runs(runs, {}, DEFAULT_DRIFT))
    write_atomically(path, html_page(runs, comparison).encode())
    terminal.tell(f"Wrote {path}")


def _chosen(saved: Archive, names: Sequence[str], everything: bool) -> list[Run]:
    if names and everything:
        raise InputError("--all already takes every run. Name runs or pass --all, not both.")
    if everything:
        return saved.runs or saved.latest(1)
    return list({run.id: run for run in map(saved.find, names or ["latest"])}.values())


def _baseline_first(runs: Sequence[Run], saved: Archive, name: str) -> list[Run]:
    labelled = [run for run in runs if run.label == name]
    chosen = labelled[0] if len(labelled) == 1 else saved.find(name)
    return [chosen, *(run for run in runs if run.id != chosen.id)]
