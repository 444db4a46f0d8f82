"""Checks a program's results against the reference, in bounded memory."""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import numpy as np

from ggbench.backends.protocol import POISONS, Program
from ggbench.ops.bounds import Expected
from ggbench.ops.dtypes import Array, bits
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan
from ggbench.ops.reference import Reference
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance

FULL_UP_TO_ELEMENTS = 16 << 20
_WINDOW = 1 << 15
_USUAL_READS = 9  # per element; wider pools are checked in proportionally fewer places
_SEEDED_WINDOWS = 32
_SUSPECTS = 4096  # of one result
_SCAN_CHUNK = 1 << 22
_PROBE_SPACING = 1021  # prime, so that the probes drift through every lane and column


class WrongResultError(Exception):
    """The message names the first wrong element."""


class Verifier:
    def __init__(
        self,
        plan: Plan,
        blocks: Mapping[Tensor, Array],
        seed: int,
        full: bool,
        tolerances: Mapping[Tensor, Tolerance] | None = None,
    ) -> None:
        self._plan, self._blocks, self._seed, self._full = plan, blocks, seed, full
        self._tolerances, self.all_finite = tolerances, True
        self._costliness = max(1, plan.graph.reference_reads // _USUAL_READS)
        self._window = max(1, _WINDOW // self._costliness)
        self._poisons = {tensor: poison(tensor) for tensor in plan.graph.results}
        self._suspects: dict[Tensor, list[int]] = {}  # poison where a NaN is right

    def poison(self, program: Program) -> None:
        """In place this spoils an input, so write that afterwards."""
        for tensor, block in self._poisons.items():
            program.fill(tensor, block)

    def check(self, program: Program, rerun: Callable[[], object]) -> Literal["full", "sampled"]:
        """Say how much was compared, or raise WrongResultError."""
        limit = 0 if self._full else max(1, FULL_UP_TO_ELEMENTS // self._costliness)
        for _, expected in self.compared(program, rerun, limit):
            self.all_finite = self.all_finite and bool(np.isfinite(expected.value[:256]).all())
        sampled = any(0 < limit < tensor.elements for tensor in self._plan.graph.results)
        return "sampled" if sampled else "full"

    def compared(
        self, program: Program, rerun: Callable[[], object], sample_above: int
    ) -> Iterator[tuple[Array, Expected]]:
        """Each piece of the results once it has passed. A limit of 0 samples nothing.

        `rerun` restores any input that a run destroys, and runs the program to its end.
        """
        for tensor in self._plan.graph.results:
            if 0 < sample_above < tensor.elements:
                pieces = self._samples(program, tensor)
            else:
                pieces = self._windows(program, tensor, range(0, tensor.elements, self._window))
            for indexes, actual in pieces:
                yield actual, self._compare(tensor, indexes, actual)
        if self._suspects:
            self._clear_suspects(program, rerun)

    def _clear_suspects(self, program: Program, rerun: Callable[[], object]) -> None:
        """A NaN that the program wrote stays the same under the other poison."""
        others = {tensor: poison(tensor, POISONS[1]) for tensor in self._suspects}
        for tensor, block in others.items():
            program.fill(tensor, block)
        rerun()
        for tensor, indexes in self._suspects.items():
            for index in indexes:
                if bits(program.read(tensor, index, 1))[0] == bits(others[tensor])[0]:
                    raise WrongResultError(
                        f"element {index:,} was never written; the reference gives nan"
                    )

    def _windows(
        self, program: Program, tensor: Tensor, starts: range | list[int]
    ) -> Iterator[tuple[Array, Array]]:
        for start in starts:
            stop = min(start + self._window, tensor.elements)
            yield np.arange(start, stop), program.read(tensor, start, stop - start)

    def _samples(self, program: Program, tensor: Tensor) -> Iterator[tuple[Array, Array]]:
        """Both ends, seeded windows, any poison, and probes spread over the whole result.

        In place there is no poison, and the probes are what finds a stretch left unwritten.
        """
        last = max(0, tensor.elements - self._window)
        seeded = np.random.default_rng(self._seed).integers(0, last + 1, _SEEDED_WINDOWS)
        if op_of(tensor).verified_by == "row":
            seeded -= seeded % tensor.shape[0]
        yield from self._windows(program, tensor, [0, last, *seeded.tolist()])
        poisoned = bits(self._poisons[tensor])[0]
        for start in range(0, tensor.elements, _SCAN_CHUNK):
            chunk = program.read(tensor, start, min(_SCAN_CHUNK, tensor.elements - start))
            chosen = np.arange(-start % _PROBE_SPACING, len(chunk), _PROBE_SPACING)
            if bits(chunk).max() >= poisoned:  # quicker than a search, and only NaNs get here
                chosen = np.append(np.flatnonzero(bits(chunk) == poisoned)[:_SUSPECTS], chosen)
            if len(chosen):
                yield start + chosen, chunk[chosen]

    def _compare(self, tensor: Tensor, indexes: Array, actual: Array) -> Expected:
        expected = Reference(self._blocks, self._tolerances).at(tensor, indexes)
        poisoned = bits(self._poisons[tensor])[0]
        unwritten, wrong = bits(actual) == poisoned, ~expected.accepts(actual)
        if unwritten.any():
            suspects = self._suspects.setdefault(tensor, [])
            suspects += indexes[unwritten][: _SUSPECTS - len(suspects)].tolist()
        if wrong.any():
            first = wrong.argmax()
            found = "was never written" if unwritten[first] else f"is {float(actual[first]):.9g}"
            raise WrongResultError(
                f"element {indexes[first]:,} {found}; "
                f"the reference gives {float(expected.value[first]):.9g}"
            )
        return expected


def poison(tensor: Tensor, pattern: int = POISONS[0]) -> Array:
    size_bytes = min(tensor.elements, 2 * _WINDOW) * tensor.dtype.itemsize
    return np.full(size_bytes // 2, pattern, np.uint16).view(tensor.dtype.numpy)
