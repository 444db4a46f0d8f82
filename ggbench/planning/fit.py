"""Whether cases fit in memory, decided before anything is allocated."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggbench.backends.limits import HostMemory
from ggbench.ops.planner import plan_memory
from ggbench.planning.job import CaseError, Job
from ggbench.planning.shrinking import largest_that_fits
from ggbench.units import MIB, format_mib

_HEADROOM = 1.03  # page tables, rounding, and others' needs changing meanwhile
_CONTEXT_BYTES = 600 * MIB  # on the card, and about as much again in the worker
_HOST = "host"
_COPY_OVERHEAD_BYTES = 32 << 10  # guards and objects
_MAX_COPIES = 20_000  # each is a mapping, and Linux allows a process 65,530


@dataclass(frozen=True)
class _Shortage:
    memory: str
    need_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class Budget:
    host: HostMemory

    def fits(self, jobs: Sequence[Job]) -> bool:
        """Whether these jobs can all be set up at the same time."""
        return not exclusive_clash(jobs) and self._shortage(jobs) is None

    def admit(self, job: Job) -> Job:
        """Return the job, with a refusal if it does not fit even alone."""
        if not job.refusal and job.copies > _MAX_COPIES:
            reason = (
                f"to be cold it needs {job.copies:,} copies, and the limit is {_MAX_COPIES:,}. "
                f"Make it {-(-job.copies // _MAX_COPIES):,} times as large."
            )
            return replace(job, refusal=CaseError("unsupported", reason))
        if job.refusal or (shortage := self._shortage([job])) is None:
            return job
        assert job.device
        limit, on_host = self.host.container_limit_bytes, shortage.memory == _HOST
        if not on_host:
            where = f"is free on {job.device.id}"
        elif limit:
            where = f"is available within the container's limit of {format_mib(limit)} MiB"
        else:
            where = "of memory is available"
        reason = f"needs {format_mib(shortage.need_bytes)} MiB"
        advice = "Free some memory."
        if job.copies:
            reason += f" (with {job.copies:,} copies of its tensors)"
            advice = "Free some memory, or use --cache warm."
        elif on_host != job.device.is_card or job.device.shares_host_memory:
            reason += f" ({format_mib(job.plan.size_bytes)} MiB of tensors, plus headroom)"
            advice = _advice(job, shortage.need_bytes - shortage.available_bytes)
        reason += f", but {format_mib(shortage.available_bytes)} MiB {where}. {advice}"
        return replace(job, refusal=CaseError("too_large", reason))

    def _shortage(self, jobs: Sequence[Job]) -> _Shortage | None:
        needs: Counter[str] = Counter()
        available = {_HOST: self.host.available_bytes}
        for job in jobs:
            device, need = job.device, _tensor_need(job)
            needs[_HOST] += job.entry.process_mib * MIB
            if device and device.is_card:
                available[device.identity] = device.free_bytes or 0
                needs[device.identity] += need + _CONTEXT_BYTES
                needs[_HOST] += _CONTEXT_BYTES + (need if device.shares_host_memory else 0)
            else:
                needs[_HOST] += need
        short = (memory for memory in needs if needs[memory] > available[memory])
        return next((_Shortage(memory, needs[memory], available[memory]) for memory in short), None)


def exclusive_clash(jobs: Sequence[Job]) -> str | None:
    """The id of a card that several of these need, and that serves one process at a time."""
    users = Counter(job.on.id for job in jobs if job.on.exclusive)
    return next((card for card, count in users.items() if count > 1), None)


def _tensor_need(job: Job) -> int:
    own = job.plan.size_bytes + job.scratch_bytes
    return int((own + job.copies * (own + _COPY_OVERHEAD_BYTES)) * _HEADROOM)


def _advice(job: Job, excess_bytes: int) -> str:
    # A little under the edge, so that what is offered still fits a moment later.
    share = 0.98 * (1 - excess_bytes / _tensor_need(job))
    if share <= 0:
        return "Free some memory."
    if not (advice := largest_that_fits(job.case, job.entry, share * job.plan.size_bytes)):
        advice = "Make the case smaller"
    saved = job.plan.size_bytes - plan_memory(job.plan.graph, inplace=True).size_bytes
    return advice + ("; or use --inplace." if saved * _HEADROOM >= excess_bytes else ".")
