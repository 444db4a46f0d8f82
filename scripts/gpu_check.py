"""Tests and measures on a real card, and packs what it found into an archive.

    python scripts/gpu_check.py [--install] [--ggml-lib DIR] [PART ...]

It exits 1 if a step failed, a target was missed or nothing passed, and 2 if it could not start.
It may run before anything is installed, so only the standard library is imported at the top.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn
from xml.etree import ElementTree

if TYPE_CHECKING:
    from ggbench.records.case import CaseRecord
    from ggbench.records.run import Run

ROOT = Path(__file__).resolve().parents[1]
# Each torch release is built for one CUDA and pins its libraries, which CuPy then shares.
# 2.10 is the last for CUDA 12. The toolkit's pin spares pip a long search for the matching one.
SETS = {
    "cuda13": [".[dev,cuda13,torch]", "torch==2.13.0"],
    "cuda12": [".[dev,cuda12,torch]", "torch==2.10.0", "cuda-toolkit==12.8.1"],
    "cuda12-no-torch": [".[dev,cuda12]"],
}
# Workers are child processes. A failed CUDA call raises in CuPy, or is one that CuPy expects.
_SANITIZER = "compute-sanitizer --target-processes all --report-api-errors no"
_MEMCHECK = f"{_SANITIZER} --tool memcheck --padding 4096"  # else allocations may touch
_OWN_ALLOCATIONS = "tests/backends/cuda/test_own_allocations.py::test_on_a_card"
_WITH_SHARED_MEMORY = " ".join(
    f"{_OWN_ALLOCATIONS}[{op}]" for op in ("cast", "cont", "flash-attn", "mul-mat", "norm")
)
_PYTEST = "pytest --numprocesses auto --maxprocesses 16 --dist worksteal"
# Without a card every test would skip, and that must not pass for success.
FIRST_STEP = "ggbench add --backend cuda --size 1K --rounds 1 --samples 1"
PARTS = {
    "tests": [
        f"{_PYTEST} -m gpu",
        "ggbench add --dtype f16 --size 2100M --inplace --verify full --backend cuda --rounds 1",
    ],
    "memcheck": [f"{_MEMCHECK} {_PYTEST} {_OWN_ALLOCATIONS}"],
    "racecheck": [f"{_SANITIZER} --tool racecheck {_PYTEST} {_WITH_SHARED_MEMORY}"],
    **{
        part: [f"ggbench suite scripts/gpu_suites/{part}.toml"]
        for part in ("binary", "ops", "transformer", "quants", "attention", "fusion")
    },
}
_AT_THE_LIMIT = "add", "rms-norm", "norm", "soft-max", "sum-rows", "cont", "mul-mat", "flash-attn"
_SMALLEST_METERED_BYTES = 200 << 20  # the driver's rounding to 2 MiB is 1% of this
# compute-sanitizer's own words for a card, a driver or a process that it cannot watch.
_REFUSAL = re.compile(
    r"^=+ (?:Error: )?(.*(?:Device not supported|not supported on this device"
    r"|GPU debugging features are disabled|debugger interface|unsupported driver version"
    r"|Unable to find injection library|No attachable process|before first instrumented).*)",
    re.M,
)


class Finding(NamedTuple):
    status: str  # a step is ok, skipped or FAILED, and a target is met, unknown or MISSED
    text: str


def stop(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


# Finding a Python for the card


def missing_packages() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

    def is_missing(requirement: str) -> bool:
        name = requirement.partition(">=")[0].replace("nvidia-ml-py", "pynvml")
        name = name.removeprefix("pytest-")
        return find_spec(name.replace("-", "_")) is None

    return [*filter(is_missing, [*project["dependencies"], "hypothesis", "pytest-xdist"])]


def describe_driver() -> tuple[int, tuple[int, ...]]:
    """The newest CUDA that it runs, and the compute capability of its oldest card."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        stop("no NVIDIA driver was found, and gpu-check needs a card. Nothing was downloaded.")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    if cuda.cuInit(0) or not (count := ask("cuDeviceGetCount")):
        stop("the NVIDIA driver offers no card. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    major_and_minor = 75, 76
    capabilities = [
        tuple(ask("cuDeviceGetAttribute", part, ask("cuDeviceGet", n)) for part in major_and_minor)
        for n in range(count)
    ]
    return ask("cuDriverGetVersion") // 1000, min(capabilities)


def choose_set(cuda: int, oldest_card: tuple[int, ...], machine: str) -> str:
    if cuda < 12:
        stop(f"the NVIDIA driver runs CUDA {cuda}. Update it to one for 12 or later.")
    if cuda >= 13 and oldest_card >= (7, 5):
        return "cuda13"
    # On Arm, the torch releases of CUDA 12's time are built for the processor only.
    return "cuda12" if machine == "x86_64" and oldest_card >= (7, 0) else "cuda12-no-torch"


def choose_python(always_install: bool) -> str:
    """Somebody has prepared a Python that has CuPy, and its machine may have no network."""
    if find_spec("cupy") and not always_install:
        if lacking := shlex.join(missing_packages()):
            stop(
                f"{sys.executable} has CuPy, but lacks other packages: pip install {lacking}\n"
                "Without a network, bring their wheels from `pip download`. Or let "
                "`make gpu-check INSTALL=yes` download an environment of its own."
            )
        return sys.executable
    name = choose_set(*describe_driver(), platform.machine())
    folder = ROOT / ".venv" / f"gpu-{name}"  # two CuPy builds would overwrite each other
    python = str(folder / "bin/python")
    print(f"Installing {shlex.join(SETS[name])} in {folder}. That may download gigabytes.")
    pip = [python, "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"]
    for command in ([sys.executable, "-m", "venv", str(folder)], [*pip, "-e", *SETS[name]]):
        if subprocess.run(command, cwd=ROOT).returncode:
            stop("the install failed. Mend that, or add CuPy to this Python to use it as it is.")
    return python


# Running the steps. An exit code alone never makes a pass.


def check_card(parts: Sequence[str], ggml: Path | None = None) -> int:
    folder = Path("results", f"gpu-check-{datetime.now(UTC):%Y%m%d-%H%M%S}").absolute()
    folder.mkdir(parents=True)
    steps: list[Finding] = []
    try:
        execute([sys.executable, "-m", "ggbench", "devices"], folder / "machine.log")
        first = run_step(FIRST_STEP, folder / "machine")
        if first.status != "ok":
            steps, parts = [first._replace(status="FAILED")], []
        for part in parts:
            for command in PARTS[part]:
                if ggml and command.startswith("ggbench suite"):
                    command += f" --ggml-lib {shlex.quote(f'peer={ggml}')}"
                steps.append(step := run_step(command, folder / part))
                with (folder / f"{part}.txt").open("a", encoding="utf-8") as file:
                    print(f"{step.status}: {step.text}", file=file)
    except KeyboardInterrupt:  # what was measured is still worth an archive
        steps.append(Finding("FAILED", "it was interrupted, and no later step ran"))
    text, exit_code = summary(steps, card_runs(folder))
    (folder / "summary.txt").write_text(text, encoding="utf-8")
    archive = shutil.make_archive(str(folder), "gztar", folder.parent, folder.name)
    shutil.rmtree(folder)
    print(f"\n{text}\nLogs and runs: {archive}")
    print(f"For the performance page: make gpu-import ARCHIVE={shlex.quote(archive)}")
    return exit_code


def run_step(command: str, stem: Path) -> Finding:
    """It adds to the log at `stem`, and a measuring command leaves its run there."""
    words, log = shlex.split(command), stem.with_suffix(".log")
    is_watched = words[0] == "compute-sanitizer"
    if is_watched and not shutil.which(words[0]):
        return Finding("skipped", f"{command}: add the CUDA toolkit's bin folder to the PATH")
    start = next(n for n, word in enumerate(words) if word in ("ggbench", "pytest"))
    program, words[start:start] = words[start:], [sys.executable, "-m"]
    with tempfile.TemporaryDirectory() as scratch:
        if program[0] == "pytest":
            report, read = Path(scratch, "tests.xml"), troubles_of_tests
            words.append(f"--junitxml={report}")
        elif program[1] == "check":
            report, read = Path(scratch, "check.json"), troubles_of_cases
            words += ["--output", str(report)]
        else:
            report, read = stem.with_suffix(".json"), troubles_of_cases
            words += ["--no-save", "--output", str(report)]
        exit_code, output = execute(words, log)
        if not report.exists() and "--no-save" in words:
            execute([*words, "--dry-run"], log)  # no case could start, and this says why
        troubles = [*read(report)] if report.exists() else [Finding("FAILED", "it left no results")]
    # ggbench exits 1 when some cases are too large, and 2 when all are.
    if exit_code and not (troubles and exit_code in (1, 2)):
        troubles.append(Finding("FAILED", f"it exited with {exit_code}"))
    if is_watched:
        troubles = under_sanitizer(output, troubles)
    status = min((each.status for each in troubles), default="ok")  # FAILED sorts first
    reasons = [*dict.fromkeys(each.text for each in sorted(troubles))][:4]
    return Finding(status, "; ".join([command, *reasons]))


def execute(words: list[str], log: Path) -> tuple[int, str]:
    """Show and log a command's output as it comes. Gives its exit code and its output."""
    environment = os.environ | {"PYTHONUTF8": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    print(output := f"\n$ {shlex.join(words)}\n", end="", flush=True)
    try:
        with subprocess.Popen(
            words, cwd=ROOT, env=environment, encoding="utf-8", errors="replace", **streams
        ) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                output += line
    finally:
        with log.open("a", encoding="utf-8") as file:
            file.write(output)
    return process.returncode, output


def troubles_of_cases(report: Path) -> Iterator[Finding]:
    """From the JSON of a run, or of `ggbench check`."""
    document = json.loads(report.read_bytes())
    for case in document["cases"] + document.get("ceilings", []):
        if case["status"] not in ("ok", "passed") and not ggml_lacks(
            case["backend"], case["status"]
        ):
            what = f"{case['op']} {case['dtype']} on {case['backend']}"
            status = "skipped" if case["status"] == "too_large" else "FAILED"
            yield Finding(status, f"{what} is {case['status']}: {case['reason']}")


def ggml_lacks(backend: str, status: str) -> bool:
    """ggml is given every case, and lacks some. The suites name other peers only where they run."""
    return (backend, status) == ("ggml", "unsupported")


def troubles_of_tests(report: Path) -> Iterator[Finding]:
    """From pytest's JUnit report, since pytest exits 0 even if every test skipped."""
    for test in ElementTree.parse(report).iter("testcase"):
        for child in test:
            if child.tag in ("failure", "error"):
                yield Finding("FAILED", f"{test.get('name')} failed")
            # A whole file skips before `-m gpu` can leave it out, and then has no class name.
            elif child.tag == "skipped" and test.get("classname"):
                yield Finding("skipped", f"a test skipped: {child.get('message')}")


def under_sanitizer(output: str, troubles: list[Finding]) -> list[Finding]:
    """From the sanitizer's lines, and the troubles of the program that it watched."""
    summaries = re.findall(r"^=+ ((?:ERROR|RACECHECK) SUMMARY: (\d+).*)", output, re.M)
    faults = re.findall(r"^=+ (?:\w+: )?((?:Invalid __|Race reported).*)", output, re.M)[:1]
    # A refusal is counted as an error in the summary, and may crash the program too.
    if not faults and (refusal := _REFUSAL.search(output)):
        return [Finding("skipped", f"compute-sanitizer cannot watch this card: {refusal[1]}")]
    faults += [line for line, count in summaries if int(count)]
    if not summaries:
        faults.append("it printed no summary, so it may have watched nothing")
    return [*(Finding("FAILED", f"compute-sanitizer: {fault}") for fault in faults), *troubles]


# The targets


def card_runs(folder: Path) -> list[Run]:
    from ggbench.records.reading import read_run

    return [read_run(path, stop) for part in PARTS if (path := folder / f"{part}.json").exists()]


def card_names(runs: Sequence[Run]) -> list[str]:
    """The cards on which our kernels were measured."""
    ours = (case for run in runs for case in run.cases if case.backend == "cuda")
    return sorted({case.device_name for case in ours if case.device_name and case.status == "ok"})


def title(case: CaseRecord) -> str:
    from ggbench.reports import names

    parts = [names.op_name(case), names.shape_name(case)]
    if case.inplace:
        parts.append("in place")
    if case.fusion is False:
        parts.append("unfused")
    return ", ".join(parts)


def targets(runs: Sequence[Run]) -> list[Finding]:
    """Each one with its worst figure. It is unknown if no case missed it, but one has no figure."""
    # Each reading has how far it lies on the good side of its target, or None, and its words.
    adds, shares, races, sizes = readings = [], [], [], []
    for run in runs:
        for index, case in ((n, c) for n, c in enumerate(run.cases) if c.backend == "cuda"):
            what, share, vram = (
                f"{title(case)}, {case.dtype}",
                case.ceiling_share,
                case.vram_peak_bytes,
            )
            has_share = run.settings.ceiling and not case.inplace
            if has_share and case.op == "add":
                adds.append((share - 0.97, f"{what}: {share:.2%}") if share else None)
            if has_share and case.op in _AT_THE_LIMIT and case.params.get("batch", 1) == 1:
                shares.append((share - 0.9, f"{what}: {share:.2%}") if share else None)
            if case.planned_bytes >= _SMALLEST_METERED_BYTES:
                excess = (vram or 0) / case.planned_bytes - 1
                margin = round(0.01 - abs(excess), 9)
                sizes.append((margin, f"{what}: {excess:+.2%}") if vram else None)
            races += [found and (found[0], f"{what}: {found[1]}") for found in races_of(index, run)]
    names = (
        "add at 97% of the ceiling",
        "row ops, transposes and one token's products and attention at 90% of the ceiling",
        "behind no peer",
        "VRAM within 1% of the plan",
    )
    findings = []
    for name, each in zip(names, readings, strict=True):
        known = sorted(filter(None, each))
        met = sum(margin >= 0 for margin, _ in known)
        status = "MISSED" if met < len(known) else "met" if met == len(each) else "unknown"
        worst = f"; the worst is {known[0][1]}" if known else ""
        findings += [Finding(status, f"{name}: {met} of {len(each)} cases{worst}")] if each else []
    return findings


def races_of(index: int, run: Run) -> Iterator[tuple[float, str] | None]:
    """Found from the cases, since a peer that did not run has no comparison."""
    ours = run.cases[index]
    for number, peer in enumerate(run.cases if ours.fusion is not False else ()):
        alike = (peer.work, peer.dtype, peer.inplace) == (ours.work, ours.dtype, ours.inplace)
        if alike and peer.backend != ours.backend and not ggml_lacks(peer.backend, peer.status):
            found = next(
                (c for c in run.comparisons if (c.baseline, c.case) == (index, number)), None
            )
            if found is None:
                yield None
                continue
            margin = (
                max(0, found.time_ratio - 1) if found.verdict == "same" else found.time_ratio - 1
            )
            yield margin, f"{peer.backend} takes {found.time_ratio:.3f}x our time"


def summary(steps: Sequence[Finding], runs: Sequence[Run]) -> tuple[str, int]:
    """Each step and each target in words, and the exit code."""
    findings = [*steps, *targets(runs)]
    counts = Counter(each.status for each in findings)
    if counts["FAILED"] or counts["MISSED"] or not counts["ok"]:
        verdict = "NOT PASSED"
    else:
        verdict = (
            "INCOMPLETE, so not a pass" if counts["skipped"] or counts["unknown"] else "PASSED"
        )
    lines = [f"{each.status}: {each.text}" for each in findings]
    return "\n".join([*lines, "", f"{verdict}.", ""]), int(verdict == "NOT PASSED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--install", action="store_true")
    parser.add_argument("--ggml-lib", type=Path, metavar="DIR", help="a CUDA build to race too")
    given = parser.parse_args()
    ggml = given.ggml_lib and given.ggml_lib.absolute()
    for part in set(given.parts) - PARTS.keys():
        stop(f"there is no part {part!r}. Choose from: {', '.join(PARTS)}.")
    if (python := choose_python(given.install)) != sys.executable:
        os.execv(
            python, [python, __file__, *(word for word in sys.argv[1:] if word != "--install")]
        )
    sys.path.insert(0, str(ROOT))  # a prepared Python need not have ggbench installed
    sys.exit(check_card(given.parts or [*PARTS], ggml))


if __name__ == "__main__":
    main()
