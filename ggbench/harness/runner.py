"""Measures a ledger's lineups round by round, saving after each."""

import itertools
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from ggbench.harness import warnings
from ggbench.harness.heat import Heat
from ggbench.harness.ledger import Ledger
from ggbench.harness.listener import Listener
from ggbench.harness.schedule import Lineup
from ggbench.harness.session import Round
from ggbench.ops.errors import InputError
from ggbench.records.run import Run
from ggbench.records.store import Store

_STEP_OVERHEAD_BYTES = 500e6  # a step's fixed cost, as the traffic that takes about as long


class Runner:
    def __init__(self, ledger: Ledger, listener: Listener, store: Store | None) -> None:
        self._ledger, self._listener, self._store = ledger, listener, store
        self._tallies, self._settings = ledger.tallies, ledger.experiment.settings
        self._shuffler = random.Random(ledger.id)  # not the seed: a repeat gets another order
        self._activity, self._effort_done = "", 0.0
        per_round = sum(self._round_effort(lineup.cases) for lineup in ledger.lineups)
        self._effort = per_round * self._settings.rounds
        self.saved_path: Path | None = None

    def run(self) -> Run:
        lineups = self._ledger.lineups
        if not lineups:
            reasons = (f"{t.placement.entry.title}: {t.error}" for t in self._tallies)
            raise InputError("\n".join(["no case can run.", *list(dict.fromkeys(reasons))[:6]]))
        self._warn(warnings.before_measuring([t.placement for t in self._tallies], lineups))
        complete = False
        try:
            self._run_rounds(lineups)
            complete = True
        finally:
            run = self._save(complete)
        return run

    def _run_rounds(self, lineups: Sequence[Lineup]) -> None:
        heats, rounds = itertools.count(), self._settings.rounds
        for number, lineup in enumerate(lineups, 1):
            group = f"group {number} of {len(lineups)}, " if len(lineups) > 1 else ""
            for round_number in range(1, rounds + 1):
                self._activity = f"{group}round {round_number} of {rounds}"
                effort_after = self._effort_done + self._round_effort(lineup.cases)
                alive = [case for case in lineup.cases if self._tallies[case].error is None]
                self._shuffler.shuffle(alive)
                heat_number = next(heats)
                for together in [alive] if lineup.take_turns else [[case] for case in alive]:
                    self._run_heat(together, heat_number)
                self._effort_done = effort_after  # a failed case skips its steps
                self._save(complete=False)

    def _run_heat(self, cases: Sequence[int], number: int) -> None:
        placements = {case: self._tallies[case].placement for case in cases}
        heat = Heat(placements, self._settings, self._shuffler, self._step, self._listener.output)
        try:
            heat.run()
        finally:
            for case, result in heat.results.items():
                self._tallies[case].add(number, result)
        for case, result in heat.results.items():
            if isinstance(result, Round):
                self._warn(warnings.after_round(placements[case], result, [*placements.values()]))

    def _save(self, complete: bool) -> Run:
        run = self._ledger.so_far(complete)
        try:
            if self._store and run.cases:
                self._store.save(run)
                self.saved_path = self._store.path(run)
        except InputError as error:  # a full disk must not cost the measurements too
            self.saved_path = None
            self._warn([f"the run is not saved: {error}"])
        return run

    def _step_effort(self, case: int) -> float:
        return _STEP_OVERHEAD_BYTES + self._tallies[case].placement.case.plan.size_bytes

    def _round_effort(self, cases: Sequence[int]) -> float:
        return sum(map(self._step_effort, cases)) * Heat.steps_per_case(self._settings)

    def _step(self, case: int) -> None:
        self._effort_done += self._step_effort(case)
        self._listener.progress(self._effort_done / self._effort, self._activity)

    def _warn(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self._ledger.warnings:
                self._ledger.warnings.append(text)
                self._listener.warning(text)
