"""The loop that times every backend. `card_timing` adds how calls are queued on a card."""

import itertools
import operator
import random
import statistics
import time
from collections.abc import Callable, Sequence

from ggbench.backends import system
from ggbench.backends.protocol import Program, Step
from ggbench.worker.challenges import Challenges

MIN_SAMPLE_S = 0.002  # shorter calls are batched until a sample lasts this long
SHORT_CALL_S = 0.02  # shorter calls would feel sleeping threads and cold caches
_MAX_SETTLE_S = 0.5
_LAPS_AFTER_RESTORING = 8  # with fewer, Zen 3 keeps freshly written inputs in its cache
_MAX_EVICTING_S = 0.3
_REPEAT_TESTS, _REPEAT_PAIRS, _REPEAT_GAIN, _REPEAT_SLACK_S = 4, 5, 1.25, 2e-6
CLOCK_RESOLUTION_S = time.get_clock_info("perf_counter").resolution


class Timer:
    """Times a program. Each sample holds one challenged call, around which the clock is paused."""

    latency_s: float | None = None  # on a card: of the last sample's lone call
    is_replayed = False

    def __init__(
        self,
        program: Program,
        challenges: Challenges,
        restore: Callable[[Program], None] | None = None,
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
        """Send later calls to the copies in turn, which evicts the program's own tensors."""
        calls = map(operator.call, itertools.cycle([copy.run for copy in copies]))
        self._copies, self._rotation = copies, calls.__next__  # with no Python frame

    def warm_up(self) -> None:
        if self._restore:
            self._restore(self._program)
        self.call_s = self._calls(1, own=True)
        self._short = self.call_s < SHORT_CALL_S

    def choose_batch(self) -> None:
        if self._short and self._restore is None:
            # Twice, so that one stall does not end the search early.
            while any(self._time(self.calls_per_sample) < MIN_SAMPLE_S for _ in range(2)):
                self.calls_per_sample *= 2
        self._cpu_clock = system.cpu_clock()  # now that its threads exist

    def sample(self, own: bool = True, challenged: bool = True) -> float:
        """Time a sample, in seconds per call. Unless `own` is set, a copy gets the challenge."""
        program, calls = self._program, self.calls_per_sample
        own = own or not self._copies or self._restore is not None
        if not (own and challenged):
            self._challenges.withdraw(program)
        before = self._chance.randrange(calls)
        self._challenges.draw()
        if self._short:
            self._time(calls)
        if self._restore:
            self._restore(self._program)
        self._evict()
        start_s, start_cpu_s = time.perf_counter(), self._cpu_clock()
        elapsed_s = self._calls(before)
        target = program if own else self._copies[self._turn % len(self._copies)]
        if challenged:
            self._challenges.pose(target)
        elapsed_s += self._calls(1, own)
        if challenged:
            self._challenges.note_answer(target)
        if not own:
            self._challenges.withdraw(target)
        elapsed_s += self._calls(calls - before - 1)
        if (cpu_s := self._cpu_clock() - start_cpu_s) >= 0:
            self._cpu_s += cpu_s
            self._wall_s += time.perf_counter() - start_s
        return elapsed_s / calls

    def before_turns(self, was_idle: bool) -> None:
        """Prepare a sample that is made of turns, between which other programs run."""
        self._challenges.draw()
        if self._short and was_idle:
            self._calls(1, own=True)

    def turn(self, calls: int, challenged: bool, was_evicted: bool) -> float:
        """Time some calls, in seconds for each. The inputs are left as they were found."""
        program = self._program
        if was_evicted and self._short:
            self._calls(1, own=True)
        if not challenged:
            return self._calls(calls, own=True) / calls
        self._challenges.pose(program)
        elapsed_s = self._calls(1, own=True)
        self._challenges.note_answer(program)
        self._challenges.withdraw(program)
        return (elapsed_s + self._calls(calls - 1, own=True)) / calls

    def kernel_sample(self) -> float | None:
        """Time one call with a card's own events. Without a card this gives None."""
        return None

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

    def _evict(self) -> None:
        """Run the copies. A kernel too slow for many laps hardly feels what is left in cache."""
        spent_s = 0.0
        for _ in range(_LAPS_AFTER_RESTORING if self._restore else 1):
            spent_s += self._calls(len(self._copies))
            if spent_s > _MAX_EVICTING_S:
                break

    def _time(self, calls: int) -> float:
        if self._restore:
            self._restore(self._program)
        return self._calls(calls)

    def _calls(self, count: int, own: bool = False) -> float:
        if not count:
            return 0.0
        run = self._program.run if own else self._rotation
        self._turn += 0 if own else count
        return self._timed(run, count)

    def _timed(self, run: Step, count: int) -> float:
        synchronize, clock = self._program.synchronize, self._clock
        synchronize()
        repeats = itertools.repeat(None, count)
        start = clock()
        for _ in repeats:
            run()
        synchronize()
        return max(clock() - start, CLOCK_RESOLUTION_S)


def settle() -> bool:
    """Wait until this process's other threads rest; False if they never do.

    OpenMP's and ggml's threads spin after their work, and would slow the next case's turn.
    """
    deadline = time.monotonic() + _MAX_SETTLE_S
    while time.monotonic() < deadline:
        if not system.threads_are_running():
            return True
    return False
