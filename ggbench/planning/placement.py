"""Makes each case a job: settles its backend, device and threads, and whether it can run."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from ggbench.backends import limits, registry
from ggbench.backends.devices import Device, best_device, find_device
from ggbench.backends.registry import Entry
from ggbench.cases.case import Case
from ggbench.ops.catalog import ListedTrial
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.work import Work
from ggbench.planning.job import CaseError, Job
from ggbench.planning.probe import Prober
from ggbench.worker.session import Session

TRIAL_WAS_WRONG = "was wrong"  # ends the reason for a limit that a build seemed to have overcome


def place(cases: Sequence[Case], prober: Prober) -> list[Job]:
    prober.start(entries := [case.entry for case in cases if case.entry])
    probes = [*map(prober.probe, entries)]
    for probe in (probe for probe in probes if probe.error and probe.entry.build):
        raise InputError(f"{probe.entry.title} cannot be used: {probe.error}")
    chosen = {case: _first_that_runs(case, prober) for case in cases if case.entry is None}
    # A peer goes where the first backend goes that has no choice between processor and card.
    leaders = (_only_choice(c.entry, prober) if c.entry else chosen[c][0].device for c in cases)
    leader = next(filter(None, leaders), None)
    jobs = [_place(c, c.entry, prober, leader) if c.entry else chosen[c][0] for c in cases]
    for index, job in enumerate(jobs):
        if job.case.is_replaceable and job.device and is_unsupported(job):
            on_host = structs.replace(job.case.settings, device=job.on.id)
            case = replace(job.case, entry=None, settings=on_host)
            chosen[case] = _first_that_runs(case, prober)
            jobs[index] = chosen[case][0]
    for note in dict.fromkeys(note for _, note in chosen.values() if note):
        prober.listener.note(note)
    known = [device for job in jobs for device in prober.probe(job.entry).devices]
    for job in jobs:
        wanted = job.case.settings.device
        if wanted and not prober.probe(job.entry).error and not find_device(known, wanted):
            raise unknown("device", wanted, dict.fromkeys(device.id for device in known))
    return jobs


def is_unsupported(job: Job) -> bool:
    return job.refusal is not None and job.refusal.status == "unsupported"


def trial_job(trial: ListedTrial, like: Job) -> Job:
    """A conformance case on the backend, device and threads of another job."""
    case = Case.of(Work.of(trial.graph), like.entry, inplace=trial.inplace, fusion=trial.fusion)
    return Job(case, like.entry, like.device, trial.threads or like.threads)


def standing_limit(job: Job, prober: Prober) -> str | None:
    """Why a user's build cannot run the job, after trying what released versions cannot do."""
    if not job.entry.build:
        return None
    tried = prober.tried.setdefault((job.entry, job.on.id), {})
    for limit, trials in prober.ask(job.entry, Session.limits_to_try, job, set(tried)).items():
        if limit not in tried:
            tried[limit] = None if trials else limit.reasons[0]
            try:
                for trial in trials:
                    prober.ask(job.entry, Session.trial, trial_job(trial, job), trial.values, 0)
            except CaseError as error:
                what = {"wrong": TRIAL_WAS_WRONG, "failed": "crashed"}.get(
                    error.status, "said so too"
                )
                tried[limit] = f"{limit.reasons[0]}; in a small trial this build {what}"
            if trials and job.on.exclusive:  # the next build's trial needs the card's one context
                prober.close()
        if reason := tried[limit]:
            return reason
    return None


def _first_that_runs(case: Case, prober: Prober) -> tuple[Job, str | None]:
    """Resolve `auto` to the first backend that can run the case, with a note on why."""
    device, threads = case.settings.device, case.settings.threads
    refused: list[Job] = []
    on_host = device.lower() == "cpu" if device else threads is not None
    for entry in (registry.BACKENDS[name] for name in registry.AUTO_ORDER):
        if not (entry.needs_card and on_host):
            job = _place(case, entry, prober, leader=None)
            if job.refusal is None:
                return job, _why_chosen(job, refused)
            refused.append(job)
    telling = [job for job in refused if job.device or prober.probe(job.entry).error] or refused
    reasons = (str(j.refusal) if j.device else f"{j.entry.name}: {j.refusal}" for j in telling)
    refusal = CaseError("unsupported", "; ".join(reason.rstrip(".") for reason in reasons))
    return replace(min(telling, key=lambda job: job.device is None), refusal=refusal), None


def _why_chosen(job: Job, refused: Sequence[Job]) -> str | None:
    if not job.entry.is_ours:
        first = min(refused, key=lambda other: other.device is None)
        return f"Using {job.entry.name} on {job.on.id}: {first.refusal}"
    if job.case.settings.device:
        return None
    if job.on.is_card:
        state = "no card is idle" if job.on.busy else "this card is idle"
        return f"Using cuda on {job.on.id} ({job.on.name}): CUDA works and {state}."
    return f"Using the CPU: {refused[0].refusal if refused else '--threads is given.'}"


def _only_choice(entry: Entry, prober: Prober) -> Device | None:
    devices = prober.probe(entry).devices
    return best_device(devices) if len({device.is_card for device in devices}) == 1 else None


def _device(case: Case, devices: Sequence[Device], leader: Device | None) -> Device | None:
    if case.settings.device:
        return find_device(devices, case.settings.device)
    beside_leader = (device for device in devices if leader and device.is_same(leader))
    on_host = (device for device in devices if case.settings.threads and not device.is_card)
    return next(beside_leader, None) or next(on_host, None) or best_device(devices)


def _place(case: Case, entry: Entry, prober: Prober, leader: Device | None) -> Job:
    probe = prober.probe(entry)
    job = Job(case, entry, refusal=probe.error, versions=probe.versions, files=probe.files)
    if probe.error:
        return job
    if (device := _device(case, probe.devices, leader)) is None:
        offered = ", ".join(device.id for device in probe.devices)
        reason = f"{entry.name} runs on {offered}, not on {case.settings.device}"
        return replace(job, refusal=CaseError("unsupported", reason))
    job = replace(job, device=device, threads=case.settings.threads or limits.default_threads())
    try:
        if limit := standing_limit(job, prober):
            raise CaseError("unsupported", limit)
        # The answer holds a copy of the case, whose tensors are not the caller's.
        return replace(prober.ask(entry, Session.complete, job), case=case)
    except CaseError as error:
        return replace(job, refusal=error)
