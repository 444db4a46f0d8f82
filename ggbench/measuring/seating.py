"""Gives the cases of each round their workers, and keeps what one round hands to the next.

A case that shares a worker first has a round alone. That measures its memory, and names it if it
crashes or is wrong. The times of that round do not count.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ggbench.backends import kept
from ggbench.measuring.round import LoneSeat, PartySeat, Results, Round, Seat
from ggbench.nursery import Nurseries
from ggbench.planning.job import Job
from ggbench.planning.schedule import Group
from ggbench.process import PartyWorker, Worker
from ggbench.records.run import Method
from ggbench.worker.result import Result

Members = tuple[int, ...]
# A shared sample may be shorter than a lone one, since its turns are so close together.
_ENOUGH_TURNS, _MOST_SHORTENING, _MOST_LENGTHENING = 8, 4, 16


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
        self._parted: set[int] = set()
        self._lasting: dict[object, tuple[PartyWorker, set[Members]]] = {}
        self.callback(self._close_lasting)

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
        lone = (index for index in members if not any(index in party for party in parties))
        return [*map(self._party_seat, parties), *map(self._lone_seat, lone)]

    def part(self, members: Sequence[int]) -> None:
        """Give these cases workers of their own from now on."""
        self._parted.update(members)

    def take(self, results: Results) -> Results:
        """Keep what the next round needs, and add to a shared round the figures from alone."""
        taken = dict(results)
        for index, result in results.items():
            if isinstance(result, Result):
                self._kept[index], readings = result.kept, result.readings
                if "shares" in readings:
                    readings = self._alone[index].readings | readings
                    self._met.add(index)
                taken[index] = replace(result, readings=readings, kept={})
        return taken

    def _parties(self, group: Group, members: Sequence[int]) -> Iterator[Members]:
        for party in group.parties:
            present = tuple(i for i in party if i in members and i not in self._parted)
            if len(present) > 1:
                yield present

    def _lone_seat(self, index: int) -> LoneSeat:
        start = partial(Worker, on_output=self._on_output, nurseries=self._nurseries)
        return LoneSeat(index, self._jobs[index], self._method, self._kept.get(index), start)

    def _party_seat(self, party: Members) -> PartySeat:
        jobs = {index: self._jobs[index] for index in party}
        batches = [self._alone[index].readings["calls_per_sample"] for index in party]
        # All get the same turns, because the first call of a turn is a little slower than the rest.
        calls = min(max(batches), _MOST_LENGTHENING * min(batches))
        calls = max(min(calls, _ENOUGH_TURNS), calls // _MOST_SHORTENING)
        find_worker = partial(self._worker_for, party)
        return PartySeat(jobs, self._method, self._kept, calls, find_worker, {*party} <= self._met)

    def _worker_for(self, party: Members) -> PartyWorker:
        """A worker serves each party once, so that each round draws its addresses anew."""
        jobs = [self._jobs[index] for index in party]
        key = frozenset(job.entry for job in jobs), jobs[0].threads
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
