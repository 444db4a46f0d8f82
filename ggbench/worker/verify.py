"""Checks what a program did against the reference, in bounded memory."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NoReturn

import numpy as np

from ggbench.backends import kept
from ggbench.backends.protocol import POISONS, Program
from ggbench.ops.bounds import Expected, wide
from ggbench.ops.dtypes import Array, bits
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan
from ggbench.ops.reference import Patch, Reference, input_values
from ggbench.ops.tensors import Tensor, coordinates, format_shape
from ggbench.ops.tolerance import Tolerance
from ggbench.worker.challenges import Challenges

FULL_UP_TO_ELEMENTS = 16 << 20
_WINDOW = 1 << 15
_SHORT_ROW = 64
_USUAL_READS = 9  # per element; wider pools are checked in proportionally fewer places
_SEEDED_WINDOWS = 32
_SUSPECTS = 4096  # of one result
_SCAN_CHUNK = 1 << 22
_PROBE_SPACING = 1021  # prime, so that the probes drift through every lane and column
_PROBES_PER_ROW = 8  # one could be right by chance, as a relu's zero is
_GUARD_NAN = 0xFFC1  # each guard has its own, or an overrun could carry one's NaN to another unseen


class WrongResultError(Exception):
    """The message names the first wrong element."""


class Verifier:
    """Gives a program its inputs, and judges its results, its inputs and the bytes around them."""

    def __init__(
        self,
        plan: Plan,
        guards: Sequence[Tensor],
        blocks: Mapping[Tensor, Array],
        tolerances: Mapping[Tensor, Tolerance],
        seed: Sequence[int],
        calls: int,
    ) -> None:
        """`seed` is the run's, and then the round's. `calls` is how many will be challenged."""
        self._plan, self._blocks, self._tolerances, self._seed = plan, blocks, tolerances, seed
        self.challenges = Challenges(plan, blocks, seed[:1], calls)
        self._costliness = max(1, plan.graph.reference_reads // _USUAL_READS)
        self._poisons = {tensor: _nans(tensor, POISONS[0]) for tensor in plan.graph.results}
        self._guards = {guard: _nans(guard, _GUARD_NAN + n % 16) for n, guard in enumerate(guards)}
        self._suspects: dict[Tensor, list[int]] = {}  # poison where a NaN is right
        self.largest_error = 0.0  # absolute up to a magnitude of 1, and relative above
        self.weakness: Literal["not finite", "wide bound"] | None = None

    def load(self, program: Program) -> None:
        for tensor in self._plan.graph.inputs:
            program.fill(tensor, self._blocks[tensor])
        for guard, nans in self._guards.items() if program.follows_plan else ():
            program.fill(guard, nans)

    def twin(self, program: Program) -> Program:
        """A copy with the same inputs, and without the padding that a card's guards have."""
        end = max(offset + tensor.size_bytes for tensor, offset in self._plan.offsets.items())
        twin = program.twin(replace(self._plan, size_bytes=end))
        self.poison(twin)
        self.load(twin)
        return twin

    def check_twin(self, twin: Program) -> None:
        """Its first results. In place it has run on its own results, and is never timed."""
        for tensor in () if self._plan.overwritten else self._plan.graph.results:
            count = min(tensor.blocks, max(1, _WINDOW // self._costliness))
            self._compare(tensor, np.arange(count), twin.read(tensor, 0, count), [])

    def restore(self, program: Program) -> None:
        """Write again the inputs that a run in place destroys."""
        for tensor in self._destroyed(program):
            program.fill(tensor, self._blocks[tensor])
        self.challenges.repeat(program)

    def poison(self, program: Program) -> None:
        """In place this spoils an input, so restore that afterwards."""
        for tensor, nans in self._poisons.items():
            program.fill(tensor, nans)

    def check(
        self,
        program: Program,
        rerun: Callable[[], object],
        full_up_to: int | None,
        errors: bool = False,
    ) -> Literal["full", "sampled"]:
        """Say how much was compared, or raise WrongResultError.

        `rerun` restores the inputs and runs the program to its end. `errors` keeps `largest_error`.
        """
        self._check_untouched(program, full_up_to)
        limit = full_up_to and max(1, full_up_to // self._costliness)
        sampled = limit and any(tensor.elements > limit for tensor in self._plan.graph.results)
        # A result that equals, bit for bit, one verified in an earlier round needs no reference.
        # Sampling is quicker than that digest, unless each probe has its whole row read.
        reads_all = not sampled or self._plan.graph.longest_reduction > 1
        digest = self._digest(program) if reads_all and kept.kept is not None else None
        if digest is None or digest not in (kept.kept or {}):
            patches, summaries = self.challenges.patches, self._summaries()
            for tensor in self._plan.graph.results:
                for indexes, actual in self._pieces(program, tensor, limit, self._costliness):
                    expected = self._compare(tensor, indexes, actual, patches, summaries)
                    self._note(tensor, indexes, actual, expected, errors)
        if self._suspects:
            self._clear_suspects(program, rerun)
        elif digest and kept.kept is not None:
            kept.kept[digest] = b""
        kept.once(self.challenges.noted.hex(), self.check_answers)
        return "sampled" if sampled else "full"

    def check_answers(self) -> None:
        last, summaries = None, None
        for tensor, indexes, actual, patches in self.challenges.answers():
            last, summaries = patches, summaries if patches is last else self._summaries()
            try:
                self._compare(tensor, indexes, actual, patches, summaries)
            except WrongResultError as error:
                raise WrongResultError(f"in a repeated call with new inputs, {error}") from None

    def head(self, program: Program, rerun: Callable[[], object], count: int) -> Array:
        """The first results from the inputs as they were asked for."""
        self.challenges.withdraw(program)
        rerun()
        result = self._plan.graph.results[0]
        values = program.read(result, 0, min(count, result.blocks))
        self._compare(result, np.arange(len(values)), values, [])
        return wide(values).ravel()[:count]

    def _summaries(self) -> dict[Tensor, Array] | None:
        """To share between comparisons. Those of short rows would outgrow the tensors."""
        return {} if self._plan.graph.longest_reduction >= _SHORT_ROW else None

    def _digest(self, program: Program) -> str:
        digest = hashlib.sha256()
        for _, start, values in self.challenges.patches:
            digest.update(start.to_bytes(8) + values.tobytes())
        for tensor in self._plan.graph.results:
            for start in range(0, tensor.size_bytes, _SCAN_CHUNK):
                size = min(_SCAN_CHUNK, tensor.size_bytes - start)
                digest.update(program.read_bytes(tensor, start, size).data)
        return digest.hexdigest()

    def _destroyed(self, program: Program) -> Sequence[Tensor]:
        """A library that places its own tensors may take any input for a result in place."""
        plan = self._plan
        return (
            plan.graph.inputs if plan.overwritten and not program.follows_plan else plan.overwritten
        )

    def _check_untouched(self, program: Program, full_up_to: int | None) -> None:
        for guard, nans in self._guards.items() if program.follows_plan else ():
            if (bits(program.read(guard, 0, guard.elements)) != bits(nans)[0]).any():
                raise WrongResultError(f"it wrote beside its output, in {self._around(guard)}")
        for number, tensor in enumerate(self._plan.graph.inputs):
            if tensor in self._destroyed(program) or tensor in program.repacked:
                continue
            sampled = full_up_to and tensor.elements > full_up_to
            pieces = (
                self._pieces(program, tensor, full_up_to)
                if sampled
                else self._unlike_block(program, tensor)
            )
            for offsets, actual in pieces:
                held = input_values(tensor, self._blocks[tensor], self.challenges.patches, offsets)
                if len(changed := offsets[bits(actual) != bits(held)]):
                    name = tensor.name or f"{number} ({format_shape(tensor.shape)})"
                    place = _place(tensor, changed[0] * tensor.dtype.block_elements)
                    raise WrongResultError(f"it changed its input {name} at {place}")

    def _unlike_block(self, program: Program, tensor: Tensor) -> Iterator[tuple[Array, Array]]:
        block = bits(self._blocks[tensor])
        for start in range(0, tensor.blocks, len(block)):
            actual = program.read(tensor, start, min(len(block), tensor.blocks - start))
            if len(unlike := np.flatnonzero(bits(actual) != block[: len(actual)])):
                yield start + unlike, actual[unlike]

    def _around(self, guard: Tensor) -> str:
        offset = self._plan.offset
        return _call(
            min(self._plan.graph.nodes, key=lambda n: abs(offset(n) + n.size_bytes - offset(guard)))
        )

    def _pieces(
        self, program: Program, tensor: Tensor, limit: int | None, costliness: int = 1
    ) -> Iterator[tuple[Array, Array]]:
        """All of the blocks; or above `limit` both ends, seeded windows, any poison, and probes.

        The probes meet every row. In place they are also what finds a stretch left unwritten.
        """
        count, block = tensor.blocks, tensor.dtype.block_elements
        window, scan = max(1, _WINDOW // costliness // block), _SCAN_CHUNK // block
        sampled = bool(limit and tensor.elements > limit)
        for start in self._seeded_starts(tensor, window) if sampled else range(0, count, window):
            stop = min(start + window, count)
            yield np.arange(start, stop), program.read(tensor, start, stop - start)
        reduces = self._plan.graph.longest_reduction > 1  # then one element can be a row's result
        row = next((length for length in tensor.shape if length > 1 or reduces), 1) // block
        spacing = min(_PROBE_SPACING, max(1, row - 1))  # not `row`, or all would lie in one column
        run = np.arange(min(spacing, -(-_PROBES_PER_ROW * spacing // (row * block))))
        for start in range(0, count if sampled else 0, scan):
            chunk = program.read(tensor, start, min(scan, count - start))
            chosen = (np.arange(-start % spacing, len(chunk), spacing)[:, None] + run).ravel()
            chosen = chosen[chosen < len(chunk)]
            poison = bits(self._poisons[tensor])[0] if tensor in self._poisons else None
            # The maximum is quicker than a search, and only NaNs reach the poison.
            if poison is not None and (block > 1 or bits(chunk).max() >= poison):
                chosen = np.append(np.flatnonzero(bits(chunk) == poison)[:_SUSPECTS], chosen)
            for first in range(0, len(chosen), window):
                some = chosen[first : first + window]
                yield start + some, chunk[some]

    def _seeded_starts(self, tensor: Tensor, window: int) -> list[int]:
        last = max(0, tensor.blocks - window)
        seeded = np.random.default_rng(self._seed).integers(0, last + 1, _SEEDED_WINDOWS)
        if tensor.op and tensor.op.verified_by == "row":
            seeded -= seeded % tensor.shape[0]
        return [0, last, *seeded.tolist()]

    def _compare(
        self,
        tensor: Tensor,
        indexes: Array,
        actual: Array,
        patches: Sequence[Patch],
        summaries: dict[Tensor, Array] | None = None,
    ) -> Expected:
        reference = Reference(self._blocks, self._tolerances, patches, summaries)
        expected = reference.stored(tensor, indexes)
        if not (accepted := expected.accepts(actual)).all():
            first = accepted.argmin()
            poisoned = bits(actual)[first] == bits(self._poisons[tensor])[0]
            own, right = (wide(values[first:][:1]).ravel() for values in (actual, expected.value))
            within = (own != right).argmax()
            found = "was never written" if poisoned else f"is {own[within]:.9g}"
            _refuse(tensor, indexes[first] * len(own) + within, found, right[within])
        return expected

    def _note(
        self, tensor: Tensor, indexes: Array, actual: Array, expected: Expected, errors: bool
    ) -> None:
        if (poisoned := bits(actual) == bits(self._poisons[tensor])[0]).any():
            suspects = self._suspects.setdefault(tensor, [])
            suspects += indexes[poisoned][: _SUSPECTS - len(suspects)].tolist()
        with np.errstate(invalid="ignore"):
            some = expected.take(np.arange(min(256, len(indexes))))
            true, width = wide(some.value), some.ends[-1] - some.ends[0]
            if not np.isfinite(true).all():
                self.weakness = "not finite"
            elif indexes[0] == 0 and (width > 0.1 * np.abs(true)).all():
                self.weakness = "wide bound"
            if errors:
                true = wide(expected.value)
                sizes = np.abs(wide(actual) - true) / np.maximum(1, np.abs(true))
                self.largest_error = max(
                    self.largest_error, float(np.nan_to_num(sizes, posinf=0).max())
                )

    def _clear_suspects(self, program: Program, rerun: Callable[[], object]) -> None:
        """A NaN that the program wrote stays the same under the other poison."""
        others = {tensor: _nans(tensor, POISONS[1]) for tensor in self._suspects}
        for tensor, nans in others.items():
            program.fill(tensor, nans)
        rerun()
        for tensor, indexes in self._suspects.items():
            for index in indexes:
                if bits(program.read(tensor, index, 1))[0] == bits(others[tensor])[0]:
                    _refuse(
                        tensor, index * tensor.dtype.block_elements, "was never written", np.nan
                    )


def _refuse(tensor: Tensor, index: int, found: str, right: float) -> NoReturn:
    raise WrongResultError(
        f"element {index:,} {found}; the reference gives {right:.9g}. "
        f"It lies at {_place(tensor, index)} of {_call(tensor)}"
    )


def _place(tensor: Tensor, index: int) -> str:
    return f"({', '.join(str(axis[0]) for axis in coordinates(np.array([index]), tensor.shape))})"


def _call(node: Tensor) -> str:
    operands = (
        f"{format_shape(s.shape)} {s.dtype}{' view' if s.base else ''}" for s in node.sources
    )
    return f"{op_of(node).name}({', '.join(operands)})"


def _nans(tensor: Tensor, pattern: int) -> Array:
    size_bytes = tensor.dtype.size_bytes(min(tensor.elements, 2 * _WINDOW))
    return np.full(size_bytes // 2, pattern, np.uint16).view(tensor.dtype.numpy)
