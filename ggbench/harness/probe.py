"""Asks backends about this machine, in workers: the parent never loads a peer or a driver."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from ggbench.backends.protocol import Device
from ggbench.backends.registry import Entry
from ggbench.harness.listener import Listener
from ggbench.harness.process import CaseError, Worker


@dataclass(frozen=True)
class Probe:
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
