"""Asks backends about this machine, in workers: the parent never loads a peer or a driver."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ggbench.backends.protocol import Device
from ggbench.backends.registry import Entry
from ggbench.harness.listener import Listener
from ggbench.harness.process import CaseError, Worker


@dataclass(frozen=True)
class Probe:
    entry: Entry
    devices: list[Device] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    error: CaseError | None = None


class Prober(ExitStack):
    """Asks each backend once, and keeps its worker for further questions."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._probes: dict[Entry, Probe] = {}
        self._workers: dict[Entry, Worker] = {}

    def probe(self, entry: Entry) -> Probe:
        if entry not in self._probes:
            try:
                self._probes[entry] = Probe(entry, *self.ask(entry, "describe"))
            except CaseError as error:
                self._probes[entry] = Probe(entry, error=error)
        return self._probes[entry]

    def ask(self, entry: Entry, method: str, *arguments: object) -> Any:
        """After a failure the next question goes to a new worker, so a crash costs one answer."""
        try:
            if entry not in self._workers:
                self._workers[entry] = self.enter_context(Worker(entry, self._listener.output))
                self._workers[entry].receive()
            self._workers[entry].send(method, *arguments)
            return self._workers[entry].receive()
        except CaseError as error:
            if error.status != "unsupported" or method == "describe":
                self._workers.pop(entry).close()
            raise
