"""Gives the cases of each round their workers, and keeps what one round hands to the next.

A case that shares a worker first has a round alone. That measures its memory, and names it if it
crashes or is wrong. The times of that round do not count.

A worker on a card also serves the next round, because opening a card takes far longer than a round.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count

from ggbench.backends import kept
from ggbench.measuring.round import LoneSeat, PartySeat, Results, Round, Seat
from ggbench.nursery import Nurseries
from ggbench.planning.job import CaseError, Job
from ggbench.planning.schedule import Group
from ggbench.process import PartyWorker, Worker
from ggbench.records.run import Method
from ggbench.worker.result import Result

Members = tuple[int, ...]


class Seating(ExitStack):
    def __init__(
        self, jobs: Sequence[Job], method: Method, on_output: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._jobs, self._method, self._on_output = jobs, method, on_output
        self._nurseries = self.enter_context(Nurseries())
        self._kept: dict[int, dict[str, bytes]] = {}
        self._alone: dict[int, Result] = {}
        self._met: set[int] = set()
        self._doubted: dict[int, CaseError] = {}
        self._parted: set[int] = set()
        self._lasting: dict[object, tuple[PartyWorker, set[Members]]] = {}
        self._waiting_on_cards: list[tuple[Job, Worker]] = []  # each with its last job
        self.callback(self._close_lasting)
        self.callback(self._dismiss_waiting)

    def try_alone(self, group: Group, members: Sequence[int]) -> Results:
        """Give each member of a party its round alone, if it has had none."""
        results: Results = {}
        for party in self._parties(group, members):
            for index in (index for index in party if index not in self._alone):
                for other in (other for other in party if other in self._alone):
                    self._kept[index] = kept.about_the_graph(self._kept[other])
                alone = Round([self._lone_seat(index)], samples=1, number=0)
                alone.run(lambda _: None)
                results |= self.take(alone.results)
                if isinstance(result := results[index], Result):
                    self._alone[index] = result
        return results

    def seats(self, group: Group, members: Sequence[int]) -> list[Seat]:
        parties = [*self._parties(group, members)]
        lone = [index for index in members if not any(index in party for party in parties)]
        self._dismiss_waiting(needed=[self._jobs[index] for index in lone])
        return [*map(self._party_seat, parties, count()), *map(self._lone_seat, lone)]

    def settle(self, seat: PartySeat, results: Results) -> CaseError | None:
        """Judge a party's faults, changing `results`. If the party must end, give the cause.

        A fault in its first round may come from sharing itself, so that round is repeated. If the
        fault does not return, it was a rare one of that case. If it does, nobody is blamed.
        """
        own = {index: results[index] for index in seat.jobs if index in results}
        faults = {index: each for index, each in own.items() if isinstance(each, CaseError)}
        doubted = {index: self._doubted.pop(index) for index in seat.jobs if index in self._doubted}
        if not (faults or seat.trouble):
            self._met.update(seat.jobs)
            results |= doubted
            return None
        if faults and self._met.issuperset(seat.jobs):
            return None
        for index in own:
            del results[index]
        if faults and not doubted:
            self._doubted |= faults
            return None
        self._parted.update(seat.jobs)
        return seat.trouble or next(iter(faults.values()))

    def take(self, results: Results) -> Results:
        """Keep what the next round needs, and add to a shared round the figures from alone."""
        taken = dict(results)
        for index, result in results.items():
            if isinstance(result, Result):
                self._kept[index], readings = result.kept, result.readings
                if "shares" in readings:
                    readings = self._alone[index].readings | readings
                taken[index] = replace(result, readings=readings, kept={})
        return taken

    def _parties(self, group: Group, members: Sequence[int]) -> Iterator[Members]:
        for party in group.parties:
            present = tuple(i for i in party if i in members and i not in self._parted)
            if len(present) > 1:
                yield present

    def _lone_seat(self, index: int) -> LoneSeat:
        job = self._jobs[index]

        def keep(worker: Worker) -> None:
            self._waiting_on_cards.append((job, worker))

        start = partial(self._lone_worker, job)
        # A user's kernel may keep what it made of the weights.
        lasts = job.on.is_card and not job.entry.is_users_kernel
        return LoneSeat(
            index, job, self._method, self._kept.get(index), start, keep if lasts else None
        )

    def _lone_worker(self, job: Job) -> Worker:
        for place, (last, _) in enumerate(self._waiting_on_cards):
            if _takes_the_same_worker(job, last):
                return self._waiting_on_cards.pop(place)[1]
        return Worker(job.entry, self._on_output, self._nurseries)

    def _dismiss_waiting(self, needed: Sequence[Job] = ()) -> None:
        """Close the workers that these jobs will not take. Each holds some of a card's memory."""
        waiting, self._waiting_on_cards = self._waiting_on_cards, []
        for last, worker in waiting:
            seats = sum(_takes_the_same_worker(job, last) for job in needed)
            taken = sum(_takes_the_same_worker(job, last) for job, _ in self._waiting_on_cards)
            if taken < seats:
                self._waiting_on_cards.append((last, worker))
            else:
                worker.close()

    def _party_seat(self, party: Members, place: int) -> PartySeat:
        jobs = {index: self._jobs[index] for index in party}
        return PartySeat(jobs, self._method, self._kept, partial(self._worker_for, party, place))

    def _worker_for(self, party: Members, place: int) -> PartyWorker:
        """A worker serves each party once, so that each round draws its addresses anew.

        `place` tells apart the parties of one round, which are alive together.
        """
        jobs = [self._jobs[index] for index in party]
        key = frozenset(job.entry for job in jobs), jobs[0].threads, place
        worker, served = self._lasting.get(key, (None, set()))
        if worker and any({*party} & {*other} for other in served):
            worker.close()
        if worker is None or worker.is_closed:
            worker, served = PartyWorker(jobs[0].entry, self._on_output, self._nurseries), set()
        self._lasting[key] = worker, served | {party}
        return worker

    def _close_lasting(self) -> None:
        for worker, _ in self._lasting.values():
            worker.close()


def _takes_the_same_worker(job: Job, other: Job) -> bool:
    return (job.entry, job.on.id) == (other.entry, other.on.id)
