"""What a worker process does. The parent calls these methods through a pipe."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from ggbench.backends import system
from ggbench.backends.devices import Device
from ggbench.backends.protocol import UnavailableError, one_line
from ggbench.backends.registry import Entry
from ggbench.ops.declaration import Trial
from ggbench.ops.tensors import Tensor
from ggbench.records.run import HeadValue, Method
from ggbench.worker.card import CardWatch
from ggbench.worker.inputs import input_blocks
from ggbench.worker.job import CaseError, Job, Result
from ggbench.worker.timing import Timer, settle
from ggbench.worker.trial import Limit, run_trial, trials_of_limits
from ggbench.worker.verify import Verifier, WrongResultError

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


class Session:
    def call(
        self,
        method: Callable[Concatenate["Session", Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        """Whatever goes wrong is a CaseError."""
        try:
            return method(self, *arguments, **keywords)
        except WrongResultError as error:
            raise CaseError("wrong", str(error)) from error
        except UnavailableError as error:
            raise CaseError("unsupported", str(error)) from error
        except MemoryError as error:
            advice = "Free some, or choose a smaller size."
            raise CaseError("too_large", f"memory ran out ({error}). {advice}") from error
        except (Exception, SystemExit) as error:
            explain = self.backend.explain if hasattr(self, "backend") else one_line
            raise CaseError("failed", explain(error)) from error

    def load(self, entry: Entry) -> None:
        self.backend = entry.load()

    def describe(self) -> tuple[list[Device], dict[str, str], list[str]]:
        backend = self.backend
        return backend.devices(), backend.versions(), [str(file) for file in backend.files()]

    def limits_to_try(self, job: Job) -> dict[Limit, list[Trial]]:
        return trials_of_limits(self.backend, job)

    def complete(self, job: Job) -> Job:
        """The job with what the backend says of it."""
        backend, graph, threads = (
            self.backend,
            job.plan.graph,
            self.backend.threads_used(job.threads),
        )
        if reason := backend.unsupported(graph, job.on):
            return replace(job, threads=threads, refusal=CaseError("unsupported", reason))
        return replace(
            job,
            threads=threads,
            scratch_bytes=backend.scratch_bytes(graph, job.on),
            bytes_moved=backend.bytes_moved(graph),
            advice=backend.advice(graph, job.on, threads),
        )

    def trial(self, job: Job, values: str, seed: int) -> float:
        return run_trial(self.backend, job, values, seed)

    def listings(self, job: Job) -> dict[str, str]:
        with closing(self.backend.prepare(job.plan, job.on, job.threads)) as program:
            return program.listings()

    def set_up(self, job: Job, method: Method) -> None:
        plan, device = job.plan, job.on
        self._plan, self._method = plan, method
        self._samples_s: list[float] = []
        self._kernel_samples_s: list[float] = []
        self._settled = True
        self._watch = CardWatch(device) if device.is_card else None
        self._program = self.backend.prepare(plan, device, job.threads)
        if self._watch:
            self._watch.take_baseline(self._program)
        self._blocks = input_blocks(job.graph, method.seed, method.fill)
        full, tolerances = method.verify == "full", self.backend.tolerances(job.graph, device)
        self._verifier = Verifier(plan, self._blocks, method.seed, full, tolerances)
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
        if len(self._samples_s) == self._method.samples - 1:
            self._verifier.poison(self._program)  # only now, lest a warm-up's result be verified
        self._samples_s.append(self._timer.sample())
        if kernel_s := self._timer.kernel_sample():
            self._kernel_samples_s.append(kernel_s)
        if self._watch:
            self._watch.read_condition()
        if others_waiting:
            self._pass_turn()

    def finish(self) -> Result:
        """Verify what the last timed call left."""
        host_peak_bytes = self._resident.stop()  # before the verifier takes its scratch
        return Result(
            samples_s=self._samples_s,
            calls_per_sample=self._timer.calls_per_sample,
            host_peak_bytes=host_peak_bytes,
            host_peak_source=self._resident.source,
            verified=self._verifier.check(self._program, self._timer.warm_up),
            head=self._head() if self._method.head else None,
            form=self._program.form,
            finite=self._verifier.all_finite or bool(self._method.fill),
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
        values = self._program.read(result, 0, min(self._method.head, result.elements))
        return [_spell(float(value)) for value in values]


def _spell(value: float) -> HeadValue:
    """JSON has no number for these."""
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"
