"""Writes docs/performance.md, its plots and the other pages' figures from results/reference/."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from gpu_record import Record
from gpu_targets import OURS, Target, targets, title, vram_excess
from msgspec.structs import replace

from ggbench.records.case import CaseRecord
from ggbench.records.reading import read_run
from ggbench.records.run import Comparison, Run
from ggbench.reports import machine
from ggbench.reports.kinds import report_of
from ggbench.reports.layout import MISSING, Column, Statements, Table, as_markdown, as_text
from ggbench.reports.report import RunReport
from ggbench.units import format_mib, significant, time_unit

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "results/reference"
CARDS = REFERENCE / "cards"
PEERS = ("torch", "torch-compile", "cupy", "ggml", "numpy")
_NO_CARD = (
    "Every figure is from the CPU. **The CUDA backend has not yet run on hardware**, so there is "
    "no GPU\nfigure."
)
_WITH_CARDS = "Figures from a GPU are under [On a card](#on-a-card). All others are from the CPU."
_ABOUT_CARDS = """## On a card

`make gpu-check` measured these, and `make gpu-import ARCHIVE=...` put them in
`results/reference/cards/`. A case is behind a peer if the peer took less time, unless the verdict
is `same`. A target is unknown if no case missed it, but some case has no figure."""
_VERDICT_MARKS = {"same": " (same)", "inconclusive": " (?)"}
_SECTIONS = {
    "Matrix products and quantised types": ("products",),
    "A transformer's ops": ("rows",),
    "One token": ("token",),
    "Arithmetic, activations and chains": ("binary", "unary", "fusion"),
    "Layout, pooling and embedding": ("ops",),
}
TRANSCRIPTS = {
    "README.md": ("demo", "quants"),
    "docs/models.md": ("model",),
    "docs/review.md": ("studies/review-faster", "studies/review-wrong"),
}
_HEADLINES = {
    "add, 16384x4096": ("binary-add", [16384, 4096]),
    "rms-norm, 4096x8192": ("rows-rms-norm", [4096, 8192]),
    "transpose, 8192x8192": ("ops-transpose", [8192, 8192]),
    "fused silu(a*b+c), 4096x8192": ("fusion-silu", [4096, 8192]),
}
_STUDIES = {
    "equal": "our kernel against itself",
    "slowed": "against itself slowed by 5%",
    "suite": "20 equal pairs under a 5% gate",
}


def load(*prefixes: str) -> list[Run]:
    return [read_run(path) for p in prefixes for path in sorted(REFERENCE.glob(f"{p}*.json"))]


def load_cards(folder: Path = CARDS) -> dict[str, Record]:
    return {card.name: Record.read(card) for card in sorted(folder.glob("[!.]*")) if card.is_dir()}


def races(
    runs: Sequence[Run], ours: str = "cpu"
) -> Iterator[tuple[CaseRecord, dict[str, Comparison]]]:
    """Each of our measured cases, with its comparison against each peer."""
    for run in runs:
        for index, case in enumerate(run.cases):
            if case.backend == ours and case.status == "ok" and case.fusion is not False:
                against = (c for c in run.comparisons if c.baseline == index)
                yield case, {b: c for c in against if (b := run.cases[c.case].backend) != ours}


def duration(case: CaseRecord) -> str:
    unit, scale = time_unit(case.median_s or 0)
    return f"{significant((case.median_s or 0) * scale)} {unit}"


def table(titles: Sequence[str], rows: list[list[str]], text_columns: int) -> str:
    columns = [Column(name, numeric=n >= text_columns) for n, name in enumerate(titles)]
    return as_markdown([Table(columns, rows)]).rstrip()


def speed_table(runs: Sequence[Run], ours: str = "cpu") -> str:
    found = list(races(runs, ours))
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
    return table(["case", "dtype", "our time", "GB/s", "of ceiling", *peers], rows, 2)


def memory_table() -> str:
    rows = [
        [
            title(case),
            case.dtype,
            *(format_mib(size or 0) for size in (case.planned_bytes, case.host_peak_bytes)),
            str(case.verified),
        ]
        for case, _ in races(load("demo", "memory", "products-1"))
    ]
    return table(["case", "dtype", "tensors (MiB)", "host peak (MiB)", "verified"], rows, 2)


def bullets(lines: list[str]) -> str:
    return as_markdown([Statements(lines)]).rstrip()


def losses(runs: Sequence[Run], ours: str = "cpu") -> str:
    found = list(races(runs, ours))
    if not any(against for _, against in found):
        return "No peer was raced."
    lines = [
        f"{title(case)}, {case.dtype}: {peer} takes {significant(c.time_ratio)}x our time "
        f"({c.verdict or 'one round'})."
        for case, against in found
        for peer, c in against.items()
        if c.time_ratio < 1
    ]
    return bullets(lines) or "In these runs no peer took less time than our kernels."


def study(name: str) -> Any:
    return json.loads((REFERENCE / f"studies/{name}.json").read_text())


def processor(run: Run) -> str:
    """With LLVM's name for it, because a virtual machine's own may not tell its generation."""
    target = machine.all_versions(run).get("llvm target")
    return f"{run.environment.processor} ({target})" if target else run.environment.processor


def machines() -> str:
    ours = (run for run in load("") if "llvm target" in machine.all_versions(run))
    return bullets(
        [
            *dict.fromkeys(
                machine.machine_sentence(replace(run.environment, processor=processor(run)))
                for run in ours
            )
        ]
    )


def section(name: str, runs: Sequence[Run]) -> str:
    where = " and ".join(dict.fromkeys(map(processor, runs)))
    return f"## {name}\n\nOn {where}.\n\n{speed_table(runs)}"


def summary_table() -> str:
    def row(name: str, speeds: list[float]) -> list[str]:
        figures = min(speeds), statistics.median(speeds), max(speeds)
        return [name, str(len(speeds)), *(f"{significant(figure)}x" for figure in figures)]

    rows = [
        row(name, [min(c.time_ratio for c in peers.values()) for _, peers in races(load(*runs))])
        for name, runs in _SECTIONS.items()
    ]
    rows.append(row("The seeded search", [case["speed"] for case in study("cliffs")["cases"]]))
    return table(["what", "cases", "least", "median", "most"], rows, 1)


def search_losses() -> str:
    behind = sorted(
        (c for c in study("cliffs")["cases"] if c["speed"] < 1), key=itemgetter("speed")
    )
    rows = [[c["case"], c["dtype"], c["peer"], f"{significant(c['speed'])}x"] for c in behind]
    return table(["case", "dtype", "fastest peer", "our speed"], rows, 3) if rows else "None lost."


def study_table() -> str:
    def counted(outcomes: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in Counter(outcomes).most_common())

    rows = [
        [
            about,
            counted(study(name)["outcomes"]),
            counted(study("simulated")[name]),
            f"{statistics.median(study(name)['seconds']):.0f}",
        ]
        for name, about in _STUDIES.items()
    ]
    return table(["pair", "real runs", "simulated", "median s"], rows, 3)


def command_table() -> str:
    rows = [
        [
            command,
            *(significant(t) for t in (s["released"], s["now"], s["released"] / s["now"])),
        ]
        for command, s in study("commands").items()
    ]
    return table(["command", "first release (s)", "now (s)", "times as fast"], rows, 1)


def median_error(turns: list[list[float]]) -> str:
    return f"{statistics.median(ours / real - 1 for real, ours in turns):+.1%}"


def model_table() -> str:
    rows = []
    for name, found in study("models")["models"].items():
        (real_bytes, our_bytes), (real_mib, our_mib) = found["file_bytes"], found["memory_mib"]
        real_rate = statistics.median(real for real, _ in next(iter(found["rates"].values())))
        sizes = [f"{our_bytes - real_bytes:,}", f"{sum(our_mib) - sum(real_mib):,}"]
        rows.append(
            [name, significant(real_rate), *map(median_error, found["rates"].values()), *sizes]
        )
    speeds = "generating", "deep", "prompt", "deep"
    return table(["model", "tokens/s", *speeds, "file (bytes)", "memory (MiB)"], rows, 1)


def headline_table() -> str:
    """For the README: against the fastest peer."""
    rows = []
    for about, (name, shape) in _HEADLINES.items():
        found = [
            (c, peers)
            for c, peers in races([read_run(REFERENCE / f"{name}.json")])
            if c.shape[:2] == shape
        ]
        speeds = {c.dtype: min(each.time_ratio for each in peers.values()) for c, peers in found}
        rows.append([about, *(f"{significant(speeds[dtype])}x" for dtype in ("f32", "f16"))])
    return table(["case", "f32", "f16"], rows, 1)


def transcript(name: str) -> str:
    run = read_run(REFERENCE / f"{name}.json")
    return f"```console\n$ {run.command}\n{as_text(report_of(run).blocks(for_sharing=False))}```"


def vram_table(runs: Sequence[Run]) -> str:
    rows = [
        [
            title(case),
            case.dtype,
            format_mib(case.planned_bytes),
            "unknown" if case.vram_peak_bytes is None else format_mib(case.vram_peak_bytes),
            MISSING if (excess := vram_excess(case)) is None else f"{excess:+.2%}",
        ]
        for run in runs
        for case in run.cases
        if case.backend == OURS and case.status == "ok"
    ]
    return table(["case", "dtype", "plan (MiB)", "VRAM (MiB)", "over plan"], rows, 2)


def target_table(goals: Sequence[Target]) -> str:
    rows = [[t.name, t.result.lower(), t.count, str(t.worst or MISSING)] for t in goals]
    return table(["target", "result", "cases", "worst figure"], rows, 4)


def card_facts(runs: Sequence[Run]) -> list[str]:
    """Parts may come from several checks, so a version may have several values."""
    values: dict[str, dict[str, None]] = {}
    for run in runs:
        for name, version in machine.all_versions(run).items():
            values.setdefault(name, {})[version] = None
    versions = {name: " and ".join(each) for name, each in values.items()}
    return [
        *dict.fromkeys(machine.machine_sentence(run.environment) for run in runs),
        f"Versions: {machine.versions_text(versions)}.",
        f"Measured on {', '.join(sorted({str(run.created.date()) for run in runs}))}.",
        *dict.fromkeys(f"Warning: {warning}" for run in runs for warning in run.warnings),
    ]


def card_section(record: Record) -> str:
    runs = list(record.runs.values())
    parts = ", ".join(dict.fromkeys(step.part for step in record.steps))
    passed = sum(step.outcome.status == "ok" for step in record.steps)
    troubles = [
        f"{step.outcome.status}: {step.command}: {'; '.join(step.outcome.reasons)}"
        for step in record.steps
        if step.outcome.status != "ok"
    ]
    pieces = [
        "### " + bullets([", ".join(record.card_names)]).removeprefix("- "),
        bullets(card_facts(runs)),
        target_table(targets(runs)),
        "#### Speed",
        speed_table(runs, OURS),
        "#### Where we lose",
        losses(runs, OURS),
        "#### VRAM",
        vram_table(runs),
        "#### Checks",
        f"Steps that passed: {passed} of {len(record.steps)}. Parts run: {parts}.",
        bullets(troubles),
    ]
    return "\n\n".join(filter(None, pieces))


def page(cards: dict[str, Record] | None = None) -> str:
    """With these cards, or else with those in the reference folder."""
    cards = load_cards() if cards is None else cards
    sections = [_ABOUT_CARDS, *(card_section(cards[name]) for name in sorted(cards))]
    main, (demo,) = read_run(REFERENCE / "main.json"), load("demo")
    whole_s = study("whole-command")["seconds"]
    named = (pair for run in load("rows") for pair in machine.all_versions(run).items())
    versions = {name.removeprefix("1.0 "): version for name, version in named}
    del versions["llvm target"], versions["ggml features"]  # these follow the processor
    (fused,) = load("fusion-silu")
    unfused = (c for c in fused.comparisons if fused.cases[c.case].fusion is False)
    savings = (c for c in unfused if fused.cases[c.baseline].fusion)
    return (
        (Path(__file__).parent / "performance_template.md")
        .read_text(encoding="utf-8")
        .format(
            scope=_WITH_CARDS if cards else _NO_CARD,
            cards="".join(f"\n\n{section}" for section in sections) if cards else "",
            machines=machines(),
            versions=machine.versions_text(versions),
            summary=summary_table(),
            search_losses=search_losses(),
            search_target=study("cliffs")["versions"]["llvm target"],
            sweep_processor=processor(*load("sweep-f32")),
            slowest_compile=max(case["compile_s"] for case in study("cliffs")["cases"]),
            sections="\n\n".join(section(name, load(*runs)) for name, runs in _SECTIONS.items()),
            halving=significant(demo.comparisons[0].time_ratio),
            cold=transcript("cold"),
            unfused=" and ".join(
                f"{significant(c.time_ratio)}x in {fused.cases[c.case].dtype}" for c in savings
            ),
            memory=memory_table(),
            whole_s=significant(whole_s),
            whole_ratio=round(whole_s / (main.cases[0].median_s or 0)),
            losses=losses(load("")),
            studies=study_table(),
            study_machine=study("equal")["machine"],
            noise=statistics.stdev(study("noise")["log_ratios"]),
            commands=command_table(),
            **study("faults"),
            models=model_table(),
            scaled_token=median_error(study("models")["scaled"]["rates"]["1"]),
            scaled_prompt=median_error(study("models")["scaled"]["rates"]["16"]),
            model_threads=study("models")["threads"],
            model_target=study("models")["target"],
            builds=transcript("builds"),
        )
    )


def refreshed(path: str) -> str:
    """With its transcripts, and the README's table of speeds, brought up to date."""
    text, shown = (ROOT / path).read_text(encoding="utf-8"), iter(TRANSCRIPTS[path])
    text = re.sub(r"(?s)```console\n.*?```", lambda _: transcript(next(shown)), text)
    return re.sub(r"\| case \|.*(\n\|.*)+", lambda _: headline_table(), text)


def main() -> None:
    from ggbench.reports.plots import results_picture

    for path in TRANSCRIPTS:
        (ROOT / path).write_text(refreshed(path), encoding="utf-8")
    (ROOT / "docs/performance.md").write_text(page(), encoding="utf-8")
    for name in ("sweep-f32", "sweep-f16"):
        rows = RunReport(read_run(REFERENCE / f"{name}.json")).rows
        (ROOT / f"docs/{name}.png").write_bytes(results_picture(rows, "png"))


if __name__ == "__main__":
    main()
