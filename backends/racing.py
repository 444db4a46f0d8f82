"""Picks the fastest of several ways to do one thing, before anything is measured."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from ggbench.backends.protocol import Program, Step, in_sequence

_TURNS = 3
_MIN_TURN_S = 0.002


def fastest(forms: Sequence[Step], synchronize: Step) -> int:
    """The index of the form with the least time in any turn."""
    if len(forms) == 1:
        return 0
    least = [float("inf")] * len(forms)
    for _ in range(_TURNS):
        for index, form in enumerate(forms):
            turn_start = now = time.perf_counter()
            while now - turn_start < _MIN_TURN_S:
                start = now
                form()
                synchronize()
                now = time.perf_counter()
                least[index] = min(least[index], now - start)
    return least.index(min(least))


class FastestForm(Program):
    """A program with several forms, which runs the fastest. Its twins run the same one."""

    @abstractmethod
    def forms(self) -> dict[str, Step]:
        """Give each way to run on this program's own memory, by its name."""

    def tune(self) -> None:
        self._choose_among([self])

    def tune_cold(self, twins: Sequence[Self]) -> None:
        self._choose_among([self, *twins])

    def _choose_among(self, programs: Sequence[Self]) -> None:
        forms = [program.forms() for program in programs]
        names = list(forms[0])
        rotations = [in_sequence([own[name] for own in forms]) for name in names]
        chosen = names[fastest(rotations, self.synchronize)]
        for program, own in zip(programs, forms, strict=True):
            program.form, program.run = chosen, own[chosen]
