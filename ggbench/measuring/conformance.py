"""The conformance run: seeded cases of every op, on each chosen backend, against the reference."""

import queue
import shlex
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ggbench.backends import limits
from ggbench.cases.expand import expand
from ggbench.listener import Listener
from ggbench.ops import neg, tensor
from ggbench.ops.catalog import ListedTrial
from ggbench.ops.errors import InputError
from ggbench.ops.graph import Graph
from ggbench.ops.options import Given
from ggbench.ops.work import Work
from ggbench.planning.job import CaseError, Job
from ggbench.planning.placement import place, standing_limit, trial_job
from ggbench.planning.probe import Prober
from ggbench.records.checks import Outcome
from ggbench.worker.session import Session

_MAX_WORKERS = 8


def targets(given: Given, listener: Listener) -> Iterator[Job]:
    """Yield a job per backend, for its device and threads. The default is ours that work here."""
    by_default = not any(
        given.get(name) for name in ("backend", "ggml_lib", "kernel_file", "device")
    )
    any_work = Work.of(Graph.of(neg(tensor("f32", [1]))))
    cases = expand([any_work], {**given, "backend": "cpu,cuda"} if by_default else given)
    if given.get("kernel_file") and not given.get("backend"):  # ours only lend their arrays
        cases = [case for case in cases if case.entry and case.entry.build]
    with closing(Prober(listener)) as prober:
        jobs = place(cases, prober)
    for job in jobs:
        if job.device:
            yield job
        elif by_default:
            listener.note(f"Not checking {job.entry.name}: {job.refusal}")
        else:
            raise InputError(f"{job.entry.name} cannot be checked: {job.refusal}")


def check(
    trials: Sequence[ListedTrial], seed: int, jobs: Sequence[Job], listener: Listener
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for target in jobs:
        for outcome in outcomes_on(target, trials, seed):
            outcomes.append(outcome)
            share = len(outcomes) / len(trials) / len(jobs)
            listener.progress(share, f"{target.entry.title}, {outcome.op}")
    return outcomes


def outcomes_on(target: Job, trials: Sequence[ListedTrial], seed: int) -> Generator[Outcome]:
    """Run the trials on a backend, and yield their outcomes in order.

    Our CPU kernels spend their time compiling, so several workers share those trials.
    """
    shared = target.entry.is_ours and not target.on.is_card
    count = min(limits.default_threads(), _MAX_WORKERS, len(trials)) if shared else 1
    probers = [Prober(Listener()) for _ in range(count)]
    idle: queue.SimpleQueue[Prober] = queue.SimpleQueue()

    def run(trial: ListedTrial) -> Outcome:
        prober = idle.get()
        try:
            prober.probe(target.entry)
            return _outcome(trial, seed, trial_job(trial, target), prober)
        finally:
            idle.put(prober)

    threads = ThreadPoolExecutor(count)
    try:
        for prober in probers:
            idle.put(prober)
        yield from threads.map(run, trials)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for prober in probers:
            prober.close()


def _outcome(trial: ListedTrial, seed: int, job: Job, prober: Prober) -> Outcome:
    outcome = Outcome(
        op=trial.op,
        dtype=trial.dtype.value,
        case=trial.number,
        about=trial.about,
        backend=job.entry.name,
        build=job.entry.build,
        device=job.on.id,
        status="passed",
    )
    try:
        if limit := standing_limit(job, prober):
            raise CaseError("unsupported", limit)
        outcome.bound_used = prober.ask(job.entry, Session.trial, job, trial.values, seed)
    except CaseError as error:
        outcome.status = error.status if error.status in ("unsupported", "wrong") else "failed"
        outcome.reason = error.reason
        if outcome.status != "unsupported":
            outcome.command = _repeating(trial, seed, job)
    return outcome


def _repeating(trial: ListedTrial, seed: int, job: Job) -> str:
    words = ["--op", trial.op, "--dtype", trial.dtype, "--case", trial.number, "--seed", seed]
    words += ["--backend", job.entry.name]
    if job.entry.arguments:
        option = "--ggml-lib" if job.entry.name == "ggml" else "--kernel-file"
        words += [option, f"{job.entry.build}={job.entry.arguments[0]}"]
    words += ["--device", job.on.id] if job.on.is_card else ["--threads", job.threads]
    return shlex.join(["ggbench", "check", *map(str, words)])
