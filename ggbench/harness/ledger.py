"""Everything known of a run so far, and its record."""

from collections.abc import Sequence
from datetime import UTC, datetime

from ggbench.backends import limits
from ggbench.harness import ceilings
from ggbench.harness.environment import capture_environment
from ggbench.harness.experiment import Experiment
from ggbench.harness.fit import Budget
from ggbench.harness.listener import Listener
from ggbench.harness.placement import place
from ggbench.harness.schedule import schedule
from ggbench.harness.tally import Tally
from ggbench.records.pairing import compare_in_run
from ggbench.records.run import SCHEMA, Run
from ggbench.records.store import new_id


class Ledger:
    """Constructing one places and schedules the cases. Ceiling copies are tallied after them."""

    def __init__(self, experiment: Experiment, listener: Listener) -> None:
        self.experiment, self.id = experiment, new_id()
        self._created, self._environment = datetime.now(UTC), capture_environment()
        self.warnings: list[str] = []
        placements = place(experiment.cases, listener)
        budget = Budget(limits.host_memory())
        placements = [budget.admit(placement) for placement in placements]
        copies = ceilings.copies_for(placements) if experiment.settings.ceiling else {}
        distinct = list(dict.fromkeys(copies.values()))
        self._copy_of = {case: len(placements) + distinct.index(c) for case, c in copies.items()}
        placements += [budget.admit(placement) for placement in place(distinct, listener)]
        self.tallies = [Tally(placement, placement.refusal) for placement in placements]
        works = {index: case.work for index, case in enumerate(experiment.cases)}
        works |= {copy: works[case] for case, copy in self._copy_of.items()}
        self.lineups = schedule(
            {index: work for index, work in works.items() if placements[index].refusal is None},
            [*experiment.pairs, *self._copy_of.items()],
            lambda cases: budget.fits([placements[case] for case in cases]),
        )

    def planned(self) -> Run:
        """Every case with its memory, before any has run."""
        return self._record(range(len(self.experiment.cases)), complete=False)

    def so_far(self, complete: bool = False) -> Run:
        """The cases that have a verified round or a final status."""
        own = self.tallies[: len(self.experiment.cases)]
        return self._record([i for i, tally in enumerate(own) if tally.is_known], complete)

    def _record(self, included: Sequence[int], complete: bool) -> Run:
        copies = {
            copy: self.tallies[copy].record()
            for copy in dict.fromkeys(self._copy_of.values())
            if self.tallies[copy].is_known
        }
        cases = []
        for index in included:
            case, copy = self.tallies[index].record(), copies.get(self._copy_of.get(index, -1))
            cases.append(ceilings.with_ceiling(case, copy) if copy else case)
        position = {index: number for number, index in enumerate(included)}
        apart = {lineup.cases for lineup in self.lineups if not lineup.take_turns}
        comparisons = [
            compare_in_run(cases, (position[a], position[b]), paired=(a, b) not in apart)
            for a, b in self.experiment.pairs
            if a in position and b in position
        ]
        return Run(
            schema=SCHEMA,
            id=self.id,
            label=self.experiment.label,
            created=self._created,
            complete=complete,
            command=self.experiment.command,
            settings=self.experiment.settings,
            environment=self._environment,
            cases=cases,
            comparisons=[comparison for comparison in comparisons if comparison],
            ceilings=list(copies.values()),
            warnings=list(self.warnings),
        )
