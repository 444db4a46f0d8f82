"""The parent's handle on a worker process."""

import contextlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import psutil

from ggbench.backends.registry import Entry
from ggbench.records.run import Status

START_TIMEOUT_S = 180.0  # a first import of torch or CuPy from a slow disk


class CaseError(Exception):
    """A worker could not do what it was asked. This costs one case, never the run."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Worker:
    """Runs a `Session` in a fresh interpreter.

    It is a plain subprocess, not one of multiprocessing's, so the caller's script is never
    imported again and needs no `__main__` guard.
    """

    def __init__(self, entry: Entry, on_output: Callable[[str], None]) -> None:
        """It starts loading `entry` at once. The first `receive` says how that went."""
        self._on_output = on_output
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._replies: queue.SimpleQueue[tuple[Status, Any] | None] = queue.SimpleQueue()
        environment = os.environ | {
            **dict(entry.environment),
            "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
            "OPENBLAS_NUM_THREADS": "1",  # nothing uses BLAS, whose threads spin after import
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ggbench.harness.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=environment,
        )
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()
        self.send("load", entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def send(self, method: str, *arguments: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # `receive` reports a dead worker
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()

    def receive(self, timeout_s: float = START_TIMEOUT_S) -> Any:
        reply = self._next_reply(timeout_s)
        if reply is None:
            raise CaseError("failed", self._cause_of_death())
        status, value = reply
        if status != "ok":
            raise CaseError(status, value)
        return value

    def close(self) -> None:
        """Returns once the process is gone and its memory is free."""
        if self._output.closed:
            return
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
        self._process.kill()
        self._process.wait()
        self._reader.join(timeout=1)
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        if printed := self._printed():
            self._on_output(printed)
        self._output.close()

    def _next_reply(self, timeout_s: float) -> tuple[Status, Any] | None:
        """None if the worker has died."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            try:
                return self._replies.get(timeout=min(1, timeout_s))
            except queue.Empty:
                if self._process.poll() is not None:  # its own children keep the pipe open
                    return None
        advice = "" if timeout_s == START_TIMEOUT_S else " If it was only slow, raise --timeout."
        raise CaseError("failed", f"the worker gave no answer for {timeout_s:.0f} s.{advice}")

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout, contextlib.suppress(Exception):  # the end, or not a reply
            while True:
                self._replies.put(pickle.load(self._process.stdout))
        self._replies.put(None)

    def _printed(self) -> str:
        self._output.seek(0)
        return self._output.read().decode(errors="replace").strip()

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)
        code = self._process.returncode or 0
        if code == -9:
            cause = "the worker was killed (SIGKILL), perhaps for lack of memory"
        elif code < 0:
            cause = f"the worker crashed ({signal.strsignal(-code)})"
        else:
            cause = f"the worker exited with status {code}"
        # A failed assertion says why in one line, which a backtrace may follow.
        lines = self._printed().splitlines()
        last_words = [line for line in lines if re.search("ASSERT|:\\d+: ", line)][-1:] or lines[
            -1:
        ]
        return ": ".join([cause, *(line[-400:] for line in last_words)])
