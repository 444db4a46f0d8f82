"""Starts worker processes. On Linux they are forks of one that has only imported what they need.

multiprocessing's fork server cannot do this job. It has one environment, but each ggml build needs
its own library path from the start. And each of its children runs the caller's script again.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

from ggbench.backends.registry import BACKENDS, Entry


def spawn(entry: Entry, *arguments: str, **streams: Any) -> "subprocess.Popen[bytes]":
    """Start a worker without multiprocessing, so the caller's script needs no `__main__` guard."""
    environment = os.environ | {
        **dict(entry.environment),
        "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
        "OPENBLAS_NUM_THREADS": "1",  # its threads would spin; a product asks for its own
        "THP_MEM_ALLOC_ENABLE": "1",  # torch's temporaries get huge pages, as all tensors do
    }
    command = [sys.executable, "-P", "-m", "ggbench.worker", *arguments]
    return subprocess.Popen(command, env=environment, **streams)


class Fork:
    """A handle on a forked worker, with as much of Popen's interface as we need.

    Its real parent is a nursery: a process that has done the imports, and forks on request.
    """

    def __init__(self, nursery: socket.socket, stderr: IO[bytes]) -> None:
        (requests, ours_to_write), (ours_to_read, replies) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(ours_to_write, "wb"), os.fdopen(ours_to_read, "rb")
        self._nursery = nursery
        self.returncode: int | None = None
        try:
            socket.send_fds(nursery, [b"fork"], [requests, replies, stderr.fileno()])
            self.pid = int(nursery.recv(64))
        finally:
            os.close(requests)
            os.close(replies)

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                self._nursery.send(str(self.pid).encode())
                answer = self._nursery.recv(64)
                self.returncode = None if answer == b"None" else int(answer)
            except (OSError, ValueError):  # the nursery is gone, and took its forks along
                self.returncode = -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (timeout or float("inf"))
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(5e-4)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


class Nurseries(contextlib.ExitStack):
    """Keeps a process to fork workers from, for each set of imports.

    Cases forked from the same one share its memory addresses, whether those are lucky or not.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sockets: dict[object, socket.socket] = {}

    def fork(self, entry: Entry, stderr: IO[bytes]) -> Fork | None:
        """Fork a worker, or give None if that is unsafe, as after an import that starts threads."""
        if sys.platform != "linux":
            return None
        factories = entry.factory, BACKENDS.get(entry.name, entry).factory
        modules = tuple(dict.fromkeys(factory.partition(":")[0] for factory in factories))
        if (key := (modules, entry.environment)) not in self._sockets:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                process = spawn(entry, *modules, stdin=theirs, stdout=stderr, stderr=stderr)
            self.callback(process.wait)
            self.callback(process.kill)
            self._sockets[key] = self.enter_context(ours)
        with contextlib.suppress(OSError, ValueError):
            return Fork(self._sockets[key], stderr)
        return None
