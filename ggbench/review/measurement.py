"""Checks two builds side by side, and then races them, spending its time on what has moved."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

from ggbench.listener import Listener
from ggbench.measuring.conformance import outcomes_on
from ggbench.measuring.measurement import Measurement
from ggbench.ops.catalog import ListedTrial
from ggbench.ops.tensors import format_shape
from ggbench.planning.job import Job
from ggbench.planning.placement import TRIAL_WAS_WRONG
from ggbench.planning.schedule import Group, Schedule
from ggbench.records.checks import Outcome
from ggbench.records.deciding import FEWEST_ROUNDS
from ggbench.records.store import Store
from ggbench.review.record import CheckShift, Review, shift

_SCREENING_ROUNDS = 3
_FOLLOWED_AT_ONCE = 3  # so that a disturbance does not fall on one case's rounds alone


class ReviewMeasurement(Measurement):
    def __init__(
        self,
        schedule: Schedule,
        listener: Listener,
        store: Store | None,
        review: Review,
        trials: Sequence[ListedTrial],
        targets: Sequence[Job],
    ) -> None:
        """`targets` are the jobs, of the base and of the change, on which the `trials` run."""
        super().__init__(schedule, listener, store, review.threshold, is_thorough=True)
        self._review, self._trials, self._targets = review, trials, targets
        self.recording.sections["review"] = review

    def _begin(self) -> None:
        super()._begin()
        # A case of many shapes stops at its first fault, so an old one would hide any new one.
        singles = [
            replace(trial, outputs=output)
            for trial in self._check(self._trials)
            for output in trial.graph.outputs
            if len(trial.graph.outputs) > 1
        ]
        self._review.planned_checks += len(singles)
        if singles:
            self._check(singles)
        self._save(complete=False)
        self._started = time.monotonic()

    def _check(self, trials: Sequence[ListedTrial]) -> list[ListedTrial]:
        """Run the trials on both builds, and return those that both fail."""
        shared = []
        base, change = (outcomes_on(t, trials, self._request.method.seed) for t in self._targets)
        with closing(base), closing(change):
            # Both run at once, unless they would share a card.
            before: Iterable[Outcome] = list(base) if self._targets[0].on.is_card else base
            for trial, old, new in zip(trials, before, change, strict=True):
                self._note(trial, old, new)
                shared += [trial] if shift(old.status, new.status) == "shared fault" else []
                share = self._review.finished_checks / self._review.planned_checks
                self._listener.progress(share, f"checking {trial.op}")
        return shared

    def _note(self, trial: ListedTrial, old: Outcome, new: Outcome) -> None:
        self._review.finished_checks += 1
        self._review.passed_checks += new.status == "passed"
        kind = shift(old.status, new.status)
        if _answers_wrongly(new) and old.status == "unsupported" and not _answers_wrongly(old):
            kind = "newly wrong"  # it has stopped refusing, but has not learnt it
        if kind:
            shape = format_shape(trial.graph.inputs[0].shape)
            outcome = old if kind == "mended" else new
            self._review.shifts.append(CheckShift(kind=kind, shape=shape, outcome=outcome))

    def _rounds(self) -> Iterator[tuple[Group, Sequence[int]]]:
        groups = chain(self._screening(), self._following(), self._confirming())
        return ((group, group.members) for group in groups)

    def _screening(self) -> Iterator[Group]:
        for count in range(FEWEST_ROUNDS):
            for group in self._schedule.groups:
                # One worker serves a whole pass of the groups that share it, so those are cheap.
                is_due = count < _SCREENING_ROUNDS or (group.parties and self._share_of_time() < 1)
                # A case that only one side runs is verified once.
                if is_due and (not count or self._open_in(group)):
                    yield group

    def _following(self) -> Iterator[Group]:
        def urgency(group: Group) -> float:
            return max(decision.urgency for decision in self._open_in(group))

        while waiting := [*filter(self._open_in, self._schedule.groups)]:
            for group in sorted(waiting, key=urgency, reverse=True)[:_FOLLOWED_AT_ONCE]:
                if self._share_of_time() >= 1:
                    return
                yield group

    def _show_progress(self, group: Group, share_of_round: float) -> None:
        self._show_undecided("racing")


def _answers_wrongly(outcome: Outcome) -> bool:
    return outcome.status == "unsupported" and str(outcome.reason).endswith(TRIAL_WAS_WRONG)
