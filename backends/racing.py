"""Picks the fastest of several ways to do one thing, before anything is measured."""

import time
from collections.abc import Sequence

from ggbench.backends.protocol import Step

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
