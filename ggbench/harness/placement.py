"""Settles each case's backend, device and threads, and whether it can run at all.

Backends are asked in short-lived workers, so the parent never loads a peer or a driver.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from ggbench.backends import limits, registry
from ggbench.backends.protocol import Device
from ggbench.backends.registry import Entry
from ggbench.harness.experiment import Case
from ggbench.harness.listener import Listener
from ggbench.harness.process import CaseError, Worker
from ggbench.harness.session import Support
from ggbench.ops.errors import unknown


@dataclass(frozen=True, eq=False)
class Placement:
    case: Case
    entry: Entry
    device: Device | None = None
    threads: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    scratch_bytes: int = 0
    refusal: CaseError | None = None


@dataclass(frozen=True)
class Probe:
    """A backend's answer about this machine."""

    entry: Entry
    worker: Worker
    devices: list[Device] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    error: CaseError | None = None


class Prober(ExitStack):
    """Asks each backend once, and keeps its worker for further questions."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._probes: dict[Entry, Probe] = {}

    def probe(self, entry: Entry) -> Probe:
        if entry not in self._probes:
            worker = self.enter_context(Worker(self._listener.output))
            try:
                worker.call("load", entry)
                self._probes[entry] = Probe(entry, worker, *worker.call("describe"))
            except CaseError as error:
                self._probes[entry] = Probe(entry, worker, error=error)
        return self._probes[entry]


def place(cases: Sequence[Case], listener: Listener) -> list[Placement]:
    with Prober(listener) as prober:
        names = ["cpu" if case.backend == registry.AUTO else case.backend for case in cases]
        probes = [prober.probe(registry.BACKENDS[name]) for name in names]
        known = {device.id: None for probe in probes for device in probe.devices}
        for case in cases:
            if known and case.device is not None and case.device not in known:
                raise unknown("device", case.device, known)
        return [_place(case, probe) for case, probe in zip(cases, probes, strict=True)]


def _place(case: Case, probe: Probe) -> Placement:
    placement = Placement(case, probe.entry, versions=probe.versions)
    if probe.error:
        return replace(placement, refusal=probe.error)
    device = next((d for d in probe.devices if case.device in (None, d.id)), None)
    if device is None:
        offered = ", ".join(device.id for device in probe.devices)
        reason = f"{probe.entry.name} runs on {offered}, not on {case.device}"
        return replace(placement, refusal=CaseError("unsupported", reason))
    try:
        threads = case.threads or limits.default_threads()
        support: Support = probe.worker.call("support", case.graph, device, threads)
    except CaseError as error:
        return replace(placement, device=device, refusal=error)
    return replace(
        placement,
        device=device,
        threads=support.threads,
        scratch_bytes=support.scratch_bytes,
        refusal=CaseError("unsupported", support.refusal) if support.refusal else None,
    )
