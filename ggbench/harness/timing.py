"""The one loop that times every backend."""

import itertools
import time
from collections.abc import Callable

from ggbench.backends import system
from ggbench.backends.protocol import Program

MIN_SAMPLE_S = 0.002  # shorter calls are batched until a sample lasts this long
SHORT_CALL_S = 0.02  # shorter calls would feel sleeping threads and cold caches
_MAX_SETTLE_S = 0.5


class Timer:
    def __init__(
        self,
        program: Program,
        restore: Callable[[], None] | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`restore` rewrites the inputs that an in-place run destroys."""
        self._program, self._restore, self._clock = program, restore, clock
        self._short = False
        self.calls_per_sample = 1

    def warm_up(self) -> None:
        self._short = self._time(1) < SHORT_CALL_S

    def choose_batch(self) -> None:
        if self._short and self._restore is None:
            # The least of two, so that one stall does not end the search early.
            while min(self._time(self.calls_per_sample) for _ in range(2)) < MIN_SAMPLE_S:
                self.calls_per_sample *= 2

    def sample(self) -> float:
        """Seconds per call."""
        if self._short:
            self._time(self.calls_per_sample)
        return self._time(self.calls_per_sample) / self.calls_per_sample

    def _time(self, calls: int) -> float:
        run, synchronize, clock = self._program.run, self._program.synchronize, self._clock
        if self._restore:
            self._restore()
        synchronize()
        repeats = itertools.repeat(None, calls)
        start = clock()
        for _ in repeats:
            run()
        synchronize()
        return max(clock() - start, _CLOCK_RESOLUTION_S)


_CLOCK_RESOLUTION_S = time.get_clock_info("perf_counter").resolution


def settle() -> bool:
    """Wait until this process's CPU time stops rising; False if it never does.

    OpenMP's and ggml's threads spin after their work, and would slow the next case's turn.
    """
    window_s = 1.25 * system.cpu_time_resolution_s()
    deadline = time.monotonic() + _MAX_SETTLE_S
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(window_s)
        if time.process_time() - before < 0.1 * window_s:
            return True
    return False
