"""Conditions that distort figures, each in a sentence with what to do about it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from ggbench.backends import limits, system
from ggbench.backends.devices import Device
from ggbench.backends.ggml.locate import BUILD_TYPE
from ggbench.files import content_hash
from ggbench.planning.fit import exclusive_clash
from ggbench.planning.job import Job
from ggbench.planning.schedule import Group
from ggbench.records.run import Run
from ggbench.units import MIB, enumerated, format_mib, format_ranges, plural
from ggbench.worker.result import Result

_WORTH_THREADS_S, _ONE_CORE = 500e-6, 1.15
_VRAM_ROUNDING_BYTES = 32 * MIB  # allocators round up, torch's to 20 MiB


def before_measuring(every: Sequence[Job], groups: Sequence[Group]) -> Iterator[str]:
    jobs = [every[index] for group in groups for index in group.members]
    yield from (_card_in_use(job.on) for job in jobs if job.on.busy)
    yield from (job.advice for job in jobs if job.advice)
    threads = max((job.settings.threads or 1 for job in jobs), default=1)
    if threads > limits.usable_cpus():
        yield (
            f"{threads} threads exceed the {plural(limits.usable_cpus(), 'CPU')} that this "
            "process may use, so they will wait for each other. Lower --threads."
        )
    own, parents = system.affinity(), system.affinity(of_parent=True)
    if own and parents and len(own) < len(parents):
        yield (
            f"this process's affinity is narrowed to CPU {format_ranges(own)}, of its parent's "
            f"{format_ranges(parents)}. If you did not ask for that, an OpenMP library did as it "
            "was imported: unset GOMP_CPU_AFFINITY and OMP_PROC_BIND, or measure before the import."
        )
    yield from _builds(jobs)
    for group in (group for group in groups if not group.take_turns):
        if card := exclusive_clash([every[index] for index in group.members]):
            yield (
                f"{card} is in exclusive mode, so its cases run one after the other, which hides "
                "small differences. `nvidia-smi -c DEFAULT` lets them take turns."
            )
        else:
            yield (
                "some cases do not fit in memory beside their baseline and run one after the "
                "other, which hides small differences. A smaller size lets them take turns."
            )


def other_programs(jobs: Sequence[Job]) -> list[str]:
    threads = max((job.settings.threads or 1 for job in jobs if not job.refusal), default=1)
    busy = sum(psutil.cpu_percent(interval=0.1, percpu=True)) / 100  # the load average lags
    if busy < 0.5 or busy + threads <= (psutil.cpu_count() or 1):
        return []
    return [
        f"other programs keep {busy:.1f} CPUs busy, which will slow the cases. "
        "Stop them for figures that you can quote."
    ]


def _builds(jobs: Sequence[Job]) -> Iterator[str]:
    for job in jobs:
        title, build_type = job.entry.title, job.versions.get(BUILD_TYPE, "Release")
        if build_type.lower() not in ("release", "relwithdebinfo"):
            yield f"{title} is a {build_type} build. Time one made with -DCMAKE_BUILD_TYPE=Release."
    # What a kernel file loads is known only once it has run.
    yield from equal_code([job for job in jobs if job.entry.name == "ggml"])


def equal_code(jobs: Sequence[Job]) -> Iterator[str]:
    hashes: dict[str, set[str]] = {}
    for job in (job for job in jobs if job.files):
        hashes.setdefault(job.entry.title, set()).update(job.files.values())
    titles: dict[frozenset[str], str] = {}
    for title, own in hashes.items():
        if (first := titles.setdefault(frozenset(own), title)) != title:
            yield f"{first} and {title} are byte for byte the same. Was the change built?"


def idle_cores(run: Run) -> Iterator[str]:
    idle: dict[tuple[str, int], dict[str, None]] = {}
    for case in run.cases:
        long_enough = (case.median_s or 0) > _WORTH_THREADS_S and (case.threads or 1) > 1
        if long_enough and case.busy_cores is not None and case.busy_cores < _ONE_CORE:
            title = f"{case.backend}:{case.build}" if case.build else case.backend
            idle.setdefault((title, case.threads or 1), {})[case.op] = None
    for (title, threads), ops in idle.items():
        yield (
            f"{title} kept only one core busy in {', '.join(ops)}, though it was given {threads} "
            "threads. If the machine was idle, it uses no more: for equal terms add --threads 1."
        )


def parted(jobs: Sequence[Job], trouble: str) -> str:
    titles = enumerated([*dict.fromkeys(job.entry.title for job in jobs)])
    return (
        f"{titles} could not share a process ({trouble}), so each case now has its own. "
        "If no case fails there, a fault may be rare: repeat with more --rounds."
    )


def changed_files(jobs: Sequence[Job]) -> Iterator[str]:
    for path, digest in {path: d for job in jobs for path, d in job.files.items()}.items():
        if not Path(path).is_file() or content_hash(Path(path)) != digest:
            yield f"{path} changed during the run, so its rounds may differ. Measure again."


def _card_in_use(device: Device) -> str:
    return (
        f"another process is using {device.id}, which distorts time and VRAM. "
        "Stop it, or choose another card with --device."
    )


def after_round(job: Job, result: Result, together: Sequence[Job]) -> Iterator[str]:
    if not result.settled:
        yield (
            f"{job.entry.title}'s threads keep spinning between its turns, which slows the "
            "other cases. Unset OMP_WAIT_POLICY, or measure that backend alone."
        )
    if result.started_processes:
        yield (
            f"{job.entry.title} starts other processes, whose memory the host peak leaves out. "
            "Use threads to have it counted."
        )
    if result.weakness == "wide bound":
        yield (
            "rounding could move this graph's results by a tenth or more, so their bound verifies "
            "little. Try a smaller window, a wider dtype, or seeded inputs."
        )
    if result.weakness == "not finite":
        yield (
            "no generated inputs keep this graph's results finite, and infinity or NaN verifies "
            "little. Try a wider dtype, or choose inputs with --fill."
        )
    card, device = result.card, job.on
    if card is None:
        return
    if card.throttling:
        yield (
            f"{device.id} was throttled ({', '.join(card.throttling)}), so times may be too long. "
            "Let it cool, or raise its power limit."
        )
    ours = sum(1 for other in together if other.on.is_same(device))
    if card.processes is not None and card.processes > ours:
        yield _card_in_use(device)
    planned = job.plan.size_bytes
    slack = max(0.01 * planned, _VRAM_ROUNDING_BYTES)
    expected = planned - slack <= card.vram_peak_bytes <= planned + job.scratch_bytes + slack
    if card.vram_peak_bytes and not expected:
        yield (
            f"{job.entry.title} took {format_mib(card.vram_peak_bytes)} MiB of VRAM where "
            f"the plan has {format_mib(planned)}. It keeps temporaries, or another process "
            "changed the card's memory meanwhile; repeat on an idle card to tell which."
        )
