"""A review's verdict, from its run alone, so that a saved one says the same."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ggbench.records import stats
from ggbench.records.gate import Gate
from ggbench.records.pairing import Pair, pair_up
from ggbench.records.review import NEW_FAULTS, Review, Shift, shift
from ggbench.records.run import Comparison, Run


@dataclass(frozen=True)
class Judgement:
    run: Run
    review: Review

    @cached_property
    def race_shifts(self) -> dict[Pair, Shift]:
        """The race verifies too, and at other shapes than the checks."""
        cases = self.run.cases
        pairs = pair_up([case.work for case in cases], [case.spelled for case in cases], {})
        sides = self.review.base.name, self.review.change.name
        own = (pair for pair in pairs if tuple(cases[index].build for index in pair) == sides)
        shifts = {(a, b): shift(cases[a].status, cases[b].status) for a, b in own}
        return {pair: kind for pair, kind in shifts.items() if kind}

    @property
    def new_faults(self) -> list[str]:
        """The op of each."""
        checked = (each.outcome.op for each in self.review.shifts if each.kind in NEW_FAULTS)
        raced = (b for (_, b), kind in self.race_shifts.items() if kind in NEW_FAULTS)
        return [*checked, *(self.run.cases[index].op for index in raced)]

    def state(self, c: Comparison) -> Literal["too slow", "slower", "faster", "open", "unchanged"]:
        """Code that merely moves in memory changes by a percent or two, so that is no change."""
        gate = Gate(self.review.threshold)
        if c.interval is None or c.unconfirmed:
            return "open"
        if gate.trips(c):
            return "too slow"
        if c.interval[1] < 1 - stats.SAME_WITHIN:
            return "faster"
        if c.interval[0] > 1 + stats.SAME_WITHIN:
            return "slower"
        return "open" if gate.straddles(c) else "unchanged"

    def those(self, *states: str) -> list[Comparison]:
        return [each for each in self.run.comparisons if self.state(each) in states]

    @property
    def verdict(self) -> Literal["failed", "incomplete", "passed"]:
        if self.new_faults or self.those("too slow"):
            return "failed"
        return "passed" if self.run.complete else "incomplete"
