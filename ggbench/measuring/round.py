"""One round of one group: fresh workers that take turns, sample by sample."""

import random
from collections.abc import Callable, Mapping
from functools import partial

from ggbench.backends.registry import Entry
from ggbench.ops.graph import op_of
from ggbench.planning.job import CaseError, Job
from ggbench.process import Worker
from ggbench.records.run import Method
from ggbench.worker.result import Result
from ggbench.worker.session import Session


class Round:
    def __init__(
        self,
        jobs: Mapping[int, Job],
        method: Method,
        samples: int | Callable[[float], int],
        number: int,
        kept: Mapping[int, dict[str, bytes]],
        start_worker: Callable[[Entry], Worker],
    ) -> None:
        """`samples` is a count, or a function that gives one from the slowest call's seconds."""
        self._jobs, self._method, self._choose_samples = jobs, method, samples
        self.samples = 0
        self._number, self._kept, self._start_worker = number, kept, start_worker
        self._workers: dict[int, Worker] = {}
        self._slowest_call_s = 0.0
        self.results: dict[int, Result | CaseError] = {}

    def run(self, on_step: Callable[[float], None]) -> None:
        """Fills `results`, which keeps what was finished if this is interrupted."""
        try:
            for index, job in self._jobs.items():  # loading may overlap; nothing else
                self._workers[index] = self._start_worker(job.entry)
            self._take_turns(self._load)
            self._take_turns(self._set_up)
            choose = self._choose_samples
            self.samples = choose(self._slowest_call_s) if callable(choose) else choose
            for count in range(1, self.samples + 1):
                on_step(count / (self.samples + 2))
                self._take_turns(partial(self._sample, is_last=count == self.samples))
            self._take_turns(self._finish)
        finally:
            for worker in self._workers.values():
                worker.close()

    def _take_turns(self, step: Callable[[int, Worker], None]) -> None:
        # Not by the seed: a repeat gets another order.
        for index in random.Random().sample(list(self._workers), len(self._workers)):
            try:
                step(index, self._workers[index])
            except CaseError as error:
                self.results[index] = error
                self._workers.pop(index).close()

    def _load(self, index: int, worker: Worker) -> None:
        worker.wait_until_loaded()
        job = self._jobs[index]
        moved_gb = job.graph.bytes_moved * (1 + job.copies) / 1e9
        worker.timeout_s = self._method.timeout_s or 60 + 60 * moved_gb + job.entry.compile_s

    def _set_up(self, index: int, worker: Worker) -> None:
        worker.call(
            Session.set_up, self._jobs[index], self._method, self._number, self._kept.get(index)
        )
        for _ in range(max(1, self._method.warmup)):  # the batch size needs one call's time
            worker.call(Session.warm_up)
        self._slowest_call_s = max(self._slowest_call_s, worker.call(Session.get_ready))

    def _sample(self, index: int, worker: Worker, is_last: bool) -> None:
        worker.call(Session.sample, is_last, others_waiting=len(self._workers) > 1)

    def _finish(self, index: int, worker: Worker) -> None:
        graph = self._jobs[index].graph  # the reference is our own time, not the backend's
        reads = sum(node.elements * op_of(node).reads_per_result(node) for node in graph.nodes)
        worker.timeout_s = min(worker.timeout_s + reads * (1 + self.samples) / 1e6, 1e6)
        self.results[index] = worker.call(Session.finish)
