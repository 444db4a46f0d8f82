"""The conformance run: seeded cases of every op, on each chosen backend, against the reference."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing

from ggbench.cases.expand import expand
from ggbench.listener import Listener
from ggbench.ops import neg, tensor
from ggbench.ops.declaration import Trial
from ggbench.ops.errors import InputError
from ggbench.ops.graph import Graph
from ggbench.ops.options import Given
from ggbench.ops.work import Work
from ggbench.planning.placement import place, standing_limit, trial_job
from ggbench.planning.probe import Prober
from ggbench.records.checks import Outcome
from ggbench.worker.job import CaseError, Job
from ggbench.worker.session import Session


def targets(given: Given, listener: Listener) -> Iterator[Job]:
    """A job on each backend, for its device and threads. By default, ours that work here."""
    by_default = not any(given.get(name) for name in ("backend", "ggml_lib", "device"))
    any_work = Work.of(Graph.of(neg(tensor("f32", [1]))))
    cases = expand([any_work], {**given, "backend": "cpu,cuda"} if by_default else given)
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
    trials: Sequence[Trial], seed: int, jobs: Sequence[Job], listener: Listener
) -> list[Outcome]:
    outcomes = []
    for target in jobs:
        with closing(Prober(Listener())) as prober:
            prober.probe(target.entry)
            for trial in trials:
                outcomes.append(_outcome(trial, seed, trial_job(trial, target), prober))
                share = len(outcomes) / len(trials) / len(jobs)
                listener.progress(share, f"{target.entry.title}, {trial.op}")
    return outcomes


def _outcome(trial: Trial, seed: int, job: Job, prober: Prober) -> Outcome:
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
        outcome.largest_error = prober.ask(job.entry, Session.trial, job, trial.values, seed)
    except CaseError as error:
        outcome.status = error.status if error.status in ("unsupported", "wrong") else "failed"
        outcome.reason = error.reason
        if outcome.status != "unsupported":
            outcome.command = _repeating(trial, seed, job)
    return outcome


def _repeating(trial: Trial, seed: int, job: Job) -> str:
    words = ["--op", trial.op, "--dtype", trial.dtype, "--case", trial.number, "--seed", seed]
    if job.entry.build:
        words += ["--ggml-lib", f"{job.entry.build}={job.entry.arguments[0]}"]
    else:
        words += ["--backend", job.entry.name]
    words += ["--device", job.on.id] if job.on.is_card else ["--threads", job.threads]
    return shlex.join(["ggbench", "check", *map(str, words)])
