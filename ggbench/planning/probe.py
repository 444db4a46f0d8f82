"""Asks backends about this machine, in workers: the parent never loads a peer or a driver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Concatenate

from ggbench.backends.devices import Device
from ggbench.backends.registry import Entry
from ggbench.listener import Listener
from ggbench.process import Worker
from ggbench.worker.job import CaseError
from ggbench.worker.session import Answer, Arguments, Session


@dataclass(frozen=True)
class Probe:
    entry: Entry
    devices: list[Device] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    error: CaseError | None = None


class Prober:
    """Asks each backend once, and keeps its worker for further questions."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.tried: dict[object, str | None] = {}  # why a build's limit stands, if it does
        self._probes: dict[Entry, Probe] = {}
        self._workers: dict[Entry, Worker] = {}

    def probe(self, entry: Entry) -> Probe:
        if entry not in self._probes:
            try:
                self._probes[entry] = Probe(entry, *self.ask(entry, Session.describe))
            except CaseError as error:
                self._probes[entry] = Probe(entry, error=error)
        return self._probes[entry]

    def ask(
        self,
        entry: Entry,
        method: Callable[Concatenate[Session, Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        """After a failure the next question goes to a new worker, so a crash costs one answer."""
        if entry not in self._workers:
            self._workers[entry] = Worker(entry, self.listener.output)
        try:
            return self._workers[entry].call(method, *arguments, **keywords)
        except CaseError as error:
            if error.status != "unsupported" or entry not in self._probes:
                # A crash's last words are in the error.
                self._workers.pop(entry).close(quietly=entry in self._probes)
            raise

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
