"""Writes docs/performance.md and its plots from the runs in results/reference/."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from ggbench.records.reading import read_run
from ggbench.records.run import CaseRecord, Comparison, Run
from ggbench.reports import machine, names
from ggbench.reports.layout import MISSING, Column, Table, as_markdown, as_text
from ggbench.reports.report import RunReport
from ggbench.units import format_mib, significant, time_unit

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "results/reference"
PEERS = ("torch", "ggml", "numpy")
_VERDICT_MARKS = {"same": " (same)", "inconclusive": " (?)"}
_STUDIES = {
    "equal": "our kernel against itself",
    "equal-ggml": "two copies of one ggml build",
    "slowed": "our kernel against itself, slowed by 10%",
}


def load(*prefixes: str) -> list[Run]:
    return [read_run(path) for p in prefixes for path in sorted(REFERENCE.glob(f"{p}*.json"))]


def races(runs: Sequence[Run]) -> Iterator[tuple[CaseRecord, dict[str, Comparison]]]:
    """Each of our cases, with its comparison against each peer."""
    for run in runs:
        for index, case in enumerate(run.cases):
            if case.backend == "cpu" and case.fusion is not False:
                against = (c for c in run.comparisons if c.baseline == index)
                yield case, {b: c for c in against if (b := run.cases[c.case].backend) != "cpu"}


def title(case: CaseRecord) -> str:
    return f"{names.op_name(case)}, {names.shape_name(case)}"


def duration(case: CaseRecord) -> str:
    unit, scale = time_unit(case.median_s or 0)
    return f"{significant((case.median_s or 0) * scale)} {unit}"


def table(titles: Sequence[str], rows: list[list[str]], text_columns: int) -> str:
    columns = [Column(name, numeric=n >= text_columns) for n, name in enumerate(titles)]
    return as_markdown([Table(columns, rows)]).rstrip()


def speed_table(*prefixes: str) -> str:
    found = list(races(load(*prefixes)))
    peers = [peer for peer in PEERS if any(peer in against for _, against in found)]
    rows = []
    for case, against in found:
        share = f"{case.ceiling_share:.0%}" if case.ceiling_share else MISSING
        rows.append(
            [title(case), case.dtype, duration(case), significant(case.bandwidth_gbs or 0), share]
        )
        for comparison in map(against.get, peers):
            mark = _VERDICT_MARKS.get(str(comparison.verdict), "") if comparison else ""
            rows[-1].append(
                f"{significant(comparison.time_ratio)}x{mark}" if comparison else MISSING
            )
    return table(["case", "dtype", "our time", "GB/s", "of copy", *peers], rows, 2)


def memory_table() -> str:
    rows = [
        [
            title(case) + (", in place" if case.inplace else ""),
            case.dtype,
            *(format_mib(size or 0) for size in (case.planned_bytes, case.host_peak_bytes)),
            str(case.verified),
        ]
        for case, _ in races(load("demo", "memory", "fusion-silu"))
    ]
    return table(["case", "dtype", "tensors (MiB)", "host peak (MiB)", "verified"], rows, 2)


def losses() -> str:
    lines = [
        f"- {title(case)}, {case.dtype}: {peer} takes {significant(c.time_ratio)}x our time "
        f"({c.verdict})."
        for case, against in races(load(""))
        for peer, c in against.items()
        if c.time_ratio < 1
    ]
    return "\n".join(lines) or "In these runs no peer took less time than our kernels."


def study_table() -> str:
    rows = []
    for name, about in _STUDIES.items():
        study = json.loads((REFERENCE / f"studies/{name}.json").read_text())
        counts = [study["verdicts"].get(v, 0) for v in ("faster", "slower", "same", "inconclusive")]
        rows.append([about, *map(str, (study["rounds"], study["trials"], *counts))])
    return table(["pair", "rounds", "trials", "faster", "slower", "same", "inconclusive"], rows, 1)


def transcript(name: str) -> str:
    run = read_run(REFERENCE / f"{name}.json")
    return f"```console\n$ {run.command}\n{as_text(RunReport(run).blocks(for_sharing=False))}```"


def page() -> str:
    main, (demo,) = read_run(REFERENCE / "main.json"), load("demo")
    whole_s = json.loads((REFERENCE / "studies/whole-command.json").read_text())["seconds"]
    versions = {
        k: v for run in load("peers", "sweep") for k, v in machine.all_versions(run).items()
    }
    (fused,) = load("fusion-silu")
    unfused = (c for c in fused.comparisons if fused.cases[c.case].fusion is False)
    savings = (c for c in unfused if fused.cases[c.baseline].fusion)
    return (
        (Path(__file__).parent / "performance_template.md")
        .read_text(encoding="utf-8")
        .format(
            machine=machine.machine_sentence(main.environment),
            versions=machine.versions_text(versions),
            arithmetic=speed_table("binary", "peers"),
            halving=significant(demo.comparisons[0].time_ratio),
            sweep=speed_table("sweep-f32", "sweep-f16"),
            ops=speed_table("ops"),
            chains=speed_table("fusion", "unary"),
            unfused=" and ".join(
                f"{significant(c.time_ratio)}x in {fused.cases[c.case].dtype}" for c in savings
            ),
            memory=memory_table(),
            whole_s=significant(whole_s),
            whole_ratio=round(whole_s / (main.cases[0].median_s or 0)),
            losses=losses(),
            studies=study_table(),
            builds=transcript("builds"),
        )
    )


def main() -> None:
    from ggbench.reports.plots import results_picture

    (ROOT / "docs/performance.md").write_text(page(), encoding="utf-8")
    for name in ("sweep-f32", "sweep-f16"):
        rows = RunReport(read_run(REFERENCE / f"{name}.json")).rows
        (ROOT / f"docs/{name}.png").write_bytes(results_picture(rows, "png"))


if __name__ == "__main__":
    main()
