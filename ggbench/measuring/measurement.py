"""Measures a schedule's groups round by round, until it has its answers or no time."""

import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ggbench.listener import Listener
from ggbench.measuring import warnings
from ggbench.measuring.recording import Recording
from ggbench.measuring.round import PartySeat, Results, Round
from ggbench.measuring.seating import Seating
from ggbench.measuring.yardstick import YardstickTimer
from ggbench.ops.errors import InputError
from ggbench.planning.job import CaseError
from ggbench.planning.schedule import Group, Schedule
from ggbench.records.deciding import FEWEST_ROUNDS, MOST_ROUNDS, Decision
from ggbench.records.run import Run
from ggbench.records.store import Saving, Store
from ggbench.worker.result import Result
from ggbench.worker.session import MOST_SAMPLES
from ggbench.worker.timing import MIN_SAMPLE_S

_ROUND_OVERHEAD_BYTES = 200e6  # a job's fixed cost, as the memory that takes about as long
_SAVE_EVERY_S, _SHARE_FOR_SAVING = 1.0, 0.01
_FEWEST_FOR_INTERVAL, _MOST_LATE_ROUNDS = 2, 27
_TIMED_PER_ROUND_S, _FEWEST_SAMPLES = 0.5, 5


class Measurement:
    def __init__(
        self,
        schedule: Schedule,
        listener: Listener,
        store: Store | None,
        slower: float | None = None,
        is_thorough: bool = False,
    ) -> None:
        """`slower` is the fraction at which a gate will trip."""
        self._schedule, self._listener, self.saving = schedule, listener, Saving(store)
        self._jobs, self._request = schedule.jobs, schedule.request
        self.recording = Recording(schedule, slower, is_thorough)
        self._numbers, self._counts = itertools.count(), dict.fromkeys(schedule.groups, 0)
        self._samples: dict[Group, int] = {}
        self._started, self._next_save = time.monotonic(), -math.inf

    def so_far(self) -> Run:
        return self.recording.so_far()

    def run(self) -> Run:
        if not self._schedule.groups:
            reasons = dict.fromkeys(f"{job.entry.title}: {job.refusal}" for job in self._jobs)
            raise InputError("\n".join(["no case can run.", *list(reasons)[:6]]))
        complete = False
        on_host = (job for job in self._jobs if not (job.refusal or job.on.is_card))
        yardstick_timer = YardstickTimer(job.settings.threads or 1 for job in on_host)
        try:
            self._warn(crowding := warnings.other_programs(self._jobs))
            self._warn(warnings.before_measuring(self._jobs, self._schedule.groups))
            with Seating(self._jobs, self._request.method, self._listener.output) as seating:
                for group, members in self._rounds():
                    self._run_round(group, members, seating)
                    self.recording.yardstick = yardstick_timer.read_if_affordable()
                    if time.monotonic() > self._next_save:
                        self._save(complete=False)
            if crowding and self.recording.yardstick and warnings.other_programs(self._jobs):
                self.recording.yardstick.others_ran = True
            if not self._request.builds_only:  # whose terms are equal in any case
                self._warn(warnings.idle_cores(self.recording.so_far()))
            ran = zip(self._jobs, self.recording.results, strict=True)
            self._warn(warnings.equal_code([job for job, results in ran if results]))
            self._warn(warnings.changed_files(self._jobs))
            complete = True
        finally:
            run = self._save(complete)
        return run

    def _rounds(self) -> Iterator[tuple[Group, Sequence[int]]]:
        return self._until_decided() if self._request.max_time_s else self._as_asked()

    def _as_asked(self) -> Iterator[tuple[Group, Sequence[int]]]:
        for group in self._schedule.groups:
            yield from [(group, group.members)] * self._request.method.rounds

    def _until_decided(self) -> Iterator[tuple[Group, Sequence[int]]]:
        """Yield a round of each group in turn, so that a disturbance costs each only a little."""
        # Our own limit never cuts the first rounds, and the user's leaves two for an interval.
        is_users_limit = "max_time_s" in self._request.given
        least = _FEWEST_FOR_INTERVAL if is_users_limit else FEWEST_ROUNDS
        for count in range(MOST_ROUNDS):
            for group in self._schedule.groups:
                members = (
                    group.members if count < FEWEST_ROUNDS else self.recording.undecided(group)
                )
                if members and (count < least or self._share_of_time() < 1):
                    yield group, members
        if not is_users_limit:
            yield from ((group, self.recording.undecided(group)) for group in self._confirming())

    def _confirming(self) -> Iterator[Group]:
        """Yield extra rounds after time is up, to confirm changes that the verdict depends on."""
        for group in self._schedule.groups:
            for decision in self._open_in(group):
                if decision.is_suspect:
                    decision.start_afresh()
        for _ in range(_MOST_LATE_ROUNDS):
            yield from (g for g in self._schedule.groups if any(d.hangs for d in self._open_in(g)))

    def _open_in(self, group: Group) -> list[Decision]:
        return [*self.recording.open_in(group).values()]

    def _run_round(self, group: Group, members: Sequence[int], seating: Seating) -> None:
        self._show_progress(group, 0)
        self._warn_of(alone := seating.try_alone(group, self._alive(members)))
        self.recording.fail({n: each for n, each in alone.items() if isinstance(each, CaseError)})
        number, started = next(self._numbers), time.monotonic()
        alive = self._alive(members)
        random.Random().shuffle(alive)
        results: Results = {}
        try:
            for together in [alive] if group.take_turns else [[index] for index in alive]:
                self._measure(group, together, seating, number, results)
        finally:
            self.recording.add(number, results, time.monotonic() - started)
        self._show_progress(group, 1)
        self._counts[group] += 1

    def _measure(
        self, group: Group, members: list[int], seating: Seating, number: int, results: Results
    ) -> None:
        """Add the members' results. If a shared worker ends early, the round starts again."""
        chooses = self.recording.undecided(group) and "samples" not in self._request.given
        samples = self._samples.get(group) or (
            self._cheap if chooses else self._request.method.samples
        )
        current = Round(seats := seating.seats(group, members), samples, number)
        try:
            current.run(partial(self._show_progress, group))
            for seat in (seat for seat in seats if isinstance(seat, PartySeat)):
                if trouble := seating.settle(seat, current.results):
                    self.recording.apart_because |= dict.fromkeys(seat.jobs, "sharing one failed")
                    self._warn([warnings.parted([*seat.jobs.values()], trouble.reason)])
        finally:
            results |= seating.take(current.results)
        self._samples[group] = current.samples
        self._warn_of(current.results)
        if not current.results.keys() >= {*members}:
            rest = [index for index in members if not isinstance(results.get(index), CaseError)]
            self._measure(group, rest, seating, number, results)

    def _alive(self, members: Sequence[int]) -> list[int]:
        return [index for index in members if index not in self.recording.errors]

    def _warn_of(self, results: Results) -> None:
        together = [self._jobs[index] for index in results]
        for index, result in results.items():
            if isinstance(result, Result):
                self._warn(warnings.after_round(self._jobs[index], result, together))

    def _cheap(self, call_s: float) -> int:
        """Choose a number of samples small enough to leave most of the time for later rounds."""
        share_s = (self._request.max_time_s or 0) / (4 * FEWEST_ROUNDS * len(self._jobs))
        count = int(min(share_s, _TIMED_PER_ROUND_S) / max(call_s, 2 * MIN_SAMPLE_S))
        return min(max(count, _FEWEST_SAMPLES), MOST_SAMPLES)

    def _share_of_time(self) -> float:
        return (time.monotonic() - self._started) / (self._request.max_time_s or math.inf)

    def _show_progress(self, group: Group, share_of_round: float) -> None:
        groups, count, rounds = (
            self._schedule.groups,
            self._counts[group],
            self._request.method.rounds,
        )
        which = f"group {groups.index(group) + 1} of {len(groups)}, " if len(groups) > 1 else ""
        if count >= rounds:
            self._show_undecided(f"round {count + 1}")
            return
        efforts = {
            each: sum(_ROUND_OVERHEAD_BYTES + self._jobs[i].plan.size_bytes for i in each.members)
            for each in groups
        }
        done = (
            sum(efforts[each] * self._counts[each] for each in groups)
            + efforts[group] * share_of_round
        )
        share = done / rounds / sum(efforts.values())
        if "max_time_s" in self._request.given:
            share = max(share, min(self._share_of_time(), share * rounds / _FEWEST_FOR_INTERVAL))
        self._listener.progress(min(1, share), f"{which}round {count + 1} of {rounds}")

    def _show_undecided(self, activity: str) -> None:
        count = sum(not decision.is_done for decision in self.recording.decisions.values())
        share = min(0.99, self._share_of_time())  # some rounds run however late it is
        self._listener.progress(share, f"{activity}, {count} undecided")

    def _save(self, complete: bool) -> Run:
        started, run = time.monotonic(), self.recording.so_far(complete)
        if run.cases:
            self.saving.save(run)
        took_s = time.monotonic() - started
        self._next_save = started + min(max(_SAVE_EVERY_S, took_s / _SHARE_FOR_SAVING), 10)
        return run

    def _warn(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self.recording.warnings:
                self.recording.warnings.append(text)
                self._listener.warning(text)
