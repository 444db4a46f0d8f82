"""Asks backends about this machine, in workers: the parent never loads a peer or a driver."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Concatenate

from ggbench.backends.devices import Device
from ggbench.backends.registry import Entry
from ggbench.listener import Listener
from ggbench.planning.job import CaseError
from ggbench.process import Worker
from ggbench.worker.session import Answer, Arguments, Session
from ggbench.worker.trial import Limit


@dataclass(frozen=True)
class Probe:
    entry: Entry
    devices: list[Device] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    error: CaseError | None = None


class Prober:
    """Asks each backend once, and keeps its worker for further questions."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        # By build and device: why each limit stands, if it does.
        self.tried: dict[tuple[Entry, str], dict[Limit, str | None]] = {}
        self._probes: dict[Entry, Probe] = {}
        self._workers: dict[Entry, Worker] = {}

    def start(self, entries: Sequence[Entry]) -> None:
        """Start the workers of backends that are yet to be probed, so that they load together."""
        for entry in (entry for entry in entries if entry not in self._probes):
            self._worker(entry)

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
        """Call a method in the backend's worker.

        After a failure the next question goes to a new worker, so a crash costs one answer.
        """
        worker = self._worker(entry)
        try:
            return worker.call(method, *arguments, **keywords)
        except CaseError as error:
            if error.status != "unsupported" or entry not in self._probes:
                # A crash's last words are in the error.
                self._workers.pop(entry, worker).close(quietly=entry in self._probes)
            raise

    def close(self) -> None:
        """Stop the workers. A later question starts a new one."""
        while self._workers:
            self._workers.popitem()[1].close()

    def _worker(self, entry: Entry) -> Worker:
        if entry not in self._workers:
            # Nothing is timed here, and threads that spin would take other workers' cores.
            environment = *entry.environment, ("OMP_WAIT_POLICY", "PASSIVE")
            self._workers[entry] = Worker(
                replace(entry, environment=environment), self.listener.output
            )
        return self._workers[entry]
