"""Picks the fastest of several ways to do one thing, before anything is measured."""

import statistics
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from ggbench.backends.protocol import Program, Step, in_sequence

_LAPS = 3
_MIN_TURN_S = 0.002
_SHORT_CALL_S = 0.02  # a longer call hardly feels what the form before it left in the cache
_TIE = 0.02


def fastest(forms: Sequence[Step], synchronize: Step, tie: float = 0) -> int:
    """Give the index of the fastest form. The first wins unless another is faster by over `tie`.

    Times are compared within each lap, because a shared machine's speed may jump between laps.
    """
    if len(forms) == 1:
        return 0
    laps = [[_least_time(form, synchronize) for form in forms] for _ in range(_LAPS)]
    ratios = [statistics.median(lap[n] / lap[0] for lap in laps) for n in range(len(forms))]
    return ratios.index(min(ratios)) if min(ratios) < 1 - tie else 0


def _least_time(form: Step, synchronize: Step) -> float:
    """Give the time of the best call in a form's turn.

    A short first call is left out, because it writes back what the form before left in the cache.
    """

    def call() -> float:
        start = time.perf_counter()
        form()
        synchronize()
        return time.perf_counter() - start

    turn_start = time.perf_counter()
    if (least_s := call()) < _SHORT_CALL_S:
        least_s = call()
    while time.perf_counter() - turn_start < _MIN_TURN_S:
        least_s = min(least_s, call())
    return max(least_s, time.get_clock_info("perf_counter").resolution)


class FastestForm(Program):
    """A program with several forms, which runs the fastest. Its twins run the same one."""

    @abstractmethod
    def forms(self) -> dict[str, Step]:
        """Give each way to run on this program's own memory, by its name.

        The first wins a tie, so it should be the way of our own large kernels. Forms that tie on a
        busy host draw apart on a quiet one, where our kernels could then beat the chosen form.
        """

    def tune(self) -> None:
        self._choose_among([self])

    def tune_cold(self, twins: Sequence[Self]) -> None:
        self._choose_among([self, *twins])

    def _choose_among(self, programs: Sequence[Self]) -> None:
        forms = [program.forms() for program in programs]
        names = list(forms[0])
        rotations = [in_sequence([own[name] for own in forms]) for name in names]
        chosen = names[fastest(rotations, self.synchronize, _TIE)]
        for program, own in zip(programs, forms, strict=True):
            program.form, program.run = chosen, own[chosen]
