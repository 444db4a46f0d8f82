"""Copies that take turns with the cases, so that each case can be shown as a share of one."""

import statistics
from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from ggbench.backends import registry
from ggbench.harness.experiment import Case
from ggbench.harness.placement import Placement
from ggbench.ops.copying import cont
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import tensor
from ggbench.records.run import CaseRecord


def copies_for(placements: Sequence[Placement]) -> dict[int, Case]:
    """For each runnable case, a copy with its device, threads and working set. Some share one."""
    distinct: dict[object, Case] = {}
    copies = {}
    for index, placement in enumerate(placements):
        if placement.refusal or (device := placement.device) is None:
            continue
        elements = max(1, placement.case.plan.size_bytes // 8)  # of f32, read and written
        entry = registry.CUDA_COPY if device.is_cuda else registry.CPU_COPY
        copy = Case(Graph.of(cont(tensor("f32", [elements]))), entry, device.id, placement.threads)
        if device.id == "cpu" or entry is registry.CUDA_COPY:
            key = placement.case.work, device.id, placement.threads, elements
            copies[index] = distinct.setdefault(key, copy)
    return copies


def with_ceiling(case: CaseRecord, copy: CaseRecord) -> CaseRecord:
    """From the heats that the two had together. A share above 1 stands as it is."""
    shared = set(case.heats) & set(copy.heats)
    if not shared:
        return case

    def bandwidth_gbs(record: CaseRecord) -> float:
        rounds = (
            s for heat, s in zip(record.heats, record.samples_s, strict=True) if heat in shared
        )
        return record.bytes_moved / statistics.median(chain(*rounds)) / 1e9

    ceiling_gbs = bandwidth_gbs(copy)
    return replace(case, ceiling_gbs=ceiling_gbs, ceiling_share=bandwidth_gbs(case) / ceiling_gbs)
