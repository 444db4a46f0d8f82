"""Writes docs/performance.md, its plots and the other pages' figures from results/reference/."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import shares_picture
from cliff_search import LARGE_LEAD
from gpu_check import card_names, card_runs, targets, title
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
_NO_CARD = "All are from the CPU: **the CUDA backend has not yet run on hardware.**"
_WITH_CARDS = "All are from the CPU, except those under [On a card](#on-a-card)."
_ABOUT_CARDS = """## On a card

`make gpu-check` measured these, in three rounds.
Products, quantising, attention and long soft-max rows are cold.
A peer's column is its time over ours, and `(?)` marks an inconclusive ratio.
Their ceiling is a read, or a copy of 16 bytes a thread. An op that mostly writes may pass that,
and a copy of 64 bytes a thread is up to 5% faster near 32 MiB."""
_BRIEF_US = 100  # a call whose fixed cost may be much of its time
_VERDICT_MARKS = {"same": " (same)", "inconclusive": " (?)"}
_RACES = {  # the prefixes of their runs
    "attention of one query": "attention",
    "products of one column": "products-1",
    "products of 2 to 8 columns": "products-2",
    "products of other shapes": "products-3",
    "products in f32 and bf16": "products-4",
    "quantising and decoding": "products-5",
    "add, mul and div": "binary",
    "silu and gelu": "unary",
    "fused silu(a*b+c)": "fusion-silu",
    "fused gelu(a+b)*c": "fusion-gate",
    "rms-norm": "rows-rms",
    "rms-norm with weights": "rows-weighted",
    "a small rms-norm, warm and cold": "cold",
    "norm": "rows-norm",
    "soft-max": "rows-soft",
    "sum-rows": "rows-sum",
    "rope": "rows-rope",
    "swiglu": "rows-swiglu",
    "geglu": "rows-geglu",
    "cast": "rows-cast",
    "get-rows": "rows-get",
    "transposes": "ops-transpose",
    "permutations": "ops-permute",
    "permuted heads": "ops-heads",
    "pools": "ops-pool",
    "timestep-embedding": "ops-timestep",
    "the small ops of one token": "token",
}
TRANSCRIPTS = {
    "README.md": ("demo",),
    "docs/models.md": ("model",),
    "docs/review.md": ("studies/review-wrong",),
}
_HEADLINES = {
    "add, 16384x4096": ("binary-add", [16384, 4096]),
    "rms-norm, 4096x8192": ("rows-rms-norm", [4096, 8192]),
    "transpose, 8192x8192": ("ops-transpose", [8192, 8192]),
    "fused silu(a*b+c), 4096x8192": ("fusion-silu", [4096, 8192]),
}
_STUDIES = {
    "equal": "two copies of ggml",
    "slowed": "one is 3% slower",
    "ours": "our kernel against itself",
    "review-equal": "review of a comment",
    "review-slowed": "review of a norm that is 8% slower",
}
_SAVED_PAIRS = {
    "equal": "equal code",
    "slowed": "10% slower",
    "busy": "equal, but the second is busy",
}


def load(*prefixes: str) -> list[Run]:
    return [read_run(path) for p in prefixes for path in sorted(REFERENCE.glob(f"{p}*.json"))]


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


def verdict_mark(comparison: Comparison) -> str:
    return _VERDICT_MARKS.get(str(comparison.verdict), "")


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
            mark = verdict_mark(comparison) if comparison else ""
            rows[-1].append(
                f"{significant(comparison.time_ratio)}x{mark}" if comparison else MISSING
            )
    return table(["case", "dtype", "our time", "GB/s", "of ceiling", *peers], rows, 2)


def race_table() -> str:
    def extent(values: list[str]) -> str:
        return "\u2013".join(dict.fromkeys(values[:1] + values[-1:])) or MISSING

    rows = []
    for name, prefix in _RACES.items():
        found = list(races(load(prefix)))
        speeds = sorted(min(c.time_ratio for c in peers.values()) for _, peers in found)
        shares = sorted(case.ceiling_share for case, _ in found if case.ceiling_share)
        speed = extent([f"{significant(each)}x" for each in speeds])
        rows.append([name, speed, extent([f"{share:.0%}" for share in shares])])
    return table(["work", "our speed", "of ceiling"], rows, 1)


def shares() -> dict[str, dict[str, shares_picture.Shares]]:
    """Give each work's lowest share of the ceiling in each dtype, beside its fastest peer's."""
    works: dict[str, dict[str, shares_picture.Shares]] = {}
    for name, prefix in _RACES.items():
        found = [(c.ceiling_share, c.dtype, p) for c, p in races(load(prefix)) if c.ceiling_share]
        for share, dtype, peers in sorted(found, key=lambda each: each[0]):
            peer = min(peers, key=lambda name: peers[name].time_ratio)
            lowest = shares_picture.Shares(share, share / peers[peer].time_ratio, peer)
            works.setdefault(name, {}).setdefault(dtype.partition(":")[0], lowest)
    return works


def call_costs() -> str:
    (run,) = load("call")
    return ", ".join(f"{duration(case)} on `{case.backend}`" for case in run.cases)


def bullets(lines: list[str]) -> str:
    return as_markdown([Statements(lines)]).rstrip()


def losses() -> str:
    drawn = study("cliffs")["cases"]
    found = [(c["speed"], f"{c['case']}, {c['dtype']}", c["peer"], "") for c in drawn]
    found += [
        (comparison.time_ratio, f"{title(case)}, {case.dtype}", peer, verdict_mark(comparison))
        for case, against in races(load(""))
        for peer, comparison in against.items()
    ]
    rows = [
        [case, peer, f"{significant(x)}x{mark}"] for x, case, peer, mark in sorted(found) if x < 1
    ]
    if not rows:
        return "No case lost, there or in the runs above."
    lead = "These cases lost, there or in the runs above. `(?)` marks an inconclusive ratio."
    return f"{lead}\n\n{table(['case', 'peer', 'our speed'], rows, 2)}"


def large_leads() -> dict[str, object]:
    drawn = study("cliffs")["cases"]
    long = [case for case in drawn if case["peer_s"] * 1e6 >= _BRIEF_US]
    leading = [case for case in long if case["speed"] > LARGE_LEAD]
    rows = [
        [f"{c['case']}, {c['dtype']}", c["peer"], f"{significant(c['speed'])}x"] for c in leading
    ]
    listed = f"These longer cases remain:\n\n{table(['case', 'peer', 'our speed'], rows, 2)}"
    return {
        "large_lead": LARGE_LEAD,
        "brief_us": _BRIEF_US,
        "brief_leads": sum(case["speed"] > LARGE_LEAD for case in drawn) - len(leading),
        "long_median": significant(statistics.median(case["speed"] for case in long)),
        "leads": listed if rows else "None of the others has such a lead.",
    }


def study(name: str) -> Any:
    return json.loads((REFERENCE / f"studies/{name}.json").read_text())


def processor(run: Run) -> str:
    """With LLVM's name for it, because a virtual machine's own may not tell its generation."""
    target = machine.all_versions(run).get("llvm target")
    return f"{run.environment.processor} ({target})" if target else run.environment.processor


def the_machine() -> str:
    ours = [run for run in load("") if "llvm target" in machine.all_versions(run)]
    if len(names := {*map(processor, ours)}) > 1:
        raise SystemExit(f"The runs are from {' and '.join(names)}. Measure them all again.")
    environment = replace(ours[0].environment, processor=names.pop())
    return bullets([machine.machine_sentence(environment)])


def briefly(machine_sentence: str) -> str:
    processor, cores, *_ = machine_sentence.removeprefix("Machine: ").split(", ")
    return f"{cores} of an {processor}"


def counted(outcomes: Iterable[str] | Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(outcomes).most_common())


def study_table() -> str:
    def is_unfinished(trial: dict[str, Any]) -> bool:
        return trial["outcome"] == "passed" and bool(trial["undecided"])

    def cells(trials: list[dict[str, Any]]) -> list[str]:
        outcomes = (
            trial["outcome"] + (" with some cases undecided" if is_unfinished(trial) else "")
            for trial in trials
        )
        return [counted(outcomes), f"{statistics.median(t['seconds'] for t in trials):.1f}"]

    idle, beside = study("verdicts")["idle"], study("verdicts")["neighbour"]
    rows = [[about, *cells(idle[name]), *cells(beside[name])] for name, about in _STUDIES.items()]
    return table(["runs", "idle", "median s", "beside the neighbour", "median s"], rows, 5)


def review_table() -> str:
    """The wrong results share a row, in which a review must name the op that was patched."""
    patches = study("reviews")["patches"]
    wrong = {name.split()[1]: each for name, each in patches.items() if name.startswith("wrong")}
    named = [each for op, each in wrong.items() if f"{op} in test" in " ".join(each["answer"])]
    failed = sum(each["exit code"] == 1 for each in named)
    longest_s = max(each["seconds"] for each in wrong.values())
    rows = [[f"{len(wrong)} wrong ops, one at a time", f"{failed} failed", f"≤{longest_s}"]]
    rows += [
        [name, each["answer"][0], str(each["seconds"])]
        for name, each in patches.items()
        if not name.startswith("wrong")
    ]
    return table(["patch", "answer", "s"], rows, 2)


def drift_table() -> str:
    rows = [
        [about, counted(own["verdicts"]), counted(own["gate"]), counted(flat["gate"])]
        for name, about in _SAVED_PAIRS.items()
        for own, flat in [(study("drift")["yardstick"][name], study("drift")["flat"][name])]
    ]
    return table(["pair", "verdicts", "a 5% gate", "the gate with a flat 10%"], rows, 4)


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


def card_section(folder: Path) -> str:
    runs = card_runs(folder)
    steps = [
        line
        for path in sorted(folder.glob("*.txt"))
        for line in path.read_text("utf-8").splitlines()
    ]
    troubles = [step for step in steps if not step.startswith("ok:")]
    pieces = [
        "### " + bullets([", ".join(card_names(runs))]).removeprefix("- "),
        bullets(card_facts(runs)),
        f"Steps that passed: {len(steps) - len(troubles)} of {len(steps)}.",
        bullets([*troubles, *(f"{each.status}: {each.text}" for each in targets(runs))]),
        speed_table(runs, "cuda"),
    ]
    return "\n\n".join(pieces)


def page(card_folders: Path = CARDS) -> str:
    cards = [card_section(folder) for folder in sorted(card_folders.glob("[!.]*"))]
    large = [case for case, _ in races(load("demo", "memory", "products-1"))]
    drawn = study("cliffs")["cases"]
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
            cards="".join(f"\n\n{section}" for section in [_ABOUT_CARDS, *cards]) if cards else "",
            machine=the_machine(),
            call_costs=call_costs(),
            versions=machine.versions_text(versions),
            runs=race_table(),
            search_cases=len(drawn),
            search_median=significant(statistics.median(case["speed"] for case in drawn)),
            slowest_compile=max(case["compile_s"] for case in drawn),
            unfused=", ".join(
                f"{significant(c.time_ratio)}x in {fused.cases[c.case].dtype}" for c in savings
            ),
            memory_cases=len(large),
            memory_excess=format_mib(
                max((c.host_peak_bytes or 0) - c.planned_bytes for c in large)
            ),
            whole_s=significant(study("whole-command")["seconds"]),
            losses=losses(),
            **large_leads(),
            studies=study_table(),
            study_machines=" and ".join(map(briefly, study("verdicts")["machines"])),
            review_machine=briefly(study("reviews")["machine"]),
            reviews=review_table(),
            drifts=drift_table(),
            drift_noise=statistics.stdev(study("drift")["yardstick"]["equal"]["time_ratios"]),
            named_busy=study("drift")["yardstick"]["busy"]["machine_named"],
            named_idle=study("drift")["yardstick"]["equal"]["machine_named"],
            marked=", ".join(map(str, study("drift")["marked"])) or "none",
            **study("faults"),
            models=model_table(),
            scaled_token=median_error(study("models")["scaled"]["rates"]["1"]),
            scaled_prompt=median_error(study("models")["scaled"]["rates"]["16"]),
            model_threads=study("models")["threads"],
            model_target=study("models")["target"],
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
    shares_picture.draw(shares(), ROOT / "docs/shares.png")
    for name in ("sweep-f32", "sweep-f16"):
        rows = RunReport(read_run(REFERENCE / f"{name}.json")).rows
        (ROOT / f"docs/{name}.png").write_bytes(results_picture(rows, "png"))


if __name__ == "__main__":
    main()
