"""One round of one group: fresh workers that take turns, sample by sample."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ggbench.ops.graph import op_of
from ggbench.process import Worker
from ggbench.records.run import Method
from ggbench.worker.job import CaseError, Job, Result
from ggbench.worker.session import Session


class Round:
    def __init__(
        self,
        jobs: Mapping[int, Job],
        method: Method,
        number: int,
        shuffler: random.Random,
        on_step: Callable[[int], None],
        on_output: Callable[[str], None],
    ) -> None:
        self._jobs, self._method, self._shuffler = jobs, method, shuffler
        self._number = number
        self._on_step, self._on_output = on_step, on_output
        self._workers: dict[int, Worker] = {}
        self.results: dict[int, Result | CaseError] = {}

    @staticmethod
    def steps_per_job(method: Method) -> int:
        return 3 + method.samples

    def run(self) -> None:
        """Fills `results`, which keeps what was finished if this is interrupted."""
        try:
            for index, job in self._jobs.items():  # imports may overlap; nothing else
                self._workers[index] = Worker(job.entry, self._on_output)
            for step in (
                self._load,
                self._set_up,
                *[self._sample] * self._method.samples,
                self._finish,
            ):
                for index in self._shuffler.sample(list(self._workers), len(self._workers)):
                    with self._failing_alone(index):
                        step(index, self._workers[index])
                        self._on_step(index)
        finally:
            for worker in self._workers.values():
                worker.close()

    def _load(self, index: int, worker: Worker) -> None:
        worker.wait_until_loaded()
        moved_gb = self._jobs[index].graph.bytes_moved / 1e9
        worker.timeout_s = self._method.timeout_s or 60 + 60 * moved_gb

    def _set_up(self, index: int, worker: Worker) -> None:
        worker.call(Session.set_up, self._jobs[index], self._method, self._number)
        for _ in range(max(1, self._method.warmup)):  # the batch size needs one call's time
            worker.call(Session.warm_up)
        worker.call(Session.get_ready)

    def _sample(self, index: int, worker: Worker) -> None:
        worker.call(Session.sample, others_waiting=len(self._workers) > 1)

    def _finish(self, index: int, worker: Worker) -> None:
        graph = self._jobs[index].graph  # the reference is our own time, not the backend's
        reads = sum(node.elements * op_of(node).reads_per_result(node) for node in graph.nodes)
        worker.timeout_s = min(worker.timeout_s + reads * (1 + self._method.samples) / 1e6, 1e6)
        self.results[index] = worker.call(Session.finish)

    @contextmanager
    def _failing_alone(self, index: int) -> Iterator[None]:
        try:
            yield
        except CaseError as error:
            self.results[index] = error
            self._workers.pop(index).close()
