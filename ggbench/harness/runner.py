"""Takes an experiment from its cases to a run record."""

import itertools
import random
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from ggbench.backends import limits
from ggbench.harness import warnings
from ggbench.harness.environment import capture_environment
from ggbench.harness.experiment import Experiment
from ggbench.harness.fit import Budget
from ggbench.harness.heat import Heat
from ggbench.harness.listener import Listener
from ggbench.harness.placement import place
from ggbench.harness.schedule import Lineup, schedule
from ggbench.harness.session import Round
from ggbench.harness.tally import Tally
from ggbench.ops.errors import InputError
from ggbench.records.pairing import compare_in_run
from ggbench.records.run import SCHEMA, Run
from ggbench.records.store import Store, new_id

_STEP_OVERHEAD_BYTES = 500e6  # a step's fixed cost, as the traffic that takes about as long


class Runner:
    """Constructing one places and schedules the cases. `run` measures and saves them."""

    def __init__(self, experiment: Experiment, listener: Listener, store: Store | None) -> None:
        self._experiment, self._listener, self._store = experiment, listener, store
        self._id, self._created = new_id(), datetime.now(UTC)
        self._environment = capture_environment()
        self._warnings: list[str] = []
        self.saved_path: Path | None = None
        placements = place(experiment.cases, listener)
        budget = Budget(limits.host_memory())
        placements = [budget.admit(placement) for placement in placements]
        self._tallies = [Tally(placement, placement.refusal) for placement in placements]
        self._lineups = schedule(
            {i: p.case.work for i, p in enumerate(placements) if p.refusal is None},
            experiment.pairs,
            lambda cases: budget.fits([placements[case] for case in cases]),
        )
        self._shuffler = random.Random(f"{experiment.settings.seed} {self._id}")
        self._activity, self._effort_done = "", 0.0
        self._effort = sum(self._round_effort(lineup.cases) for lineup in self._lineups)
        self._effort *= experiment.settings.rounds

    def planned(self) -> Run:
        """Every case with its memory, before any has run."""
        return self._record(range(len(self._tallies)), complete=False)

    def so_far(self, complete: bool = False) -> Run:
        """The cases that have a verified round or a final status."""
        known = [i for i, tally in enumerate(self._tallies) if tally.rounds or tally.error]
        return self._record(known, complete)

    def run(self) -> Run:
        if not self._lineups:
            reasons = (f"{t.placement.entry.name}: {t.error}" for t in self._tallies)
            raise InputError("\n".join(["no case can run.", *list(dict.fromkeys(reasons))[:6]]))
        placements = [self._tallies[i].placement for lineup in self._lineups for i in lineup.cases]
        for warning in warnings.before_measuring(placements, self._lineups):
            self._warn(warning)
        complete = False
        try:
            self._run_rounds()
            complete = True
        finally:
            run = self._save(complete)
        return run

    def _run_rounds(self) -> None:
        heats, rounds = itertools.count(), self._experiment.settings.rounds
        for number, lineup in enumerate(self._lineups, 1):
            group = f"group {number} of {len(self._lineups)}, " if len(self._lineups) > 1 else ""
            for round_number in range(1, rounds + 1):
                self._activity = f"{group}round {round_number} of {rounds}"
                effort_after = self._effort_done + self._round_effort(lineup.cases)
                self._run_round(lineup, next(heats))
                self._effort_done = effort_after  # a failed case skips its steps
                self._save(complete=False)

    def _save(self, complete: bool) -> Run:
        run = self.so_far(complete)
        try:
            if self._store and run.cases:
                self._store.save(run)
                self.saved_path = self._store.path(run)
        except InputError as error:  # a full disk must not cost the measurements too
            self.saved_path = None
            self._warn(f"the run is not saved: {error}")
        return run

    def _run_round(self, lineup: Lineup, number: int) -> None:
        alive = [case for case in lineup.cases if self._tallies[case].error is None]
        self._shuffler.shuffle(alive)
        for together in [alive] if lineup.take_turns else [[case] for case in alive]:
            placements = {case: self._tallies[case].placement for case in together}
            settings, on_output = self._experiment.settings, self._listener.output
            heat = Heat(placements, settings, self._shuffler, self._step_done, on_output)
            try:
                heat.run()
            finally:
                for case, result in heat.results.items():
                    self._tallies[case].add(number, result)
            for case, result in heat.results.items():
                if isinstance(result, Round):
                    for text in warnings.after_round(
                        placements[case], result, [*placements.values()]
                    ):
                        self._warn(text)

    def _step_effort(self, case: int) -> float:
        return _STEP_OVERHEAD_BYTES + self._experiment.cases[case].plan.size_bytes

    def _round_effort(self, cases: Sequence[int]) -> float:
        return sum(map(self._step_effort, cases)) * Heat.steps_per_case(self._experiment.settings)

    def _step_done(self, case: int) -> None:
        self._effort_done += self._step_effort(case)
        self._listener.progress(self._effort_done / self._effort, self._activity)

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            self._listener.warning(text)

    def _record(self, included: Sequence[int], complete: bool) -> Run:
        cases = [self._tallies[index].record() for index in included]
        position = {index: number for number, index in enumerate(included)}
        apart = {lineup.cases for lineup in self._lineups if not lineup.take_turns}
        comparisons = [
            compare_in_run(cases, (position[a], position[b]), paired=(a, b) not in apart)
            for a, b in self._experiment.pairs
            if a in position and b in position
        ]
        return Run(
            schema=SCHEMA,
            id=self._id,
            label=self._experiment.label,
            created=self._created,
            complete=complete,
            command=self._experiment.command,
            settings=self._experiment.settings,
            environment=self._environment,
            cases=cases,
            comparisons=[comparison for comparison in comparisons if comparison],
            warnings=list(self._warnings),
        )
