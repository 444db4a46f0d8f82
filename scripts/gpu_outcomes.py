"""Judges one step of gpu-check from what it recorded. An exit code alone never makes a pass."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias
from xml.etree import ElementTree

import msgspec

from ggbench.records.checks import Outcome as CheckedCase
from ggbench.records.run import Run
from ggbench.reports import names

Status: TypeAlias = Literal["ok", "skipped", "FAILED"]
_MOST_REASONS = 4
# compute-sanitizer's own words for a card, a driver or a process that it cannot watch.
_REFUSAL = re.compile(
    r"^=+ (?:Error: )?(.*(?:Device not supported|not supported on this device"
    r"|GPU debugging features are disabled|debugger interface|unsupported driver version"
    r"|Unable to find injection library|No attachable process|before first instrumented).*)",
    re.M,
)
_FINDING = re.compile(r"^=+ (?:\w+: )?((?:Invalid __|Race reported).*)", re.M)
_SUMMARY = re.compile(r"^=+ ((?:ERROR|RACECHECK) SUMMARY: (\d+).*)", re.M)


class Outcome(msgspec.Struct, frozen=True):
    status: Status
    reasons: tuple[str, ...] = ()


class _CheckReport(msgspec.Struct):
    cases: list[CheckedCase]


def failed(reason: str) -> Outcome:
    return Outcome("FAILED", (reason,))


def skipped(reason: str) -> Outcome:
    return Outcome("skipped", (reason,))


def _outcome(failures: Iterable[str], skips: Iterable[str], exit_code: int) -> Outcome:
    """A step is ok only if all of it ran and passed."""
    failures, skips = list(failures), list(skips)
    if exit_code and not failures:
        failures = [f"it exited with {exit_code}"]
    reasons = list(dict.fromkeys(failures + skips))
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} more"]
    return Outcome("FAILED" if failures else "skipped" if skips else "ok", tuple(reasons))


def of_run(run: Run, exit_code: int) -> Outcome:
    failures, skips = [], []
    for case in run.cases + run.ceilings:
        what = f"{names.op_name(case)}, {names.size_name(case)}, {case.dtype} on {case.backend}"
        if case.status == "too_large":
            skips.append(f"{what} is too large: {case.reason}")
        elif case.status == "unsupported":
            failures.append(f"{case.backend} did not run: {case.reason}")
        elif case.status == "planned":
            failures.append(f"{what} was never measured")
        elif case.status != "ok":
            failures.append(f"{what}: {case.status}: {case.reason}")
        elif not run.complete:
            failures.append("the run stopped before its last round")
    # ggbench exits 1 when some cases are too large, and 2 when all are.
    return _outcome(failures, skips, 0 if skips and exit_code in (1, 2) else exit_code)


def of_check(report: Path, exit_code: int) -> Outcome:
    """From the JSON of `ggbench check`."""
    try:
        cases = msgspec.json.decode(report.read_bytes(), type=_CheckReport).cases
    except (OSError, msgspec.DecodeError):
        return no_record(exit_code)
    failures = (
        f"{case.op} {case.dtype} case {case.case}: {case.status}: {case.reason}"
        for case in cases
        if case.status != "passed"
    )
    return _outcome(failures, [], exit_code)


def of_tests(report: Path, exit_code: int) -> Outcome:
    """From pytest's JUnit report, since pytest exits 0 even if every test skipped."""
    try:
        tests = list(ElementTree.parse(report).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return no_record(exit_code)
    failures = (
        f"{test.get('name')} failed"
        for test in tests
        if any(child.tag in ("failure", "error") for child in test)
    )
    # A whole file that skips does so before `-m gpu` can leave it out, and has no class name.
    chosen = [test for test in tests if test.get("classname")]
    reasons = [skip.get("message") for test in chosen for skip in test.iter("skipped")]
    skips = (f"{reasons.count(why)} of {len(chosen)} tests skipped: {why}" for why in reasons)
    return _outcome(failures, skips, exit_code)


def under_sanitizer(output: str, program: Outcome) -> Outcome:
    """From the sanitizer's lines in the output, and the outcome of the program that it ran."""
    summaries = _SUMMARY.findall(output)
    findings = _FINDING.findall(output)[:1]
    # A refusal is counted as an error in the summary, and may crash the program too.
    if not findings and (refusal := _REFUSAL.search(output)):
        return skipped(f"compute-sanitizer cannot watch this card: {refusal[1].strip()}")
    findings += [line for line, count in summaries if int(count)]
    if findings:
        return Outcome("FAILED", tuple(f"compute-sanitizer: {line.strip()}" for line in findings))
    if not summaries and program.status == "ok":
        return failed("compute-sanitizer printed no summary, so it may have watched nothing")
    return program


def no_record(exit_code: int) -> Outcome:
    return failed(f"it exited with {exit_code} and left no results. Its log says why")
