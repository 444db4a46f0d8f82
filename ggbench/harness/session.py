"""What a worker process does. The parent calls these methods in order, through a pipe."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ggbench.backends import system
from ggbench.backends.protocol import Device
from ggbench.backends.registry import Entry
from ggbench.harness.inputs import input_blocks
from ggbench.harness.timing import Timer, settle
from ggbench.harness.verify import Verifier
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor
from ggbench.records.run import HeadValue, Settings


@dataclass(frozen=True)
class Support:
    """A backend's answer about one case."""

    refusal: str | None
    threads: int
    scratch_bytes: int


@dataclass(frozen=True)
class Round:
    """One worker's verified measurements."""

    samples_s: list[float]
    calls_per_sample: int
    host_peak_bytes: int
    host_peak_source: str
    verified: Literal["full", "sampled"]
    head: list[HeadValue] | None
    warnings: list[str]


class Session:
    def load(self, entry: Entry) -> None:
        self._backend = entry.load()

    def describe(self) -> tuple[list[Device], dict[str, str]]:
        return self._backend.devices(), self._backend.versions()

    def support(self, graph: Graph, device: Device, threads: int) -> Support:
        backend = self._backend
        refusal = backend.unsupported(graph, device)
        scratch_bytes = 0 if refusal else backend.scratch_bytes(graph, device)
        return Support(refusal, backend.threads_used(threads), scratch_bytes)

    def set_up(self, plan: Plan, device: Device, threads: int, settings: Settings) -> None:
        self._plan, self._settings = plan, settings
        self._samples_s: list[float] = []
        self._warnings: set[str] = set()
        self._program = self._backend.prepare(plan, device, threads)
        self._blocks = input_blocks(plan.graph, settings.seed, settings.fill)
        self._verifier = Verifier(plan, self._blocks, settings.seed, settings.verify == "full")
        gc.disable()
        self._resident = system.ResidentPeak()
        self._program.allocate()
        self._verifier.poison(self._program)
        self._write(plan.graph.inputs)
        restore = (lambda: self._write(plan.overwritten)) if plan.overwritten else None
        self._timer = Timer(self._program, restore)

    def warm_up(self) -> None:
        self._timer.warm_up()

    def get_ready(self) -> None:
        self._timer.choose_batch()
        self._pass_turn()

    def sample(self, others_waiting: bool) -> None:
        self._samples_s.append(self._timer.sample())
        if others_waiting:
            self._pass_turn()

    def finish(self) -> Round:
        """Verify what the last timed call left."""
        host_peak_bytes = self._resident.stop()  # before the verifier takes its scratch
        return Round(
            samples_s=self._samples_s,
            calls_per_sample=self._timer.calls_per_sample,
            host_peak_bytes=host_peak_bytes,
            host_peak_source=self._resident.source,
            verified=self._verifier.check(self._program),
            head=self._head() if self._settings.head else None,
            warnings=sorted(self._warnings),
        )

    def _write(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._program.fill(tensor, self._blocks[tensor])

    def _pass_turn(self) -> None:
        if not settle():
            self._warnings.add(
                "a backend's threads keep spinning between its turns, which slows the other "
                "cases. Unset OMP_WAIT_POLICY, or measure that backend alone."
            )

    def _head(self) -> list[HeadValue]:
        result = self._plan.graph.results[0]
        values = self._program.read(result, 0, min(self._settings.head, result.elements))
        return [_spell(float(value)) for value in values]


def _spell(value: float) -> HeadValue:
    """JSON has no number for these."""
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"
