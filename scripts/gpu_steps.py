"""Runs the steps of gpu-check, sums them up and packs the archive."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import gpu_outcomes as outcomes
from gpu_outcomes import Outcome
from gpu_record import Record, Step
from gpu_targets import Target, targets

from ggbench.records.reading import read_run
from ggbench.records.run import Run

ROOT = Path(__file__).parents[1]
_SANITIZER = "compute-sanitizer"
_DESCRIBE = "ggbench devices"
# Without a card every test would skip, and that must not pass for success.
_FIRST = "ggbench add --backend cuda --size 1K --rounds 1 --samples 1"


def check_card(commands: dict[str, list[str]], obstacles: dict[str, str]) -> int:
    """Run each part's commands, failing those that have an obstacle, and give the exit code."""
    folder = Path("results", f"gpu-check-{datetime.now(UTC):%Y%m%d-%H%M%S}")
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        print(
            f"error: cannot create {folder}: {error.strerror}. Run in a writable folder.",
            file=sys.stderr,
        )
        return 2
    record = Record([], {})
    try:
        _run_all(commands, obstacles, record, folder)
    except KeyboardInterrupt:  # what was measured is still worth an archive
        planned = [(part, command) for part in commands for command in commands[part]]
        for part, command in planned[len(record.steps) :][:1]:
            reason = "interrupted, and no later step ran"
            record.steps.append(Step(part, command, outcomes.failed(reason)))
    text, code = summary(record)
    record.write(folder)
    (folder / "summary.txt").write_text(text, encoding="utf-8")
    archive = shutil.make_archive(str(folder), "gztar", folder.parent, folder.name)
    shutil.rmtree(folder)
    print(f"\n{text}\nLogs and runs: {archive}")
    if record.card_names:
        print(f"For the performance page: make gpu-import ARCHIVE={shlex.quote(archive)}")
    return code


def _run_all(
    commands: dict[str, list[str]], obstacles: dict[str, str], record: Record, folder: Path
) -> None:
    _execute([sys.executable, "-m", *_DESCRIBE.split()], folder / "machine.log")
    outcome, _ = run_step(_FIRST, folder / "machine.log")
    if outcome.status != "ok":
        record.steps.append(Step("machine", _FIRST, Outcome("FAILED", outcome.reasons)))
        return
    for part, lines in commands.items():
        for number, command in enumerate(lines, 1):
            outcome, run = run_step(command, folder / f"{part}.log")
            if command in obstacles:  # it still ran, as a race without one peer yields figures
                outcome = Outcome("FAILED", (obstacles[command], *outcome.reasons))
            run_file = f"{part}-{number}.json"
            if run:
                record.runs[run_file] = run
            record.steps.append(Step(part, command, outcome, run_file if run else None))


def run_step(command: str, log: Path) -> tuple[Outcome, Run | None]:
    """The outcome of one command, and its run if it measures."""
    words = shlex.split(command)
    sanitized = words[0] == _SANITIZER
    if sanitized and not shutil.which(_SANITIZER):
        advice = "It comes with the CUDA toolkit; add the toolkit's bin folder"
        return outcomes.skipped(f"{_SANITIZER} is not on PATH. {advice}"), None
    module = next(n for n, word in enumerate(words) if word in ("ggbench", "pytest"))
    program = words[module:]
    words[module:module] = [sys.executable, "-m"]
    run = None
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report")
        if program[0] == "pytest":
            code, output = _execute([*words, f"--junitxml={report}"], log)
            outcome = outcomes.of_tests(report, code)
        elif program[1] == "check":
            code, output = _execute([*words, "--json", "--output", str(report)], log)
            outcome = outcomes.of_check(report, code)
        else:
            code, output = _execute([*words, "--results-dir", scratch], log)
            run = _saved_run(words, Path(scratch))
            outcome = outcomes.of_run(run, code) if run else outcomes.no_record(code)
    return outcomes.under_sanitizer(output, outcome) if sanitized else outcome, run


def _saved_run(words: list[str], folder: Path) -> Run | None:
    """When no case can start, nothing is saved; a dry run then records each case's reason."""
    path = next(folder.glob("*.json"), folder / "dry-run.json")
    if not path.exists():
        subprocess.run([*words, "--dry-run", "--output", path], capture_output=True, cwd=ROOT)
    try:
        return read_run(path)
    except ValueError:
        return None


def _execute(words: list[str], log: Path) -> tuple[int, str]:
    """Show and log a command's output as it comes, and give its exit code and output."""
    lines = [f"\n$ {shlex.join(words)}\n"]
    with log.open("a", encoding="utf-8") as file:
        for stream in (sys.stdout, file):
            print(lines[0], end="", file=stream, flush=True)
        try:
            process = subprocess.Popen(
                words,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                cwd=ROOT,
                env=os.environ | {"PYTHONUTF8": "1"},
            )
        except OSError as error:
            for stream in (sys.stdout, file):
                print(f"{words[0]} does not start: {error.strerror}", file=stream)
            return 126, ""
        with process:
            for line in process.stdout or []:
                lines.append(line)
                for stream in (sys.stdout, file):
                    print(line, end="", file=stream, flush=True)
    return process.returncode, "".join(lines)


def summary(record: Record) -> tuple[str, int]:
    """Each step and each target in words, and the exit code."""
    lines = []
    for step in record.steps:
        lines.append(f"{step.outcome.status}: {step.command}")
        lines += [f"    {reason}" for reason in step.outcome.reasons]
    goals = targets(list(record.runs.values()))
    lines += ["", "Targets:", *(line for target in goals for line in _target_lines(target))]
    counts = Counter[str](step.outcome.status for step in record.steps)
    results = Counter[str](target.result for target in goals)
    good = counts["ok"] > 0 and not (counts["FAILED"] or results["MISSED"])
    unsure = counts["skipped"] or any(t.readings and t.result == "unknown" for t in goals)
    verdict = "NOT PASSED" if not good else "INCOMPLETE, so not a pass" if unsure else "PASSED"
    steps = _tally(counts, ("ok", "skipped", "FAILED"))
    reached = _tally(results, ("met", "MISSED", "unknown"))
    lines += ["", f"{verdict}. Steps: {steps}. Targets: {reached}."]
    return "\n".join(lines) + "\n", int(not good)


def _target_lines(target: Target) -> list[str]:
    """The worst figure, and then every other that is not met."""
    worst = target.worst
    others = [reading for reading in target.readings if not reading.met and reading is not worst]
    return [
        f"{target.result}: {target.name} ({target.count})",
        *([f"    worst: {worst}"] if worst else []),
        *(f"    {'unknown' if r.met is None else 'missed'}: {r}" for r in others),
    ]


def _tally(counts: Counter[str], kinds: Sequence[str]) -> str:
    return ", ".join(f"{counts[kind]} {kind.lower()}" for kind in kinds)
