"""What a worker process does. The parent calls these methods in order, through a pipe."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ggbench.backends import system
from ggbench.backends.protocol import Device
from ggbench.backends.registry import Entry
from ggbench.harness.card import CardWatch
from ggbench.harness.inputs import input_blocks
from ggbench.harness.timing import Timer, settle
from ggbench.harness.verify import Verifier
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor
from ggbench.records.run import CardRound, HeadValue, Settings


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
    settled: bool  # whether its threads came to rest between turns
    kernel_samples_s: list[float]
    card: CardRound | None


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
        self._kernel_samples_s: list[float] = []
        self._settled = True
        self._watch = CardWatch(device) if device.is_card else None
        self._program = self._backend.prepare(plan, device, threads)
        if self._watch:
            self._watch.take_baseline(self._program)
        self._blocks = input_blocks(plan.graph, settings.seed, settings.fill)
        self._verifier = Verifier(plan, self._blocks, settings.seed, settings.verify == "full")
        gc.disable()
        self._resident = system.ResidentPeak()
        self._program.allocate()
        self._verifier.poison(self._program)
        self._write(plan.graph.inputs)
        restore = (lambda: self._write(plan.overwritten)) if plan.overwritten else None
        # A set twice the cache's size still finds part of itself there.
        self._flush = device.is_card and plan.size_bytes <= 2 * (device.cache_bytes or 0)
        self._timer = Timer(self._program, restore, self._flush)

    def warm_up(self) -> None:
        self._timer.warm_up()
        if self._watch:
            self._watch.read_memory()

    def get_ready(self) -> None:
        self._timer.choose_batch()
        self._pass_turn()

    def sample(self, others_waiting: bool) -> None:
        self._samples_s.append(self._timer.sample())
        if kernel_s := self._timer.kernel_sample():
            self._kernel_samples_s.append(kernel_s)
        if self._watch:
            self._watch.read_condition()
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
            settled=self._settled,
            kernel_samples_s=self._kernel_samples_s,
            card=self._watch.report(self._flush) if self._watch else None,
        )

    def _write(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._program.fill(tensor, self._blocks[tensor])

    def _pass_turn(self) -> None:
        self._settled = settle() and self._settled

    def _head(self) -> list[HeadValue]:
        result = self._plan.graph.results[0]
        values = self._program.read(result, 0, min(self._settings.head, result.elements))
        return [_spell(float(value)) for value in values]


def _spell(value: float) -> HeadValue:
    """JSON has no number for these."""
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"
