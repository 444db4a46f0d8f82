"""Whether cases fit in memory, decided before anything is allocated."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggbench.backends.limits import Memory
from ggbench.harness.placement import Placement
from ggbench.harness.process import CaseError
from ggbench.ops.planner import plan_memory
from ggbench.units import MIB, format_count, format_mib

_HEADROOM = 1.03  # page tables, rounding, and others' needs changing meanwhile
_CONTEXT_BYTES = 600 * MIB  # on the card, and about as much again in the worker
_HOST = "host"


@dataclass(frozen=True)
class _Shortage:
    memory: str
    need_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class Budget:
    host: Memory

    def fits(self, placements: Sequence[Placement]) -> bool:
        """Whether these can be alive together."""
        return not exclusive_clash(placements) and self._shortage(placements) is None

    def admit(self, placement: Placement) -> Placement:
        """The same placement, refused if it does not fit even alone."""
        if placement.refusal or (shortage := self._shortage([placement])) is None:
            return placement
        assert placement.device
        limit, on_host = self.host.container_limit_bytes, shortage.memory == _HOST
        if not on_host:
            where = f"is free on {placement.device.id}"
        elif limit:
            where = f"is available within the container's limit of {format_mib(limit)} MiB"
        else:
            where = "of memory is available"
        reason = f"needs {format_mib(shortage.need_bytes)} MiB"
        advice = "Free some memory."
        if on_host != placement.device.is_card or placement.device.shares_host_memory:
            reason += (
                f" ({format_mib(placement.case.plan.size_bytes)} MiB of tensors, plus headroom)"
            )
            advice = _advice(placement, shortage.need_bytes - shortage.available_bytes) or advice
        reason += f", but {format_mib(shortage.available_bytes)} MiB {where}. {advice}"
        return replace(placement, refusal=CaseError("too_large", reason))

    def _shortage(self, placements: Sequence[Placement]) -> _Shortage | None:
        needs: Counter[str] = Counter()
        available = {_HOST: self.host.available_bytes}
        for placement in placements:
            device, need = placement.device, _tensor_need(placement)
            needs[_HOST] += placement.entry.process_mib * MIB
            if device and device.is_card:
                available[device.identity] = device.free_bytes or 0
                needs[device.identity] += need + _CONTEXT_BYTES
                needs[_HOST] += _CONTEXT_BYTES + (need if device.shares_host_memory else 0)
            else:
                needs[_HOST] += need
        short = (memory for memory in needs if needs[memory] > available[memory])
        return next((_Shortage(memory, needs[memory], available[memory]) for memory in short), None)


def exclusive_clash(placements: Sequence[Placement]) -> str | None:
    """The id of a card that several of these need, and that serves one process at a time."""
    users = Counter(p.device.id for p in placements if p.device and p.device.exclusive)
    return next((card for card, count in users.items() if count > 1), None)


def _tensor_need(placement: Placement) -> int:
    return int((placement.case.plan.size_bytes + placement.scratch_bytes) * _HEADROOM)


def _advice(placement: Placement, excess_bytes: int) -> str | None:
    case = placement.case
    # A little under the edge, so that the size offered still fits a moment later.
    elements = int(0.98 * case.description.elements * (1 - excess_bytes / _tensor_need(placement)))
    if elements < 1:
        return None
    unit = MIB if elements >= 10 * MIB else 1024 if elements >= 10240 else 1
    advice = f"The largest size that fits is about {format_count(elements // unit * unit)}"
    saved = case.plan.size_bytes - plan_memory(case.plan.graph, inplace=True).size_bytes
    return advice + ("; or use --inplace." if saved * _HEADROOM >= excess_bytes else ".")
