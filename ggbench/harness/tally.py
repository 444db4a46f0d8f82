"""What is known of one case so far, and its record."""

import statistics
from dataclasses import dataclass, field
from itertools import chain

from msgspec.structs import replace

from ggbench.backends import system
from ggbench.harness.placement import Placement
from ggbench.harness.process import CaseError
from ggbench.harness.session import Round
from ggbench.ops.graph import op_of
from ggbench.records import stats
from ggbench.records.run import CaseRecord


@dataclass
class Tally:
    placement: Placement
    error: CaseError | None = None
    rounds: dict[int, Round] = field(default_factory=dict)  # by heat

    @property
    def is_known(self) -> bool:
        return bool(self.rounds or self.error)

    def add(self, heat: int, result: Round | CaseError) -> None:
        if isinstance(result, CaseError):
            self.error = result
        else:
            self.rounds[heat] = result

    def record(self) -> CaseRecord:
        """A case that was wrong or failed in any round shows no time."""
        planned = self._planned()
        if self.error:
            return replace(planned, status=self.error.status, reason=self.error.reason)
        if not self.rounds:
            return planned
        rounds = list(self.rounds.values())
        samples = [sample for one in rounds for sample in one.samples_s]
        median_s = statistics.median(samples)
        kernel_samples = [one.kernel_samples_s for one in rounds if one.kernel_samples_s]
        result = self.placement.case.graph.results[0]
        cards = [one.card for one in rounds if one.card]
        return replace(
            planned,
            status="ok",
            kernel_samples_s=kernel_samples,
            kernel_median_s=statistics.median(chain(*kernel_samples)) if kernel_samples else None,
            vram_peak_bytes=max((card.vram_peak_bytes for card in cards), default=0) or None,
            vram_source=cards[0].vram_source if cards else None,
            context_bytes=cards[0].context_bytes if cards else None,
            card_rounds=cards,
            samples_s=[one.samples_s for one in rounds],
            heats=list(self.rounds),
            calls_per_sample=[one.calls_per_sample for one in rounds],
            median_s=median_s,
            spread=stats.spread(samples),
            bandwidth_gbs=planned.bytes_moved / median_s / 1e9,
            host_peak_bytes=max(one.host_peak_bytes for one in rounds),
            host_peak_source=rounds[0].host_peak_source,
            verified=rounds[0].verified,
            head=rounds[0].head,
            form=" or ".join(sorted({one.form for one in rounds if one.form})) or None,
            elements_per_s=result.elements / median_s if op_of(result).compute_bound else None,
        )

    def _planned(self) -> CaseRecord:
        case, device = self.placement.case, self.placement.device
        threads = self.placement.threads
        cache_bytes = (
            system.last_level_bytes(threads) if threads else getattr(device, "cache_bytes", None)
        )
        return CaseRecord(
            op=case.description.op,
            dtype=case.description.dtype,
            shape=case.description.shape,
            elements=case.description.elements,
            params=case.description.params,
            backend=self.placement.entry.name,
            device=device.id if device else case.device,
            device_name=device.name if device else None,
            threads=self.placement.threads if device else case.threads,
            inplace=case.inplace,
            fusion=case.fusion,
            build=self.placement.entry.build,
            library_path=next(iter(self.placement.files), None),
            loaded_files=self.placement.files,
            versions=self.placement.versions,
            nominal_bandwidth_gbs=device.nominal_bandwidth_gbs if device else None,
            status="planned",
            bytes_moved=self.placement.bytes_moved or case.plan.graph.bytes_moved,
            cache_bytes=cache_bytes,
            fits_in_cache=case.plan.size_bytes <= cache_bytes if cache_bytes else None,
            input_bytes=case.graph.input_bytes,
            planned_bytes=case.plan.size_bytes,
        )
