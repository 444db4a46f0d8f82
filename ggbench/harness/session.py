"""What a worker process does. The parent calls these methods in order, through a pipe."""

import gc
import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ggbench.backends import system
from ggbench.backends.protocol import Device, UnavailableError, one_line
from ggbench.backends.registry import Entry
from ggbench.harness.card import CardWatch
from ggbench.harness.inputs import input_blocks
from ggbench.harness.job import Job
from ggbench.harness.timing import Timer, settle
from ggbench.harness.trial import run_trial
from ggbench.harness.verify import Verifier
from ggbench.ops.tensors import Tensor
from ggbench.records.run import CardRound, HeadValue, Settings


@dataclass(frozen=True)
class Support:
    """A backend's answer about one case."""

    refusal: str | None
    threads: int
    scratch_bytes: int = 0
    bytes_moved: int | None = None
    advice: str | None = None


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
    form: str | None
    finite: bool  # whether the right results are


class Session:
    def load(self, entry: Entry) -> None:
        self._backend = entry.load()

    def explain(self, error: BaseException) -> str:
        return self._backend.explain(error) if hasattr(self, "_backend") else one_line(error)

    def describe(self) -> tuple[list[Device], dict[str, str], list[str]]:
        backend = self._backend
        return backend.devices(), backend.versions(), [str(file) for file in backend.files()]

    def support(self, job: Job) -> Support:
        backend, graph, device = self._backend, job.plan().graph, job.device
        threads = backend.threads_used(job.threads)
        if refusal := backend.unsupported(graph, device):
            return Support(refusal, threads)
        sizes = backend.scratch_bytes(graph, device), backend.bytes_moved(graph)
        return Support(None, threads, *sizes, backend.advice(graph, device, threads))

    def trial(self, job: Job, values: str, seed: int) -> float:
        refusal = self._backend.unsupported(job.graph, job.device)
        if values != "ordinary":
            refusal = refusal or self._backend.special_values_differ(job.graph, job.device)
        if refusal:
            raise UnavailableError(refusal)
        return run_trial(self._backend, job, values, seed)

    def listings(self, job: Job) -> dict[str, str]:
        with closing(self._backend.prepare(job.plan(), job.device, job.threads)) as program:
            return program.listings()

    def set_up(self, job: Job, settings: Settings) -> None:
        plan, device = job.plan(), job.device
        self._plan, self._settings = plan, settings
        self._samples_s: list[float] = []
        self._kernel_samples_s: list[float] = []
        self._settled = True
        self._watch = CardWatch(device) if device.is_card else None
        self._program = self._backend.prepare(plan, device, job.threads)
        if self._watch:
            self._watch.take_baseline(self._program)
        self._blocks = input_blocks(job.graph, settings.seed, settings.fill)
        full, tolerances = settings.verify == "full", job.tolerances(self._backend)
        self._verifier = Verifier(plan, self._blocks, settings.seed, full, tolerances)
        gc.disable()
        self._resident = system.ResidentPeak()
        self._program.allocate()
        self._write(plan.graph.inputs)
        self._program.tune()
        self._resident.forget()
        destroyed = plan.overwritten if self._program.follows_plan else plan.graph.inputs
        restore = partial(self._write, destroyed) if plan.overwritten else None
        # A set twice the cache's size still finds part of itself there.
        self._flush = device.is_card and plan.size_bytes <= 2 * device.cache_bytes_at_most
        self._timer = Timer(self._program, restore, self._flush)

    def warm_up(self) -> None:
        self._timer.warm_up()
        if self._watch:
            self._watch.read_memory()

    def run_bare(self, calls: int) -> float:
        """For a profiler: the calls and nothing between them. Gives the mean seconds."""
        start = time.perf_counter()
        for _ in range(calls):
            self._program.run()
        self._program.synchronize()
        return (time.perf_counter() - start) / calls

    def get_ready(self) -> None:
        self._timer.choose_batch()
        self._pass_turn()

    def sample(self, others_waiting: bool) -> None:
        if len(self._samples_s) == self._settings.samples - 1:
            self._verifier.poison(self._program)  # only now, lest a warm-up's result be verified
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
            verified=self._verifier.check(self._program, self._timer.warm_up),
            head=self._head() if self._settings.head else None,
            form=self._program.form,
            finite=self._verifier.all_finite or bool(self._settings.fill),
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
