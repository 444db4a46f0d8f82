"""What a worker process does. The parent calls these methods through a pipe."""

import gc
import math
import os
import pickle
import time
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil

from ggbench.backends import kept, system
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program, UnavailableError, one_line
from ggbench.backends.registry import Entry
from ggbench.files import content_hash
from ggbench.ops.catalog import ListedTrial
from ggbench.ops.declaration import Values
from ggbench.ops.dtypes import Array
from ggbench.ops.planner import guarded
from ggbench.ops.tensors import Tensor
from ggbench.planning.job import CaseError, Job
from ggbench.records.case import CardRound, HeadValue
from ggbench.records.run import Method
from ggbench.worker.accuracy import relative_error
from ggbench.worker.breakdown import time_kernels
from ggbench.worker.card import CardWatch
from ggbench.worker.card_timing import CardTimer
from ggbench.worker.inputs import input_blocks
from ggbench.worker.result import Result
from ggbench.worker.timing import Timer, settle
from ggbench.worker.trial import Limit, run_trial, trials_of_limits
from ggbench.worker.verify import REFERENCE_ELEMENTS, Extent, Verifier, WrongResultError

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
# On a card the guards add exactly what the driver rounds to, so they come off the VRAM whole.
_CARD_GRANULE_BYTES = 2 << 20
MOST_SAMPLES = 30  # in a round, when their number is left to us


class Session:
    _context_bytes: int | None = None  # only a worker's first round sees a card without it

    def call(
        self,
        method: Callable[Concatenate["Session", Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        """Call one of the session's methods, and turn whatever goes wrong into a CaseError."""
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
            if not hasattr(self, "backend"):
                raise CaseError("failed", one_line(error)) from error
            refused = self.backend.refuses(error)
            raise CaseError(
                "unsupported" if refused else "failed", self.backend.explain(error)
            ) from error

    def load(self, entry: Entry) -> None:
        self.backend = entry.load()

    def describe(self) -> tuple[list[Device], dict[str, str], dict[str, str]]:
        backend = self.backend
        return (
            backend.devices(),
            backend.versions(),
            {str(f): content_hash(f) for f in backend.files()},
        )

    def limits_to_try(self, job: Job, known: Collection[Limit]) -> dict[Limit, list[ListedTrial]]:
        return trials_of_limits(self.backend, job, known)

    def complete(self, job: Job) -> Job:
        """Fill in what the backend says of the job, such as its threads or a refusal."""
        backend, graph = self.backend, job.plan.graph
        threads = backend.threads_used(graph, job.threads)
        if reason := backend.unsupported(graph, job.on):
            return replace(job, threads=threads, refusal=CaseError("unsupported", reason))
        return replace(
            job,
            threads=threads,
            scratch_bytes=backend.scratch_bytes(graph, job.on),
            bytes_moved=backend.bytes_moved(graph),
            sharing=backend.sharing(threads),
            advice=backend.advice(graph, job.on, threads),
        )

    def trial(self, job: Job, values: Values, seed: int) -> float:
        return run_trial(self.backend, job, values, seed)

    def listings(self, job: Job) -> dict[str, str]:
        with closing(self.backend.prepare(job.plan, job.on, job.threads)) as program:
            return program.listings()

    def set_up(
        self,
        job: Job,
        method: Method,
        round_number: int = 0,
        from_earlier: dict[str, bytes] | None = None,
        host: Program | None = None,
    ) -> None:
        kept.kept = dict(from_earlier or {})
        device, self._job, self._method = job.on, job, method
        self._copies: list[Program] = []
        plan = guarded(job.plan, _CARD_GRANULE_BYTES if device.is_card else 0)
        self._samples_s: list[float] = []
        self._kernel_samples_s: list[float] = []
        self._latency_samples_s: list[float] = []
        self._settled = True
        self._watch = CardWatch(device, self._context_bytes) if device.is_card else None
        is_unlimited = method.verify == "full"
        coverage = Extent() if is_unlimited else Extent.within(job.graph, REFERENCE_ELEMENTS)
        blocks, tolerances = _input_blocks(job, method, coverage), job.tolerances(self.backend)
        # A card's sample has three challenges, and testing for reused answers has some more.
        calls = 3 * max(method.samples, MOST_SAMPLES) + 8
        seed = [method.seed, round_number]
        self._verifier = Verifier(job.graph, plan, blocks, tolerances, coverage, seed, calls)
        program = self.program = self.backend.prepare(plan, device, job.threads)
        if host:
            program.join(host)
        if self._watch:
            self._watch.take_baseline(program)
        gc.disable()
        self._children_s = sum(os.times()[2:4])
        self._resident = system.ResidentPeak()
        program.allocate()
        self._verifier.load(program)
        program.tune()
        self._resident.forget()
        restore = self._verifier.restore if plan.overwritten else None
        timer = CardTimer if device.is_card else Timer
        self.timer = timer(program, self._verifier.challenges, restore)

    def warm_up(self) -> None:
        self.timer.warm_up()
        if self._watch:
            self._watch.read_memory()

    def run_bare(self, calls: int) -> float:
        """Make the calls with nothing between them, for a profiler. Gives the mean seconds."""
        start = time.perf_counter()
        for _ in range(calls):
            self.program.run()
        self.program.synchronize()
        return (time.perf_counter() - start) / calls

    def get_ready(self, others_waiting: bool = True) -> float:
        """Prepare for timing, and return roughly how many seconds one call takes."""
        if self._job.copies:
            self._host_peak_bytes = self._resident.stop()  # the copies do not count
            self._copies = [self._verifier.twin(self.program) for _ in range(self._job.copies)]
            self.program.tune_cold(self._copies)
            self.timer.rotate_through(self._copies)
        self.timer.choose_batch()
        if others_waiting:
            self._pass_turn()
        return self.timer.call_s

    def sample(self, is_last: bool, others_waiting: bool) -> None:
        timer = self.timer
        # A result repeats only if its inputs do, so the last call then gets them unchanged.
        challenged = not (is_last and self._verifier.coverage.repetition)
        if not (challenged or self._samples_s):
            timer.sample()  # so that even a lone sample follows a challenge
        suspensions = None
        while suspensions != system.Suspensions.count:
            suspensions = system.Suspensions.count
            kernel_s = timer.kernel_sample()
            if is_last:
                self._verifier.poison(self.program)  # so that no earlier result is verified
            sample_s = timer.sample(own=is_last, challenged=challenged)
        self._samples_s.append(sample_s)
        if kernel_s:
            self._kernel_samples_s.append(kernel_s)
        if timer.latency_s:
            self._latency_samples_s.append(timer.latency_s)
        if self._watch:
            self._watch.read_condition()
        if others_waiting:
            self._pass_turn()

    def finish(self) -> Result:
        """Verify what the last timed call left, and the answers to every sample's challenge."""
        program, method, verifier, timer = self.program, self._method, self._verifier, self.timer
        # Before the verifier takes its scratch.
        host_peak_bytes = self._host_peak_bytes if self._copies else self._resident.stop()
        files = {str(path): _hash(path) for path in program.loaded_files()}
        for copy in self._copies[-1:]:
            verifier.check_twin(copy)
        host_peak_bytes -= 0 if self._watch else program.guard_bytes
        verified = verifier.check(program, timer.warm_up)
        if kept.remember("gains from repeats", lambda: bytes(timer.gains_from_repeats())):
            raise WrongResultError(
                "it is far quicker when its inputs are the last call's, so it reuses that answer"
            )
        head = verifier.head(program, timer.warm_up, method.head) if method.head else None
        has_children = sum(os.times()[2:4]) > self._children_s or psutil.Process().children()
        card = self._watch.report() if self._watch else None
        self._context_bytes = card.context_bytes if card else None
        timed = self._copies or [program]
        readings = {
            "breakdown": time_kernels(timed, verifier.restore) if method.breakdown else None,
            "samples_s": self._samples_s,
            "calls_per_sample": timer.calls_per_sample,
            "host_peak_bytes": max(0, host_peak_bytes),
            "host_peak_source": self._resident.source,
            "verified": verified,
            "head": None if head is None else [_spell(float(value)) for value in head],
            "form": program.form,
            "weights_buffer": program.weights_buffer,
            "error": pickle.loads(kept.remember("error", lambda: pickle.dumps(self._error()))),
        }
        readings |= self._card_readings(card) if card else {"busy_cores": timer.busy_cores}
        is_asked_for = method.fill and verifier.weakness == "not finite"
        return Result(
            readings,
            settled=self._settled,
            weakness=None if is_asked_for else verifier.weakness,
            started_processes=bool(has_children),
            kept=kept.kept or {},
            files=files,
        )

    def verify_another_call(self) -> str:
        """Verify the challenges and one more call, since other programs may share the results."""
        self._verifier.poison(self.program)
        self.timer.warm_up()
        return self._verifier.check(self.program, self.timer.warm_up)

    def clear(self) -> None:
        """Give back what `set_up` took, so that another may follow."""
        for copy in self._copies:
            copy.release()
        self.program.close()
        # A timer's recordings hold memory too, and the next case must not see that being freed.
        self.__dict__ = {"backend": self.backend, "_context_bytes": self._context_bytes}
        gc.enable()
        gc.collect()

    def _error(self) -> float | None:
        job = self._job
        if job.graph.weights and job.entry.is_users_kernel:
            return None  # a user's kernel may keep the weights that it first saw
        with suppress(Exception):  # a kernel that refuses these values keeps its verified times
            return relative_error(self.program, job.graph, self._method.seed)
        return None

    def _card_readings(self, card: CardRound) -> dict[str, Any]:
        return {
            "card_rounds": card,
            "vram_peak_bytes": card.vram_peak_bytes,
            "vram_source": card.vram_source,
            "context_bytes": card.context_bytes,
            "kernel_samples_s": self._kernel_samples_s or None,
            "latency_samples_s": self._latency_samples_s or None,
            "replayed": self.timer.is_replayed,
        }

    def _pass_turn(self) -> None:
        self._settled = settle() and self._settled


def _hash(path: Path) -> str:
    status = path.stat()
    identity = f"{path} {status.st_size} {status.st_ctime_ns}"
    return kept.remember(identity, lambda: content_hash(path).encode()).decode()


def _input_blocks(job: Job, method: Method, coverage: Extent) -> dict[Tensor, Array]:
    """Make the inputs' blocks, and keep the costly ones for later rounds.

    A chain's blocks take a search to find, and long periods and quantised blocks take time.
    """
    make = partial(input_blocks, job.graph, method.seed, method.fill, coverage.input_periods)
    is_quantised = any(tensor.dtype.is_quantised for tensor in job.graph.inputs)
    if len(job.graph.nodes) == 1 and not (coverage.repetition or is_quantised):
        return make()
    return kept.of_the_graph("inputs", make, job.graph.inputs)


def _spell(value: float) -> HeadValue:
    """Spell infinities and NaN as text, because JSON has no number for them."""
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"
