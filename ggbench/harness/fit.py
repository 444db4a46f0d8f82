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
_HOST = "cpu"


@dataclass(frozen=True)
class Budget:
    host: Memory

    def fits(self, placements: Sequence[Placement]) -> bool:
        """Whether these can be alive together."""
        return self._shortage(placements) is None

    def admit(self, placement: Placement) -> Placement:
        """The same placement, refused if it does not fit even alone."""
        if placement.refusal or (shortage := self._shortage([placement])) is None:
            return placement
        need, available = shortage
        limit = self.host.container_limit_bytes
        within = f" within the container's limit of {format_mib(limit)} MiB" if limit else ""
        reason = (
            f"needs {format_mib(need)} MiB ({format_mib(placement.case.plan.size_bytes)} MiB of "
            f"tensors, the rest for the worker), but {format_mib(available)} MiB of memory is "
            f"available{within}. {_advice(placement, need - available)}"
        )
        return replace(placement, refusal=CaseError("too_large", reason))

    def _shortage(self, placements: Sequence[Placement]) -> tuple[int, int] | None:
        needs: Counter[str] = Counter()
        for placement in placements:
            needs[_HOST] += placement.entry.process_mib * MIB + _tensor_need(placement)
        available = self.host.available_bytes
        return (needs[_HOST], available) if needs[_HOST] > available else None


def _tensor_need(placement: Placement) -> int:
    return int((placement.case.plan.size_bytes + placement.scratch_bytes) * _HEADROOM)


def _advice(placement: Placement, excess_bytes: int) -> str:
    graph = placement.case.graph
    # A little under the edge, so that the size offered still fits a moment later.
    elements = int(0.98 * graph.inputs[0].elements * (1 - excess_bytes / _tensor_need(placement)))
    if elements < 1:
        return "Free some memory."
    unit = MIB if elements >= 10 * MIB else 1024 if elements >= 10240 else 1
    advice = f"The largest size that fits is about {format_count(elements // unit * unit)}"
    saved = placement.case.plan.size_bytes - plan_memory(graph, inplace=True).size_bytes
    return advice + ("; or use --inplace." if saved * _HEADROOM >= excess_bytes else ".")
