"""Several cases in one worker, whose calls alternate so closely that they meet the same machine."""

import gc
import math
import mmap
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ggbench.backends import kept, system
from ggbench.backends.protocol import Backend
from ggbench.backends.registry import Entry
from ggbench.planning.job import CaseError, Job
from ggbench.records.run import Method
from ggbench.worker.result import Result
from ggbench.worker.session import Session
from ggbench.worker.timing import MIN_SAMPLE_S, SHORT_CALL_S, Timer, settle
from ggbench.worker.verify import TrespassError

_MOST_TURNS = 32  # in a sample. Shorter turns would show the cost of reading the clock
# A shared sample may be shorter than a lone one, since its turns are so close together.
_ENOUGH_TURNS, _MOST_SHORTENING, _MOST_LENGTHENING = 8, 4, 16


class Party:
    """The parent calls these methods through a pipe. It may serve one group after another."""

    def __init__(self) -> None:
        self._backends: dict[Entry, Backend] = {}
        self._chance = random.Random()

    def call(self, method: Callable[["Party"], Any]) -> Any:
        return method(self)

    def watch(self, path: Path) -> None:
        """Keep the place of the running case in a file, where it outlives a crash."""
        with path.open("r+b") as file:
            self._running = memoryview(mmap.mmap(file.fileno(), 0)).cast("i")

    def set_up(
        self,
        jobs: Mapping[int, Job],
        method: Method,
        round_number: int,
        from_earlier: Mapping[int, dict[str, bytes]],
    ) -> float:
        """Prepare for timing, and return roughly how many seconds the slowest call takes."""
        self._settled = True
        self._sessions: dict[int, Session] = {}
        self._kept = {index: dict(from_earlier[index]) for index in jobs}
        self._samples_s: dict[int, list[float]] = {index: [] for index in jobs}
        # The order decides where each side's code and memory lie.
        for index in self._chance.sample([*jobs], len(jobs)):
            job, session = jobs[index], Session()
            if (entry := job.shared_entry) not in self._backends:
                session.call(Session.load, entry)
                self._backends[entry] = session.backend
            session.backend = self._backends[entry]
            host = next((other.program for other in self._sessions.values()), None)
            session.call(Session.set_up, job, method, round_number, self._kept[index], host)
            self._kept[index], self._sessions[index] = kept.kept or {}, session
        calls_s = [_warm_up(session, method.warmup) for session in self._sessions.values()]
        self._calls = _calls_per_sample(calls_s)
        _, *guests = (session.program for session in self._sessions.values())
        self._share_tensors = all(guest.has_its_hosts_tensors for guest in guests)
        return max(calls_s)

    def pass_turn(self) -> None:
        self._settled = settle() and self._settled

    def sample(self, count: int, others_waiting: bool) -> None:
        """Take samples. Each is the median of a case's turns, which ignores an interruption."""
        for number in range(count):
            suspensions = None
            while suspensions != system.Suspensions.count:
                suspensions, turns_s = system.Suspensions.count, self._alternate(number == 0)
            for index, own in turns_s.items():
                self._samples_s[index].append(statistics.median(own))
        if others_waiting:
            self.pass_turn()

    def finish(self) -> dict[int, Result | CaseError]:
        """Verify each case, and give back the memory. A fault that may be another's is raised."""
        results: dict[int, Result | CaseError] = {}
        for index, session in self._sessions.items():
            for other in results:
                self._kept[index] |= kept.about_the_graph(self._kept[other])
            kept.kept = self._kept[index]
            try:
                verified = session.call(Session.verify_another_call)
            except CaseError as error:
                if error.status != "wrong" or isinstance(error.__cause__, TrespassError):
                    raise
                results[index], self._kept[index] = error, {}
                continue
            readings = {
                "samples_s": self._samples_s[index],
                "calls_per_sample": self._calls,
                "verified": verified,
                "shares": "tensors" if self._share_tensors else "process",
            }
            results[index] = Result(readings, self._settled, kept=kept.kept)
        for session in reversed(self._sessions.values()):
            session.program.close()
        self._sessions = {}
        gc.collect(0)
        return results

    def _alternate(self, were_idle: bool) -> dict[int, list[float]]:
        """Give every case short turns, in random order, until each has had a sample's calls."""
        turns = min(_MOST_TURNS, self._calls)
        calls, challenged = self._calls // turns, self._chance.randrange(turns)
        turns_s: dict[int, list[float]] = {index: [] for index in self._sessions}
        for timer, _ in self._shuffled_timers():
            timer.before_turns(were_idle)
        for turn in range(turns):
            for timer, index in self._shuffled_timers():
                turns_s[index].append(
                    timer.turn(calls, turn == challenged, not self._share_tensors)
                )
        return turns_s

    def _shuffled_timers(self) -> Iterator[tuple[Timer, int]]:
        """Yield each case's timer with its index, and meanwhile note that it is the one to run."""
        order = [*self._sessions]
        self._chance.shuffle(order)
        for index in order:
            self._running[0], kept.kept = index, self._kept[index]
            yield self._sessions[index].timer, index
        self._running[0] = -1


def _warm_up(session: Session, calls: int) -> float:
    """Give the quickest call's seconds. Short calls get one more, in case the others stalled."""
    times_s = [math.inf]
    while len(times_s) <= max(1, calls) + (min(times_s) < SHORT_CALL_S):
        session.call(Session.warm_up)
        times_s.append(session.timer.call_s)
    return min(times_s)


def _calls_per_sample(calls_s: Sequence[float]) -> int:
    """Choose one count for all, because the first call of a turn is slower than the rest."""
    batches = [1 << max(0, math.ceil(math.log2(MIN_SAMPLE_S / call_s))) for call_s in calls_s]
    calls = min(max(batches), _MOST_LENGTHENING * min(batches))
    return max(min(calls, _ENOUGH_TURNS), calls // _MOST_SHORTENING)
