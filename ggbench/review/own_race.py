"""Races two builds on our own ops, and spends its time on what has moved."""

from collections.abc import Iterator, Sequence
from itertools import chain

from ggbench.listener import Listener
from ggbench.measuring.measurement import Measurement
from ggbench.planning.schedule import Group, Schedule
from ggbench.records.deciding import FEWEST_ROUNDS

_SCREENING_ROUNDS = 3
_FOLLOWED_AT_ONCE = 3  # so that a disturbance does not fall on one case's rounds alone


class OwnRace(Measurement):
    def __init__(self, schedule: Schedule, listener: Listener, threshold: float) -> None:
        super().__init__(schedule, listener, None, threshold, is_thorough=True)

    def _rounds(self) -> Iterator[tuple[Group, Sequence[int]]]:
        groups = chain(self._screening(), self._following(), self._confirming())
        return ((group, group.members) for group in groups)

    def _screening(self) -> Iterator[Group]:
        for count in range(FEWEST_ROUNDS):
            for group in self._schedule.groups:
                # One worker serves a whole pass of the groups that share it, so those are cheap.
                is_due = count < _SCREENING_ROUNDS or (group.parties and self._share_of_time() < 1)
                # A case that only one side runs is verified once.
                if is_due and (not count or self._open_in(group)):
                    yield group

    def _following(self) -> Iterator[Group]:
        def urgency(group: Group) -> float:
            return max(decision.urgency for decision in self._open_in(group))

        while waiting := [*filter(self._open_in, self._schedule.groups)]:
            for group in sorted(waiting, key=urgency, reverse=True)[:_FOLLOWED_AT_ONCE]:
                if self._share_of_time() >= 1:
                    return
                yield group

    def _show_progress(self, group: Group, share_of_round: float) -> None:
        self._show_undecided("racing")
