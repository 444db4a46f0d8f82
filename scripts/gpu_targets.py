"""The targets on a card, held against saved runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ggbench.records.case import CaseRecord
from ggbench.records.run import Comparison, Run
from ggbench.reports import names
from ggbench.units import format_mib, significant

OURS = "cuda"
SHARE_OF_COPY = 0.97
VRAM_TOLERANCE = 0.01


@dataclass(frozen=True)
class Reading:
    """One case against one target."""

    case: CaseRecord
    figure: str
    met: bool | None = None  # None where there is no figure
    margin: float = 0  # the lower, the worse

    def __str__(self) -> str:
        return f"{title(self.case)}, {self.case.dtype}: {self.figure}"


@dataclass(frozen=True)
class Target:
    name: str
    readings: list[Reading]

    @property
    def result(self) -> Literal["met", "MISSED", "unknown"]:
        met = {reading.met for reading in self.readings}
        return "MISSED" if False in met else "met" if met == {True} else "unknown"

    @property
    def worst(self) -> Reading | None:
        measured = (reading for reading in self.readings if reading.met is not None)
        return min(measured, key=lambda reading: (reading.met, reading.margin), default=None)

    @property
    def count(self) -> str:
        met = [reading.met for reading in self.readings]
        unknown = f", {met.count(None)} unknown" if None in met else ""
        return f"{met.count(True)} of {len(met)} met{unknown}" if met else "not measured"


def title(case: CaseRecord) -> str:
    ways = ", in place" * case.inplace + ", unfused" * (case.fusion is False)
    return f"{names.op_name(case)}, {names.shape_name(case)}{ways}"


def targets(runs: Sequence[Run]) -> list[Target]:
    ours = [(run, case) for run in runs for case in run.cases if case.backend == OURS]
    adds = [case for run, case in ours if case.op == "add" and run.settings.ceiling]
    return [
        Target(f"add at {SHARE_OF_COPY:.0%} of a device copy", list(map(_share, adds))),
        Target("behind no peer", [reading for run in runs for reading in _races(run)]),
        Target(f"VRAM within {VRAM_TOLERANCE:.0%} of the plan", [_vram(c) for _, c in ours]),
    ]


def vram_excess(case: CaseRecord) -> float | None:
    """As a share of the plan. It is negative if less was measured."""
    if case.vram_peak_bytes is None or not case.planned_bytes:
        return None
    return (case.vram_peak_bytes - case.planned_bytes) / case.planned_bytes


def _share(case: CaseRecord) -> Reading:
    if (share := case.ceiling_share) is None:
        return Reading(case, _why_unknown(case, "the copy did not run"))
    return Reading(case, f"{share:.2%} of a copy", share >= SHARE_OF_COPY, share)


def _vram(case: CaseRecord) -> Reading:
    if (excess := vram_excess(case)) is None:
        return Reading(case, _why_unknown(case, "VRAM could not be read"))
    peak, plan = format_mib(case.vram_peak_bytes or 0), format_mib(case.planned_bytes)
    figure = f"{peak} MiB for a plan of {plan} ({excess:+.2%})"
    return Reading(case, figure, abs(excess) <= VRAM_TOLERANCE, -abs(excess))


def _races(run: Run) -> Iterator[Reading]:
    """Found from the cases, since a peer that did not run has no comparison."""
    comparisons = {(c.baseline, c.case): c for c in run.comparisons}
    for own, case in enumerate(run.cases):
        if case.backend != OURS or case.fusion is False:
            continue
        rivals = {
            peer.backend: comparisons.get((own, other))
            for other, peer in reversed(list(enumerate(run.cases)))  # the first of each counts
            if peer.backend != OURS and (peer.work, peer.dtype) == (case.work, case.dtype)
        }
        yield from (_race(case, peer, rivals[peer]) for peer in sorted(rivals))


def _race(case: CaseRecord, peer: str, comparison: Comparison | None) -> Reading:
    if comparison is None:
        return Reading(case, _why_unknown(case, f"{peer} did not run"))
    ratio, verdict = comparison.time_ratio, comparison.verdict
    figure = f"{peer} takes {significant(ratio)}x our time ({verdict or 'one round'})"
    return Reading(case, figure, ratio >= 1 or verdict == "same", ratio)


def _why_unknown(case: CaseRecord, otherwise: str) -> str:
    return otherwise if case.status == "ok" else case.status.replace("_", " ")
