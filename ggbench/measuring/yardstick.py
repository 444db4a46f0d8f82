"""Times a small piece of fixed work between rounds, to learn how fast the machine is just then.

The work must stay as it is in later releases, and so it uses none of our kernels.
"""

import ctypes
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ggbench.backends import limits
from ggbench.backends.host import reserve
from ggbench.records.yardstick import Reading, Yardstick

_COPIED_BYTES, _COPIES = 48 << 20, 2
_SUMMED_ROW, _SUMMED_ROWS = 2048, 60_000  # a row stays in the first-level cache
_ALWAYS_AFFORDABLE_S, _AFFORDABLE_SHARE = 0.25, 0.02


class YardstickTimer:
    def __init__(self, threads: Iterable[int]) -> None:
        """`threads` has a count for each case that runs on the processor."""
        self._threads = min(max(threads, default=0), limits.default_threads())
        self._readings: list[Reading] = []
        self._started, self._spent_s = time.monotonic(), 0.0

    def read_if_affordable(self) -> Yardstick | None:
        """Take a reading, unless it would take too much of the command's time, and give all."""
        if not self._threads:
            return None
        start = time.monotonic()
        allowed_s = max(_ALWAYS_AFFORDABLE_S, _AFFORDABLE_SHARE * (start - self._started))
        if not self._readings or self._spent_s * (1 + 1 / len(self._readings)) <= allowed_s:
            self._readings.append(self._read())
            self._spent_s += time.monotonic() - start
        return Yardstick(self._threads, [*self._readings])

    def _read(self) -> Reading:
        threads = self._threads
        # The memory is taken for each reading, so that the cases never have to share it.
        shares = np.array_split(reserve(2 * _COPIED_BYTES), threads)
        rows = np.broadcast_to(np.ones(_SUMMED_ROW, np.float32), (_SUMMED_ROWS, _SUMMED_ROW))

        def copy(thread: int) -> None:
            start, size = shares[thread].ctypes.data, len(shares[thread]) // 2
            for _ in range(_COPIES):
                ctypes.memmove(start + size, start, size)

        def add(thread: int) -> float:
            start = time.thread_time()
            rows.sum(axis=0)
            return time.thread_time() - start

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda thread: shares[thread].fill(1), range(threads)))
            start = time.perf_counter()
            list(pool.map(copy, range(threads)))
            copied = time.perf_counter()
            working_s = max(pool.map(add, range(threads)))
            added = time.perf_counter()
        return Reading(copied - start, added - copied, max(0, added - copied - working_s))
