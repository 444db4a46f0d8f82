"""One round of one lineup: fresh workers that take turns, sample by sample."""

import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ggbench.harness.placement import Placement
from ggbench.harness.process import START_TIMEOUT_S, CaseError, Worker
from ggbench.harness.session import Round
from ggbench.records.run import Settings


class Heat:
    def __init__(
        self,
        placements: Mapping[int, Placement],
        settings: Settings,
        shuffler: random.Random,
        on_step: Callable[[int], None],
        on_output: Callable[[str], None],
    ) -> None:
        self._placements, self._settings, self._shuffler = placements, settings, shuffler
        self._on_step, self._on_output = on_step, on_output
        self._workers: dict[int, Worker] = {}
        self.results: dict[int, Round | CaseError] = {}

    @staticmethod
    def steps_per_case(settings: Settings) -> int:
        return 4 + max(1, settings.warmup) + settings.samples

    def run(self) -> None:
        """Fills `results`, which keeps what was finished if this is interrupted."""
        with ExitStack() as stack:
            for case, placement in self._placements.items():  # imports may overlap; nothing else
                self._workers[case] = stack.enter_context(Worker(placement.entry, self._on_output))
            for case in self._shuffled():
                self._receive(case, START_TIMEOUT_S)
            for case in self._shuffled():
                self._set_up(case)
            for _ in range(self._settings.samples):
                for case in self._shuffled():
                    self._call(case, "sample", len(self._workers) > 1)
            for case in list(self._workers):
                if finished := self._call(case, "finish"):
                    self.results[case] = finished

    def _set_up(self, case: int) -> None:
        self._call(case, "set_up", self._placements[case].job, self._settings)
        for _ in range(max(1, self._settings.warmup)):  # the batch size needs one call's time
            self._call(case, "warm_up")
        self._call(case, "get_ready")

    def _call(self, case: int, method: str, *arguments: object) -> Any:
        if case not in self._workers:
            return None
        self._workers[case].send(method, *arguments)
        graph = self._placements[case].case.graph
        timeout_s = self._settings.timeout_s or 60 + 60 * graph.bytes_moved / 1e9
        if method == "finish":  # the reference is our own time, not the backend's
            reads = sum(node.elements for node in graph.nodes) * graph.reference_reads
            timeout_s = min(timeout_s + reads / 1e6, 1e6)
        return self._receive(case, timeout_s)

    def _receive(self, case: int, timeout_s: float) -> Any:
        try:
            reply = self._workers[case].receive(timeout_s)
        except CaseError as error:
            self.results[case] = error
            self._workers.pop(case).close()
            return None
        self._on_step(case)
        return reply

    def _shuffled(self) -> list[int]:
        return self._shuffler.sample(list(self._workers), len(self._workers))
