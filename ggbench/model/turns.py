"""Lets two programs take short turns on the processor, so that both meet the same noise.

On a shared machine, whole runs of llama-bench differ by a tenth from one second to the next.
"""

import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

_TURN_S = 0.025


class TurnTaker:
    """Runs one program, which is stopped until the executor's only thread gives it a turn."""

    def __init__(self, processor: Executor) -> None:
        self._processor = processor
        self._turns: list[tuple[float, float]] = []
        self._line_times: list[float] = []

    def run(
        self, command: Sequence[str | Path], timeout: float | None, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        printed = bytearray()
        with (
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, **options) as process,
        ):
            process.send_signal(signal.SIGSTOP)
            while self._processor.submit(self._take_turn, process, printed).result():
                if timeout and sum(end - start for start, end in self._turns) > timeout:
                    process.kill()
                    raise subprocess.TimeoutExpired(command, timeout)
            code = process.wait()
            errors.seek(0)
            output = printed.decode(errors="replace")
            return subprocess.CompletedProcess(command, code, output, errors.read())

    def running_s(self, line: int, elapsed_s: float) -> float:
        """How long the program ran in the seconds before it printed the line of that number."""
        end = self._line_times[line]
        overlaps = (min(stop, end) - max(start, end - elapsed_s) for start, stop in self._turns)
        return sum(max(0, each) for each in overlaps)

    def _take_turn(self, process: subprocess.Popen[bytes], printed: bytearray) -> bool:
        """Give False once the program has ended."""
        assert process.stdout
        start, is_running = time.monotonic(), True
        process.send_signal(signal.SIGCONT)
        while is_running and (left_s := start + _TURN_S - time.monotonic()) > 0:
            if select.select([process.stdout], [], [], left_s)[0]:
                chunk = os.read(process.stdout.fileno(), 1 << 16)
                self._line_times += [time.monotonic()] * chunk.count(b"\n")
                printed += chunk
                is_running = bool(chunk)
        if is_running:
            process.send_signal(signal.SIGSTOP)
        self._turns.append((start, time.monotonic()))
        return is_running
