"""Says why one case is faster than another, or is not, where their figures show it."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from ggbench.records.case import CaseRecord
from ggbench.reports.changes import Change

Cause: TypeAlias = Literal["memory", "arithmetic", "cache", "one in cache"]

_BYTES_DIFFER_FROM = 1.25
# These are shares of the bandwidth that the case with more bytes reaches.
_FOLLOWS_BYTES = 0.8, 1.25
_FALLS_SHORT, _SURELY_SHORT = 0.7, 0.85
_NEAR_THE_BEST = 0.5  # of the best bandwidth known for the device
_AT_THE_CEILING = 0.8


def bytes_differ(cases: Sequence[CaseRecord], change: Change) -> bool:
    fewer, more = sorted(cases[index].bytes_moved for index in change.pair)
    return more >= _BYTES_DIFFER_FROM * fewer


def causes(cases: Sequence[CaseRecord], found: Sequence[Change]) -> list[Cause | None]:
    """Give each change of one contrast its cause."""
    own = [_cause(cases, change) for change in found]

    def kernel(change: Change) -> object:
        case = cases[change.comparison.case]
        return case.op, case.params, case.setting_values

    computing = [kernel(c) for c, cause in zip(found, own, strict=True) if cause == "arithmetic"]
    # A kernel whose arithmetic is slower than memory is also slower than the cache.
    return [
        "arithmetic" if kernel(change) in computing and _falls_short(cases, change) else cause
        for change, cause in zip(found, own, strict=True)
    ]


def explanation(cause: Cause | None, cases: Sequence[CaseRecord], change: Change) -> str:
    if cause is None:
        return ""
    lighter = change.case if _case_is_lighter(cases, change) else change.baseline
    fewer = f", and {lighter} moves fewer bytes" if bytes_differ(cases, change) else ""
    return {
        "memory": f"Both sides are bound by memory{fewer}.",
        "arithmetic": f"{lighter} is bound by arithmetic, not by memory.",
        "cache": "The tensors fit in the cache, so memory is not the limit.",
        "one in cache": f"Only {lighter} fits in the cache.",
    }[cause]


def _cause(cases: Sequence[CaseRecord], change: Change) -> Cause | None:
    sides = [cases[index] for index in change.pair]
    if any(side.fits_in_cache is None for side in sides) or sides[0].device != sides[1].device:
        return None
    if change.interval is None and change.comparison.verdict not in ("faster", "slower"):
        return None
    cached = sum(bool(side.fits_in_cache) for side in sides)
    if not bytes_differ(cases, change):
        at_the_ceiling = all((side.ceiling_share or 0) >= _AT_THE_CEILING for side in sides)
        is_equal = change.comparison.verdict not in ("faster", "slower")
        return "memory" if at_the_ceiling and is_equal and not cached else None
    lighter_lost = change.comparison.verdict == (
        "slower" if _case_is_lighter(cases, change) else "faster"
    )
    if cached and not lighter_lost:
        return "cache" if cached == len(sides) else "one in cache"
    if _falls_short(cases, change):
        return "arithmetic" if all(side.flops for side in sides) else None
    share, _ = _bandwidth_share(cases, change)
    is_quick = (sides[0].bandwidth_gbs or 0) >= _NEAR_THE_BEST * _best_gbs(cases, sides[0])
    is_decided = change.comparison.verdict in ("faster", "slower")
    follows = _FOLLOWS_BYTES[0] <= share <= _FOLLOWS_BYTES[1]
    return "memory" if follows and is_quick and is_decided and not cached else None


def _case_is_lighter(cases: Sequence[CaseRecord], change: Change) -> bool:
    baseline, case = (cases[index] for index in change.pair)
    return case.bytes_moved < baseline.bytes_moved


def _bandwidth_share(cases: Sequence[CaseRecord], change: Change) -> tuple[float, float]:
    """Divide the lighter side's bandwidth by the other's. Give the estimate and its upper end."""
    fewer, more = sorted(cases[index].bytes_moved for index in change.pair)
    shortest, longest = change.comparison.interval or (math.ulp(0), math.inf)
    if _case_is_lighter(cases, change):
        return change.speed * fewer / more, fewer / more / shortest
    return fewer / more / change.speed, fewer / more * longest


def _falls_short(cases: Sequence[CaseRecord], change: Change) -> bool:
    share, at_most = _bandwidth_share(cases, change)
    return share < _FALLS_SHORT and at_most < _SURELY_SHORT


def _best_gbs(cases: Sequence[CaseRecord], like: CaseRecord) -> float:
    in_memory = [case for case in cases if case.device == like.device and not case.fits_in_cache]
    return max((max(c.bandwidth_gbs or 0, c.ceiling_gbs or 0) for c in in_memory), default=0)
