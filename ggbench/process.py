"""The parent's handle on a worker process."""

import contextlib
import math
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, Concatenate

import psutil

from ggbench.backends.registry import Entry
from ggbench.nursery import Nurseries, spawn
from ggbench.planning.job import CaseError
from ggbench.worker.party import Party
from ggbench.worker.session import Answer, Arguments, Session

START_TIMEOUT_S = 180.0  # a first import of torch or CuPy from a slow disk
_DEAD = object()


class Worker:
    """Runs a `Session` in a fresh process."""

    _runs: type = Session

    def __init__(
        self, entry: Entry, on_output: Callable[[str], None], nurseries: Nurseries | None = None
    ) -> None:
        """Start the worker, which loads `entry` at once. The first call says how that went."""
        self._on_output = on_output
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        forked = nurseries.fork(entry, self._output) if nurseries else None
        self._process = forked or spawn(
            entry, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._output
        )
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()
        self.timeout_s, self._loading = START_TIMEOUT_S, True
        self._send(self._runs)
        self._send(self._first_call(entry))

    @property
    def is_closed(self) -> bool:
        return self._output.closed

    def wait_until_loaded(self) -> None:
        if self._loading:
            self._loading = False
            self._receive(START_TIMEOUT_S)

    def call(
        self,
        method: Callable[Concatenate[Session, Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        """Run `Session.call` in the worker. If it dies or hangs, that is a CaseError too."""
        answer: Answer = self._answer(methodcaller(method.__name__, *arguments, **keywords))
        return answer

    def close(self, quietly: bool = False) -> None:
        """Returns once the process is gone and its memory is free."""
        if self.is_closed:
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
        if not quietly and (printed := self._printed()):
            self._on_output(printed)
        self._output.close()

    def _first_call(self, entry: Entry) -> Callable[..., object]:
        return partial(Session.load, entry=entry)

    def _answer(self, call: Callable[..., object]) -> Any:
        self.wait_until_loaded()
        self._send(call)
        return self._receive(self.timeout_s)

    def _send(self, call: Callable[..., object]) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # `_receive` reports a dead worker
            pickle.dump(call, self._process.stdin)
            self._process.stdin.flush()

    def _receive(self, timeout_s: float) -> Any:
        if (reply := self._next_reply(timeout_s)) is _DEAD:
            raise CaseError("failed", self._cause_of_death())
        if isinstance(reply, CaseError):
            raise reply
        return reply

    def _next_reply(self, timeout_s: float) -> Any:
        for _ in range(math.ceil(timeout_s)):  # not by the clock, which runs on under Ctrl-Z
            try:
                return self._replies.get(timeout=timeout_s / math.ceil(timeout_s))
            except queue.Empty:
                if self._process.poll() is not None:  # its own children keep the pipe open
                    return _DEAD
        with contextlib.suppress(queue.Empty):  # the last wait may have been a suspension
            return self._replies.get(timeout=min(1, timeout_s))
        advice = "" if timeout_s == START_TIMEOUT_S else " If it was only slow, raise --timeout."
        raise CaseError("failed", f"the worker gave no answer for {timeout_s:.0f} s.{advice}")

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout, contextlib.suppress(Exception):  # the end, or not a reply
            while True:
                self._replies.put(pickle.load(self._process.stdout))
        self._replies.put(_DEAD)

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


class PartyWorker(Worker):
    """Runs a `Party`, which loads its backends as it needs them."""

    _runs = Party

    def ask(
        self,
        method: Callable[Concatenate[Party, Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        answer: Answer = self._answer(methodcaller(method.__name__, *arguments, **keywords))
        return answer

    @property
    def running_case(self) -> int:
        """The index of the case whose timed call has not returned, or -1."""
        return int.from_bytes(self._running.read_bytes(), sys.byteorder, signed=True)

    def close(self, quietly: bool = False) -> None:
        super().close(quietly)
        self._folder.cleanup()

    def _first_call(self, entry: Entry) -> Callable[..., object]:
        self._folder = tempfile.TemporaryDirectory()
        self._running = Path(self._folder.name, "running")
        self._running.write_bytes((-1).to_bytes(4, signed=True))
        return partial(Party.watch, path=self._running)
