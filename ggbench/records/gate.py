"""Decides whether a change may pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from ggbench.ops.errors import InputError
from ggbench.ops.spelling import parse_percent
from ggbench.records.case import CaseRecord
from ggbench.records.judge import Policy
from ggbench.records.pairing import Pair, peak_bytes
from ggbench.records.run import Comparison

MEMORY_NOISE_BYTES = 1 << 20  # a resident peak varies by a few hundred KiB
_FAULTS = "wrong", "failed"


class Finding(Struct):
    kind: Literal["slower", "larger", "broken", "missing", "inconclusive"]
    case: int
    baseline: int | None = None


class GateResult(Struct):
    passed: bool
    verdict: Literal["passed", "failed", "undecided"]
    findings: list[Finding]  # each of these fails the gate
    # As a fraction: a slowdown this large would have tripped the gate in every pair.
    smallest_detectable_slowdown: float | None
    undecided: list[Finding] = []  # their intervals hold the threshold
    looks_too_slow: list[Finding] = []  # of those, the ones whose best estimate lies past it
    busy_baseline: bool = False  # which could hide any slowdown, and so leaves the gate undecided


@dataclass(frozen=True)
class Gate:
    slower: float | None = None  # fractions: 0.05 is 5%
    larger: float | None = None
    inconclusive: bool = False

    @classmethod
    def parse(cls, slower: str | None, larger: str | None, inconclusive: bool) -> "Gate":
        return cls(
            None if slower is None else parse_percent("--fail-if-slower", slower),
            None if larger is None else parse_percent("--fail-if-larger", larger),
            inconclusive,
        )

    def __bool__(self) -> bool:
        return self.slower is not None or self.larger is not None or self.inconclusive

    @property
    def policy(self) -> Policy:
        return Policy(self.slower)

    def apply(
        self,
        cases: Sequence[CaseRecord],
        pairs: Sequence[Pair],
        comparisons: Sequence[Comparison],
        known: Sequence[Finding] = (),
    ) -> GateResult:
        """Judge the comparisons of `pairs`. `known` are findings about cases outside any pair."""
        comparisons = [c for c in comparisons if (c.baseline, c.case) in pairs]
        broken = [Finding("broken", b, a) for a, b in pairs if _broke(cases[a], cases[b])]
        named = {finding.case for finding in broken}
        findings = [f for f in known if f.kind != "broken" or f.case not in named] + broken
        for comparison in comparisons:
            findings += self._findings(cases, comparison)
        if not findings and not comparisons:
            findings = [Finding("broken", n) for n, c in enumerate(cases) if c.status in _FAULTS]
        if not findings and not comparisons:
            raise InputError("no pair of cases has a time on both sides, so the gate cannot judge.")
        intervals = [c.interval for c in comparisons if c.interval]
        if not findings and self.slower is not None and len(intervals) < len(comparisons):
            raise InputError(
                "a case has only one round, which gives no interval, so the gate could never "
                "fail. Measure with --rounds 5."
            )
        detectable = None
        if self.slower is not None and intervals:
            widest = max(c.time_ratio / c.interval[0] for c in comparisons if c.interval)
            detectable = (1 + self.slower) * widest - 1
        standings = [(c, c.ruling(self.policy).standing) for c in comparisons]
        undecided = [_undecided(c) for c, now in standings if now in ("looks too slow", "open")]
        too_slow = [_undecided(c) for c, now in standings if now == "looks too slow"]
        return GateResult(
            passed=not (findings or too_slow),
            verdict="failed" if findings else "undecided" if too_slow else "passed",
            findings=findings,
            smallest_detectable_slowdown=detectable,
            undecided=undecided,
            looks_too_slow=too_slow,
        )

    def _findings(self, cases: Sequence[CaseRecord], comparison: Comparison) -> Iterator[Finding]:
        pair = comparison.case, comparison.baseline
        ruling = comparison.ruling(self.policy)
        if ruling.standing == "too slow":
            yield Finding("slower", *pair)
        if self.inconclusive and ruling.is_open:
            yield Finding("inconclusive", *pair)
        ours, theirs = (peak_bytes(cases[index]) or 0 for index in pair)
        if self.larger is not None and ours - theirs > max(
            self.larger * theirs, MEMORY_NOISE_BYTES
        ):
            yield Finding("larger", *pair)


def troubled(cases: Sequence[CaseRecord]) -> list[Finding]:
    """Find the faulty or oversized cases. Within one run they fail a gate, on either side."""
    statuses = *_FAULTS, "too_large"
    return [Finding("broken", index) for index, case in enumerate(cases) if case.status in statuses]


def _undecided(comparison: Comparison) -> Finding:
    return Finding("inconclusive", comparison.case, comparison.baseline)


def _broke(baseline: CaseRecord, case: CaseRecord) -> bool:
    if baseline.status == "ok":
        return case.status != "ok"
    # A worker that was killed on both sides has shown nothing about the change.
    return case.status == "failed" or (case.status == "wrong" and baseline.status not in _FAULTS)
