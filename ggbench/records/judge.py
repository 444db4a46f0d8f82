"""Turns a time ratio and its interval into a ruling.

Comparisons, gates, reviews and the rule for stopping all ask `judge`, so they always agree.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Verdict: TypeAlias = Literal["faster", "slower", "same", "inconclusive"]
Standing: TypeAlias = Literal["too slow", "looks too slow", "open", "within"]


@dataclass(frozen=True)
class Policy:
    """The margins, as fractions: 0.05 is 5%."""

    threshold: float | None = None  # the slowdown at which a gate fails
    same_within: float = 0.02  # code that merely moves in memory changes by about this much
    different_beyond: float = 0.01


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict | None  # None if there is no interval
    standing: Standing | None  # against the threshold; None if there is none

    @property
    def differs(self) -> bool:
        return self.verdict in ("faster", "slower")

    @property
    def is_open(self) -> bool:
        """Whether more rounds are needed: to settle the threshold, or without one the verdict."""
        if self.standing:
            return self.standing in ("looks too slow", "open")
        return self.verdict in (None, "inconclusive")


def judge(
    ratio: float, interval: tuple[float, float] | None, policy: Policy, is_confirmed: bool = True
) -> Ruling:
    """Give a ratio its verdict. A difference that still awaits confirming is inconclusive."""
    low, high = interval or (0, float("inf"))
    verdict: Verdict | None
    if interval is None:
        verdict = None
    elif not is_confirmed:
        verdict = "inconclusive"
    elif 1 - policy.same_within <= low and high <= 1 + policy.same_within:
        verdict = "same"
    elif high < 1 - policy.different_beyond:
        verdict = "faster"
    elif low > 1 + policy.different_beyond:
        verdict = "slower"
    else:
        verdict = "inconclusive"

    if policy.threshold is None:
        return Ruling(verdict, None)
    limit = 1 + policy.threshold
    if low > limit and is_confirmed:
        return Ruling(verdict, "too slow")
    if ratio > limit:
        return Ruling(verdict, "looks too slow")
    return Ruling(verdict, "open" if high > limit else "within")
