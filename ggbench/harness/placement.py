"""Settles each case's backend, device and threads, and whether it can run at all."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ggbench.backends import limits, registry
from ggbench.backends.protocol import Device, best_device, find_device
from ggbench.backends.registry import Entry
from ggbench.harness.experiment import Case
from ggbench.harness.job import Job
from ggbench.harness.listener import Listener
from ggbench.harness.probe import Probe, Prober
from ggbench.harness.process import CaseError
from ggbench.harness.session import Support
from ggbench.ops.errors import InputError, unknown


@dataclass(frozen=True, eq=False)
class Placement:
    case: Case
    entry: Entry
    device: Device | None = None
    threads: int | None = None  # None on a card
    versions: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    scratch_bytes: int = 0
    bytes_moved: int | None = None  # where the backend's differ from the graph's
    advice: str | None = None
    refusal: CaseError | None = None

    @property
    def job(self) -> Job:
        assert self.device
        case = self.case
        return Job(case.graph, case.fuses, case.inplace, self.device, self.threads or 1)


def place(cases: Sequence[Case], listener: Listener) -> list[Placement]:
    with Prober(listener) as prober:
        notes: dict[str, None] = {}
        probes = [_probe(case, prober, notes) for case in cases]
        for note in notes:
            listener.note(note)
        devices = [device for probe in probes for device in probe.devices]
        for case, probe in zip(cases, probes, strict=True):
            if case.device and not probe.error and not find_device(devices, case.device):
                raise unknown("device", case.device, dict.fromkeys(d.id for d in devices))
        leader = _leading_device(probes)
        return [
            _place(case, probe, prober, leader) for case, probe in zip(cases, probes, strict=True)
        ]


def _probe(case: Case, prober: Prober, notes: dict[str, None]) -> Probe:
    if case.entry:
        probe = prober.probe(case.entry)
        if probe.error and case.entry.build:  # the user named these very files
            raise InputError(f"{case.entry.title} cannot be used: {probe.error.reason}")
        return probe
    if case.device:
        return prober.probe(registry.backend_for_device(case.device))
    why = "--threads is given."
    if case.threads is None:
        cuda = prober.probe(registry.BACKENDS["cuda"])
        if cuda.error is None:
            card = best_device(cuda.devices)
            state = "no card is idle" if card.busy else "this card is idle"
            notes[f"Using cuda on {card.id} ({card.name}): CUDA works and {state}."] = None
            return cuda
        why = cuda.error.reason
    notes[f"Using the CPU: {why}"] = None
    return prober.probe(registry.BACKENDS["cpu"])


def _leading_device(probes: Sequence[Probe]) -> Device | None:
    """Where the first backend runs that has no choice between processor and card."""
    for probe in probes:
        if len({device.is_card for device in probe.devices}) == 1:
            return best_device(probe.devices)
    return None


def _device(case: Case, devices: Sequence[Device], leader: Device | None) -> Device | None:
    """Unless told otherwise, a peer goes where the backend that it is compared with goes."""
    if case.device:
        return find_device(devices, case.device)
    beside_leader = (device for device in devices if leader and device.is_same(leader))
    on_host = (device for device in devices if case.threads and not device.is_card)
    return next(beside_leader, None) or next(on_host, None) or best_device(devices)


def _place(case: Case, probe: Probe, prober: Prober, leader: Device | None) -> Placement:
    placement = Placement(case, probe.entry, versions=probe.versions, files=probe.files)
    if probe.error:
        return replace(placement, refusal=probe.error)
    device = _device(case, probe.devices, leader)
    if device is None:
        offered = ", ".join(device.id for device in probe.devices)
        reason = f"{probe.entry.name} runs on {offered}, not on {case.device}"
        return replace(placement, refusal=CaseError("unsupported", reason))
    try:
        threads = case.threads or limits.default_threads()
        job = replace(placement, device=device, threads=threads).job
        support: Support = prober.ask(probe.entry, "support", job)
    except CaseError as error:
        return replace(placement, device=device, refusal=error)
    return replace(
        placement,
        device=device,
        threads=None if device.is_card else support.threads,
        scratch_bytes=support.scratch_bytes,
        bytes_moved=support.bytes_moved,
        advice=support.advice,
        refusal=CaseError("unsupported", support.refusal) if support.refusal else None,
    )
