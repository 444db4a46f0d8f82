"""A review's verdict, from its run alone, so that a saved one says the same."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from ggbench.records.judge import Policy
from ggbench.records.pairing import Pair, pair_up
from ggbench.records.run import Comparison, Run
from ggbench.review.record import FAILING, Review, Shift, shift

State: TypeAlias = Literal["too slow", "looks too slow", "slower", "faster", "open", "unchanged"]


@dataclass(frozen=True)
class Judgement:
    run: Run
    review: Review

    @cached_property
    def race_shifts(self) -> dict[Pair, Shift]:
        """The changes of status that timing found. It verifies too, at other shapes than checks."""
        cases = self.run.cases
        pairs = pair_up([case.work for case in cases], [case.spelled for case in cases], {})
        sides = self.review.base.name, self.review.change.name
        own = (pair for pair in pairs if tuple(cases[index].build for index in pair) == sides)
        shifts = {(a, b): shift(cases[a].status, cases[b].status) for a, b in own}
        return {pair: kind for pair, kind in shifts.items() if kind}

    def ops_that_are(self, *kinds: Shift) -> list[str]:
        checked = (each.outcome.op for each in self.review.all_shifts if each.kind in kinds)
        raced = (b for (_, b), kind in self.race_shifts.items() if kind in kinds)
        return [*checked, *(self.run.cases[index].op for index in raced)]

    def state(self, comparison: Comparison) -> State:
        """The heading under which a comparison stands in the report."""
        ruling = comparison.ruling(Policy(self.review.threshold))
        if ruling.standing == "too slow" or ruling.standing == "looks too slow":
            return ruling.standing
        if ruling.verdict == "faster":
            return "faster"
        if ruling.is_open or comparison.unconfirmed:
            return "open"
        return "slower" if ruling.verdict == "slower" else "unchanged"

    def those(self, *states: str) -> list[Comparison]:
        return [each for each in self.run.comparisons if self.state(each) in states]

    @property
    def failing_doubts(self) -> list[Comparison]:
        """The undecided comparisons, if the user asked that those fail."""
        fails = self.review.fails_if_inconclusive and self.run.complete
        return self.those("looks too slow", "open") if fails else []

    @property
    def untimed_ops(self) -> list[str]:
        """The ops whose workers died, if that left nothing to compare."""
        if self.run.comparisons or not self.run.complete:
            return []
        own = (case for case in self.run.cases if case.build == self.review.change.name)
        return [case.op for case in own if case.status == "failed"]

    @property
    def why_empty(self) -> str | None:
        """Say why a review without any fault has still not judged what it was asked to."""
        statuses = {case.status for case in self.run.cases}
        if not self.run.comparisons and statuses - {"ok", "unsupported"}:
            return "no case ran on both builds, so speed was not judged. Try another --op."
        tested = self.review.coverage.tested if self.review.coverage else []
        has_tried = tested or self.review.planned_checks or self.run.cases
        has_run = any(each.compared or each.alone for each in tested) or self.review.passed_checks
        if has_tried and not (has_run or self.run.comparisons):
            return "neither build runs any of these cases. Try another --op or --dtype."
        return None

    @property
    def verdict(self) -> Literal["failed", "incomplete", "unexercised", "undecided", "passed"]:
        faults = self.ops_that_are(*FAILING) or self.untimed_ops
        if faults or self.those("too slow") or self.failing_doubts:
            return "failed"
        if not self.run.complete:
            return "incomplete"
        if (coverage := self.review.coverage) and coverage.gaps and not coverage.is_exercised:
            return "unexercised"
        return "undecided" if self.those("looks too slow") else "passed"
