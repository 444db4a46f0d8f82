"""One round of one group: workers that take turns, sample by sample."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from ggbench.ops.graph import op_of
from ggbench.planning.job import CaseError, Job
from ggbench.process import PartyWorker, Worker
from ggbench.records.run import Method
from ggbench.worker.party import Party
from ggbench.worker.result import Result
from ggbench.worker.session import Session
from ggbench.worker.timing import MIN_SAMPLE_S

Results = dict[int, Result | CaseError]
_LONGEST_SILENCE_S = 0.2


class Seat(Protocol):
    """A worker in a round, with the cases that it runs."""

    def start(self) -> None: ...

    def load(self) -> None: ...

    def set_up(self, number: int, others_waiting: bool) -> float:
        """Give roughly the seconds of a call."""

    def sample(self, is_last: bool, others_waiting: bool) -> None: ...

    def finish(self, samples: int) -> Results: ...

    def blame(self, error: CaseError) -> Results:
        """Give the error to the case that caused it, if that is known."""

    def close(self) -> None: ...


class Round:
    def __init__(
        self, seats: Sequence[Seat], samples: int | Callable[[float], int], number: int
    ) -> None:
        """`samples` is a count, or a function that gives one from the slowest call's seconds."""
        self.seats, self._choose_samples, self._number = [*seats], samples, number
        self.samples = 0
        self.results: Results = {}

    def run(self, on_step: Callable[[float], None]) -> None:
        """Fills `results`, which keeps what was finished if this is interrupted."""
        calls_s = [0.0]
        try:
            for seat in self.seats:  # loading may overlap; nothing else
                seat.start()
            self._take_turns(lambda seat: seat.load())
            self._take_turns(
                lambda seat: calls_s.append(seat.set_up(self._number, self._is_shared))
            )
            choose = self._choose_samples
            self.samples = choose(max(calls_s)) if callable(choose) else choose
            for count in range(1, self.samples + 1):
                on_step(count / (self.samples + 2))
                self._take_turns(partial(self._sample, is_last=count == self.samples))
            self._take_turns(lambda seat: self.results.update(seat.finish(self.samples)))
        finally:
            for seat in self.seats:
                seat.close()

    @property
    def _is_shared(self) -> bool:
        return len(self.seats) > 1

    def _sample(self, seat: Seat, is_last: bool) -> None:
        seat.sample(is_last, self._is_shared)

    def _take_turns(self, step: Callable[[Seat], None]) -> None:
        # Not by the seed: a repeat gets another order.
        for seat in random.Random().sample(self.seats, len(self.seats)):
            try:
                step(seat)
            except CaseError as error:
                self.results |= seat.blame(error)
                self.seats.remove(seat)
                seat.close()


class LoneSeat:
    """One case in a worker of its own. `keep_worker` is given it back, if the case went well."""

    def __init__(
        self,
        index: int,
        job: Job,
        method: Method,
        kept: dict[str, bytes] | None,
        start_worker: Callable[[], Worker],
        keep_worker: Callable[[Worker], None] | None = None,
    ) -> None:
        self.jobs, self._index, self._job = {index: job}, index, job
        self._method, self._kept, self._start_worker = method, kept, start_worker
        self._keep_worker, self._is_kept = keep_worker, False

    def start(self) -> None:
        self._worker = self._start_worker()

    def load(self) -> None:
        self._worker.wait_until_loaded()
        self._worker.timeout_s = _timeout_s(self._job, self._method)

    def set_up(self, number: int, others_waiting: bool) -> float:
        self._worker.call(Session.set_up, self._job, self._method, number, self._kept)
        for _ in range(max(1, self._method.warmup)):  # the batch size needs one call's time
            self._worker.call(Session.warm_up)
        return self._worker.call(Session.get_ready, others_waiting)

    def sample(self, is_last: bool, others_waiting: bool) -> None:
        self._worker.call(Session.sample, is_last, others_waiting)

    def finish(self, samples: int) -> Results:
        self._worker.timeout_s = _timeout_s(self._job, self._method, verified_samples=samples)
        result = self._worker.call(Session.finish)
        if self._keep_worker:
            self._worker.call(Session.clear)
            self._keep_worker(self._worker)
            self._is_kept = True
        return {self._index: result}

    def blame(self, error: CaseError) -> Results:
        return {self._index: error}

    def close(self) -> None:
        if hasattr(self, "_worker") and not self._is_kept:
            self._worker.close()


class PartySeat:
    """Several cases in one worker, which may have served other groups."""

    def __init__(
        self,
        jobs: Mapping[int, Job],
        method: Method,
        kept: Mapping[int, dict[str, bytes]],
        find_worker: Callable[[], PartyWorker],
    ) -> None:
        self.jobs, self._method, self._find_worker = dict(jobs), method, find_worker
        self._kept, self._waiting_samples = {index: kept[index] for index in jobs}, 0
        self._is_finished = False
        self.trouble: CaseError | None = None  # that no case could be blamed for

    def start(self) -> None:
        self._worker = self._find_worker()

    def load(self) -> None:
        self._worker.wait_until_loaded()
        self._worker.timeout_s = sum(_timeout_s(job, self._method) for job in self.jobs.values())

    def set_up(self, number: int, others_waiting: bool) -> float:
        arguments = self.jobs, self._method, number, self._kept
        self._call_s = self._worker.ask(Party.set_up, *arguments)
        if others_waiting:
            self._worker.ask(Party.pass_turn)
        return self._call_s

    def sample(self, is_last: bool, others_waiting: bool) -> None:
        self._waiting_samples += 1
        # Short samples are taken at one go, so that the threads never fall asleep.
        is_brief = max(self._call_s, MIN_SAMPLE_S) * self._waiting_samples < _LONGEST_SILENCE_S
        if is_last or others_waiting or not is_brief:
            self._worker.ask(Party.sample, self._waiting_samples, others_waiting)
            self._waiting_samples = 0

    def finish(self, samples: int) -> Results:
        timeouts_s = (_timeout_s(job, self._method, samples) for job in self.jobs.values())
        self._worker.timeout_s = sum(timeouts_s)
        results = self._worker.ask(Party.finish)
        errors = [result for result in results.values() if isinstance(result, CaseError)]
        if len(errors) == len(results):  # one may have spoiled the weights of all
            raise errors[0]
        self._is_finished = not errors
        return results

    def blame(self, error: CaseError) -> Results:
        if (running := self._worker.running_case) in self.jobs:
            return {running: CaseError(error.status, f"in a shared process, {error.reason}")}
        self.trouble = error
        return {}

    def close(self) -> None:
        if hasattr(self, "_worker") and not self._is_finished:
            self._worker.close()


def _timeout_s(job: Job, method: Method, verified_samples: int | None = None) -> float:
    moved_gb = job.graph.bytes_moved * (1 + job.copies) / 1e9
    timeout_s = method.timeout_s or 60 + 60 * moved_gb + job.entry.compile_s
    if verified_samples is None:
        return timeout_s
    # The reference is our own time, not the backend's.
    reads = sum(node.elements * op_of(node).reads_per_result(node) for node in job.graph.nodes)
    return min(timeout_s + reads * (1 + verified_samples) / 1e6, 1e6)
