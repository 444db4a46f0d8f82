"""Choices that depend on how a kernel's data compares with the machine's caches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ggbench.backends import system
from ggbench.backends.cpu.target import Target
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import op_of
from ggbench.ops.tensors import Tensor

_TYPICAL_FIRST_LEVEL_BYTES, _TYPICAL_LAST_LEVEL_BYTES = 32 << 10, 32 << 20
_FIRST_LEVELS_IN_THE_SECOND = 24  # roughly, by size
_LARGE_WRITTEN_SHARE = 0.4


@dataclass(frozen=True)
class Tuning:
    threads: int
    first_level_bytes: int  # of one core
    last_level_bytes: int  # of all the threads together
    ahead_bytes: int = 512
    reads_in_halves: bool = True
    pages_at_once: int = 1  # the processor's own number, unless the ceiling is trying others
    partly_cached_bytes: range = range(0)

    @classmethod
    def for_host(cls, threads: int) -> Tuning:
        first = next((cache.size_bytes for cache in system.caches()), _TYPICAL_FIRST_LEVEL_BYTES)
        last = system.last_level_bytes(threads) or _TYPICAL_LAST_LEVEL_BYTES
        prefers = Target.host().prefers
        partly = range(*(int(share * last) for share in prefers.partly_cached))
        return cls(
            threads, first, last, pages_at_once=prefers.pages_at_once, partly_cached_bytes=partly
        )

    def exceeds_cache(self, size_bytes: int) -> bool:
        return size_bytes > self.last_level_bytes

    def streams(self, node: Tensor) -> bool:
        """Whether to write past the cache.

        Just above the cache's size, that pays only for an op that mostly reads. Its sources then
        stay in the cache.
        """
        moved = op_of(node).bytes_moved(node)
        if moved in self.partly_cached_bytes and _reads_scattered_rows(node):
            return True  # they soon crowd the result out
        writes_much = node.size_bytes >= _LARGE_WRITTEN_SHARE * moved
        return self.exceeds_cache(moved) and not (writes_much and self.is_partly_cached(node))

    def prefetch_bytes(self, node: Tensor, source: Tensor) -> int:
        """How far ahead to prefetch a source, or 0 for not at all.

        A view's scattered rows need it at a smaller size, since the processor cannot foresee them.
        """
        is_evicted_view = self.streams(node) and not source.is_contiguous
        is_crowded_out = self.is_partly_cached(node) and source.elements == node.elements
        is_far = is_evicted_view or is_crowded_out or self.exceeds_cache(source.size_bytes)
        return self.ahead_bytes if is_far else 0

    def is_partly_cached(self, node: Tensor) -> bool:
        is_plain = isinstance(node.op, Elementwise | Cont)
        is_in_order = is_plain and all(source.is_contiguous for source in node.sources)
        return is_in_order and op_of(node).bytes_moved(node) in self.partly_cached_bytes

    def pages_for(self, source: Tensor) -> int:
        """From how many pages at once to prefetch a source. A small one is likely to be near."""
        is_large = source.size_bytes >= _FIRST_LEVELS_IN_THE_SECOND * self.first_level_bytes
        return self.pages_at_once if is_large and source.is_contiguous else 1

    def threads_for(self, size_bytes: int) -> int:
        """Choose how many threads should move that many bytes.

        Waking costs time for each thread and saves time over their number, hence the root.
        One wake-up takes about as long as moving half a first-level cache.
        """
        return max(1, min(self.threads, math.isqrt(2 * size_bytes // self.first_level_bytes)))


def _reads_scattered_rows(node: Tensor) -> bool:
    """Whether an op reads as much as it writes, in whole rows that are out of order."""
    large = [source for source in node.sources if source.size_bytes >= node.size_bytes]
    if isinstance(node.op, Elementwise | Cont):
        return any(source.strides[0] == 1 and not source.is_contiguous for source in large)
    return isinstance(node.op, GetRows) and any(table.dtype is DType.F32 for table in large)
