"""Runs our own checks on two builds side by side, and notes where they differ."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace

from ggbench.listener import Listener
from ggbench.measuring.conformance import outcomes_on
from ggbench.ops.catalog import ListedTrial
from ggbench.ops.tensors import format_shape
from ggbench.planning.job import Job
from ggbench.planning.placement import TRIAL_WAS_WRONG
from ggbench.records.checks import Outcome
from ggbench.review.record import CheckShift, Review, shift


class OwnChecks:
    def __init__(
        self, targets: Sequence[Job], seed: int, review: Review, listener: Listener
    ) -> None:
        """`targets` are the jobs, of the base and of the change, on which the checks run."""
        self._targets, self._seed, self._review, self._listener = targets, seed, review, listener

    def run(self, trials: Sequence[ListedTrial]) -> None:
        # A case of many shapes stops at its first fault, so an old one would hide any new one.
        singles = [
            replace(trial, outputs=output)
            for trial in self._check(trials)
            for output in trial.graph.outputs
            if len(trial.graph.outputs) > 1
        ]
        self._check(singles)

    def _check(self, trials: Sequence[ListedTrial]) -> list[ListedTrial]:
        """Run the trials on both builds, and return those that both fail."""
        if not trials:
            return []
        shared = []
        self._review.planned_checks += len(trials)
        base, change = (outcomes_on(target, trials, self._seed) for target in self._targets)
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


def _answers_wrongly(outcome: Outcome) -> bool:
    return outcome.status == "unsupported" and str(outcome.reason).endswith(TRIAL_WAS_WRONG)
