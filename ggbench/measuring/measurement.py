"""Measures a schedule's groups round by round, saving the run after each."""

import itertools
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from ggbench.listener import Listener
from ggbench.measuring import warnings
from ggbench.measuring.recording import Recording
from ggbench.measuring.round import Round
from ggbench.ops.errors import InputError
from ggbench.planning.schedule import Schedule
from ggbench.records.run import Run
from ggbench.records.store import Store
from ggbench.worker.job import Result

_STEP_OVERHEAD_BYTES = 500e6  # a step's fixed cost, as the traffic that takes about as long


class Measurement:
    def __init__(self, schedule: Schedule, listener: Listener, store: Store | None) -> None:
        self._schedule, self._listener, self._store = schedule, listener, store
        self._jobs, self._method = schedule.jobs, schedule.request.method
        self.recording = Recording(schedule)
        self._shuffler = random.Random()  # not the seed: a repeat gets another order
        self._activity, self._effort_done = "", 0.0
        per_round = sum(self._round_effort(group.members) for group in schedule.groups)
        self._effort = per_round * self._method.rounds
        self.saved_path: Path | None = None  # it lacks the last rounds if there is a `save_error`
        self.save_error: InputError | None = None

    def run(self) -> Run:
        if not self._schedule.groups:
            reasons = dict.fromkeys(f"{job.entry.title}: {job.refusal}" for job in self._jobs)
            raise InputError("\n".join(["no case can run.", *list(reasons)[:6]]))
        self._warn(warnings.before_measuring(self._jobs, self._schedule.groups))
        complete = False
        try:
            self._run_rounds()
            self._warn(warnings.after_measuring(self.recording.so_far(), self._jobs))
            complete = True
        finally:
            run = self._save(complete)
        return run

    def _run_rounds(self) -> None:
        groups, rounds, numbers = self._schedule.groups, self._method.rounds, itertools.count()
        for position, group in enumerate(groups, 1):
            which = f"group {position} of {len(groups)}, " if len(groups) > 1 else ""
            for count, number in zip(range(1, rounds + 1), numbers, strict=False):
                self._activity = f"{which}round {count} of {rounds}"
                effort_after = self._effort_done + self._round_effort(group.members)
                alive = [index for index in group.members if index not in self.recording.errors]
                self._shuffler.shuffle(alive)
                for together in [alive] if group.take_turns else [[index] for index in alive]:
                    self._run_round(together, number)
                self._effort_done = effort_after  # a failed job skips its steps
                self._save(complete=False)

    def _run_round(self, members: Sequence[int], number: int) -> None:
        jobs = {index: self._jobs[index] for index in members}
        current = Round(
            jobs, self._method, number, self._shuffler, self._step, self._listener.output
        )
        try:
            current.run()
        finally:
            self.recording.add(number, current.results)
        for index, result in current.results.items():
            if isinstance(result, Result):
                self._warn(warnings.after_round(jobs[index], result, [*jobs.values()]))

    def _save(self, complete: bool) -> Run:
        run = self.recording.so_far(complete)
        try:
            if self._store and run.cases:
                self._store.save(run)
                self.saved_path, self.save_error = self._store.path(run), None
        except InputError as error:  # a full disk must not cost the measurements too
            self.save_error = error
        return run

    def _step_effort(self, index: int) -> float:
        return _STEP_OVERHEAD_BYTES + self._jobs[index].plan.size_bytes

    def _round_effort(self, members: Sequence[int]) -> float:
        return sum(map(self._step_effort, members)) * Round.steps_per_job(self._method)

    def _step(self, index: int) -> None:
        self._effort_done += self._step_effort(index)
        self._listener.progress(self._effort_done / self._effort, self._activity)

    def _warn(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self.recording.warnings:
                self.recording.warnings.append(text)
                self._listener.warning(text)
