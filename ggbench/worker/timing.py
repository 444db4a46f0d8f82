"""The one loop that times every backend."""

import itertools
import operator
import random
import statistics
import time
from collections.abc import Callable, Sequence

from ggbench.backends import system
from ggbench.backends.protocol import Program
from ggbench.worker.challenges import Challenges

MIN_SAMPLE_S = 0.002  # shorter calls are batched until a sample lasts this long
SHORT_CALL_S = 0.02  # shorter calls would feel sleeping threads and cold caches
_MAX_SETTLE_S = 0.5
_STALLING_FLUSHES = 8
_REPEAT_TESTS, _REPEAT_PAIRS, _REPEAT_GAIN, _REPEAT_SLACK_S = 4, 5, 1.25, 2e-6
_CLOCK_RESOLUTION_S = time.get_clock_info("perf_counter").resolution


class Timer:
    """Every sample holds one challenged call. The clock stands still around it."""

    def __init__(
        self,
        program: Program,
        challenges: Challenges,
        restore: Callable[[], None] | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`restore` rewrites the inputs that a run destroys."""
        self._program, self._challenges, self._restore = program, challenges, restore
        self._short, self._clock = False, clock
        self._copies: Sequence[Program] = ()
        self._rotation, self._turn = program.run, 0
        self._chance, self.calls_per_sample = random.Random(), 1
        self._cpu_clock: Callable[[], float] = time.process_time
        self.call_s = self._cpu_s = self._wall_s = 0.0

    @property
    def busy_cores(self) -> float | None:
        """CPU time over wall time, during the samples."""
        return self._cpu_s / self._wall_s if self._wall_s else None

    def rotate_through(self, copies: Sequence[Program]) -> None:
        """From now on they take the calls in turn, and evict the program's own tensors."""
        calls = map(operator.call, itertools.cycle([copy.run for copy in copies]))
        self._copies, self._rotation = copies, calls.__next__  # with no Python frame

    def warm_up(self) -> None:
        if self._restore:
            self._restore()
        self.call_s = self._calls(1, own=True)
        self._short = self.call_s < SHORT_CALL_S

    def choose_batch(self) -> None:
        # On a card, queued calls would overlap their launches and find their data in L2.
        if self._short and self._restore is None and self._program.card is None:
            # Twice, so that one stall does not end the search early.
            while any(self._time(self.calls_per_sample) < MIN_SAMPLE_S for _ in range(2)):
                self.calls_per_sample *= 2
        self._cpu_clock = system.cpu_clock()  # now that its threads exist

    def sample(self, own: bool = True) -> float:
        """Seconds per call. Unless it must be the program's `own`, a copy gets the challenge."""
        program, calls = self._program, self.calls_per_sample
        own = own or not self._copies or self._restore is not None
        if not own:
            self._challenges.withdraw(program)
        before = self._chance.randrange(calls)
        self._challenges.draw()
        if self._short:
            self._time(calls)
        if self._restore:
            self._restore()
        self._calls(len(self._copies))
        start_s, start_cpu_s = time.perf_counter(), self._cpu_clock()
        elapsed_s = self._calls(before)
        challenged = program if own else self._copies[self._turn % len(self._copies)]
        self._challenges.pose(challenged)
        elapsed_s += self._calls(1, own)
        self._challenges.note_answer(challenged)
        if not own:
            self._challenges.withdraw(challenged)
        elapsed_s += self._calls(calls - before - 1)
        if (cpu_s := self._cpu_clock() - start_cpu_s) >= 0:
            self._cpu_s += cpu_s
            self._wall_s += time.perf_counter() - start_s
        return elapsed_s / calls

    def kernel_sample(self) -> float | None:
        """Seconds by the card's own events, in a call of its own: events would slow a sample."""
        if (card := self._program.card) is None or not card.has_events:
            return None
        if self._restore:
            self._restore()
        self._challenges.draw()
        self._challenges.pose(self._program)
        # The card is still busy with these when the work is queued, which hides launch delay.
        for _ in range(_STALLING_FLUSHES):
            card.flush_cache()
        if not self._copies and not self._restore:
            self._program.run()  # to warm the cache again
        kernel_s = card.time_on_card(self._program.run)
        self._challenges.note_answer(self._program)
        return max(kernel_s, _CLOCK_RESOLUTION_S)

    def gains_from_repeats(self) -> bool:
        """Whether calls are clearly quicker on the last call's inputs, as most in a batch are.

        A kernel that remembers its answer for equal inputs is always right, so only time tells.
        """
        if self.calls_per_sample == 1:
            return False
        for _ in range(_REPEAT_TESTS):
            times: dict[bool, list[float]] = {True: [], False: []}
            for is_new in self._chance.sample([True, False] * _REPEAT_PAIRS, 2 * _REPEAT_PAIRS):
                self._challenges.draw()
                (self._challenges.pose if is_new else self._challenges.repeat)(self._program)
                times[is_new].append(self._calls(1, own=True))
                if is_new:
                    self._challenges.note_answer(self._program)
            allowed_s = _REPEAT_GAIN * statistics.median(times[False]) + _REPEAT_SLACK_S
            if min(times[True]) <= allowed_s:
                return False
        return True

    def _time(self, calls: int) -> float:
        if self._restore:
            self._restore()
        return self._calls(calls)

    def _calls(self, count: int, own: bool = False) -> float:
        if not count:
            return 0.0
        run = self._program.run if own else self._rotation
        self._turn += 0 if own else count
        synchronize, clock = self._program.synchronize, self._clock
        synchronize()
        repeats = itertools.repeat(None, count)
        start = clock()
        for _ in repeats:
            run()
        synchronize()
        return max(clock() - start, _CLOCK_RESOLUTION_S)


def settle() -> bool:
    """Wait until this process's other threads rest; False if they never do.

    OpenMP's and ggml's threads spin after their work, and would slow the next case's turn.
    """
    deadline = time.monotonic() + _MAX_SETTLE_S
    while time.monotonic() < deadline:
        if not system.threads_are_running():
            return True
    return False
