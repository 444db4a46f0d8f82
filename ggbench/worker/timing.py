"""The one loop that times every backend."""

import itertools
import time
from collections.abc import Callable

from ggbench.backends import system
from ggbench.backends.protocol import Program

MIN_SAMPLE_S = 0.002  # shorter calls are batched until a sample lasts this long
SHORT_CALL_S = 0.02  # shorter calls would feel sleeping threads and cold caches
_MAX_SETTLE_S = 0.5
_STALLING_FLUSHES = 8
_CLOCK_RESOLUTION_S = time.get_clock_info("perf_counter").resolution


class Timer:
    def __init__(
        self,
        program: Program,
        restore: Callable[[], None] | None = None,
        flush: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`restore` rewrites the inputs that a run destroys. `flush` empties a card's L2."""
        self._program, self._restore, self._clock = program, restore, clock
        self._flush, self._short = flush, False
        self.calls_per_sample = 1

    def warm_up(self) -> None:
        self._short = self._time(1) < SHORT_CALL_S

    def choose_batch(self) -> None:
        # On a card, queued calls would overlap their launches and find their data in L2.
        if self._short and self._restore is None and self._program.card is None:
            # The least of two, so that one stall does not end the search early.
            while min(self._time(self.calls_per_sample) for _ in range(2)) < MIN_SAMPLE_S:
                self.calls_per_sample *= 2

    def sample(self) -> float:
        """Seconds per call."""
        if self._short:
            self._time(self.calls_per_sample)
        return self._time(self.calls_per_sample) / self.calls_per_sample

    def kernel_sample(self) -> float | None:
        """Seconds by the card's own events, in a call of its own: events would slow a sample."""
        if (card := self._program.card) is None or not card.has_events:
            return None
        if self._restore:
            self._restore()
        # The card is still busy with these when the work is queued, which hides launch delay.
        for _ in range(_STALLING_FLUSHES):
            card.flush_cache()
        return max(card.time_on_card(self._program.run), _CLOCK_RESOLUTION_S)

    def _time(self, calls: int) -> float:
        run, synchronize, clock = self._program.run, self._program.synchronize, self._clock
        if self._restore:
            self._restore()
        if self._flush and self._program.card:
            self._program.card.flush_cache()
        synchronize()
        repeats = itertools.repeat(None, calls)
        start = clock()
        for _ in repeats:
            run()
        synchronize()
        return max(clock() - start, _CLOCK_RESOLUTION_S)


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
