"""Checks what a program did against the reference, in bounded memory."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ggbench.backends import kept
from ggbench.backends.protocol import POISONS, Program
from ggbench.ops.bounds import Expected, wide
from ggbench.ops.dtypes import Array, bits
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan
from ggbench.ops.reference import Patch, Reference, input_values
from ggbench.ops.repetition import Repetition, find_repetition
from ggbench.ops.tensors import Tensor, coordinates, format_shape
from ggbench.ops.tolerance import Tolerance
from ggbench.worker import selection
from ggbench.worker.challenges import Challenges

REFERENCE_ELEMENTS = 16 << 20  # the most of one result that the reference computes
_WINDOW = 1 << 15
_SHORT_ROW = 64
_USUAL_READS = 9  # per element; wider pools are checked in proportionally fewer places
_GUARD_NAN = 0xFFC1  # each guard has its own, or an overrun could carry one's NaN to another unseen


class WrongResultError(Exception):
    """The message names the first wrong element."""


class TrespassError(WrongResultError):
    """An input or a guard has changed, which any program that shares them may have done."""


@dataclass(frozen=True)
class Extent:
    """How much of a result goes to the reference. Without a limit, all of it does."""

    most_elements: int | None = None
    repetition: Repetition | None = None  # of a result that is larger

    @classmethod
    def within(cls, graph: Graph, elements: int) -> "Extent":
        most = max(1, elements // _costliness(graph))
        if all(result.elements <= most for result in graph.results):
            return cls()
        return cls(most, find_repetition(graph, most))

    @property
    def input_periods(self) -> Mapping[Tensor, int]:
        return self.repetition.input_periods if self.repetition else {}


@dataclass
class _Tally:
    """Counts the compared and the wrong blocks of one result."""

    compared: int = 0
    wrong: int = 0
    first_fault: str = ""


class Verifier:
    """Gives a program its inputs, and judges its results, its inputs and the bytes around them."""

    def __init__(
        self,
        asked: Graph,
        plan: Plan,
        blocks: Mapping[Tensor, Array],
        tolerances: Mapping[Tensor, Tolerance],
        coverage: Extent,
        seed: Sequence[int],
        calls: int,
    ) -> None:
        """`seed` holds the run's seed and the round's. `calls` is how many will be challenged."""
        self._plan, self._blocks, self._tolerances, self._seed = plan, blocks, tolerances, seed
        self.coverage = coverage
        self.challenges = Challenges(asked, plan, blocks, seed[:1], calls)
        self._poisons = {tensor: _nans(tensor, POISONS[0]) for tensor in plan.graph.results}
        self._suspects: dict[Tensor, list[int]] = {}  # poison where a NaN is right
        self.bound_used: float | None = None  # a caller who wants it measured sets it to 0
        self.weakness: Literal["not finite", "wide bound"] | None = None

    def load(self, program: Program) -> None:
        for tensor in self._plan.graph.inputs:
            program.fill(tensor, self._blocks[tensor])
        for number, guard in enumerate(program.guards):
            program.fill(guard, _guard_nans(guard, number))

    def twin(self, program: Program) -> Program:
        """Copy the program with the same inputs, but without the padding of a card's guards."""
        end = max(offset + tensor.size_bytes for tensor, offset in self._plan.offsets.items())
        twin = program.twin(replace(self._plan, size_bytes=end, guard_bytes=0))
        self.poison(twin)
        self.load(twin)
        return twin

    def check_twin(self, twin: Program) -> None:
        """Verify the first results of a copy of the program.

        In place there is no check: the copy has run on its own results, and is never timed.
        """
        for tensor in () if self._plan.overwritten else self._plan.graph.results:
            count = min(tensor.blocks, self._window(tensor))
            self._require_right(tensor, np.arange(count), twin.read(tensor, 0, count), [])

    def restore(self, program: Program) -> None:
        """Write again the inputs that a run in place destroys."""
        for tensor in program.overwritten:
            program.fill(tensor, self._blocks[tensor])
        self.challenges.repeat(program)

    def poison(self, program: Program) -> None:
        """Fill the results with NaNs. In place this spoils an input, so restore it afterwards."""
        for tensor, nans in self._poisons.items():
            program.fill(tensor, nans)

    def check(self, program: Program, rerun: Callable[[], object]) -> Literal["full", "sampled"]:
        """Say how much was compared, or raise WrongResultError.

        `rerun` restores the inputs and runs the program to its end.
        """
        self._check_guards(program)
        self._check_inputs(program)
        summaries = self._summaries()
        whole = [self._check_result(program, each, summaries) for each in self._plan.graph.results]
        if self._suspects:
            self._clear_suspects(program, rerun)
        kept.once(self.challenges.noted.hex(), self.check_answers)
        return "full" if all(whole) else "sampled"

    def check_answers(self) -> None:
        last, summaries = None, None
        for tensor, indexes, actual, patches in self.challenges.answers():
            last, summaries = patches, summaries if patches is last else self._summaries()
            try:
                self._require_right(tensor, indexes, actual, patches, summaries)
            except WrongResultError as error:
                raise WrongResultError(f"in a repeated call with new inputs, {error}") from None

    def head(self, program: Program, rerun: Callable[[], object], count: int) -> Array:
        """The first results from the inputs as they were asked for."""
        self.challenges.withdraw(program)
        rerun()
        result = self._plan.graph.results[0]
        values = program.read(result, 0, min(count, result.blocks))
        self._require_right(result, np.arange(len(values)), values, [])
        return wide(values).ravel()[:count]

    def _summaries(self) -> dict[Tensor, Array] | None:
        """Make a store for row summaries that comparisons share, or give None for short rows.

        The summaries of short rows would outgrow the tensors.
        """
        return {} if self._plan.graph.longest_reduction >= _SHORT_ROW else None

    def _window(self, tensor: Tensor) -> int:
        return max(1, _WINDOW // _costliness(self._plan.graph) // tensor.dtype.block_elements)

    def _check_guards(self, program: Program) -> None:
        for number, (guard, neighbour) in enumerate(program.guards.items()):
            held = program.read(guard, 0, guard.elements)
            if (bits(held) != bits(_guard_nans(guard, number))[0]).any():
                node = _user_of(neighbour, self._plan.graph)
                raise TrespassError(f"it wrote beside its output, in {_call(node)}")

    def _check_inputs(self, program: Program) -> None:
        for number, tensor in enumerate(self._plan.graph.inputs):
            if tensor in program.overwritten or tensor in program.repacked:
                continue
            block = self._blocks[tensor]
            for offsets, actual in selection.unlike_block(program, tensor, block):
                held = input_values(tensor, block, self.challenges.patches, offsets)
                if len(changed := offsets[bits(actual) != bits(held)]):
                    name = tensor.name or f"{number} ({format_shape(tensor.shape)})"
                    place = _place(tensor, changed[0] * tensor.dtype.block_elements)
                    raise TrespassError(f"it changed its input {name} at {place}")

    def _check_result(
        self, program: Program, tensor: Tensor, summaries: dict[Tensor, Array] | None
    ) -> bool:
        """Check one result, and return whether every element is known to be right."""
        most, repetition = self.coverage.most_elements, self.coverage.repetition
        window, tally = self._window(tensor), _Tally()

        def compare(pieces: selection.Pieces, within_limit: bool = False) -> bool:
            for indexes, actual in pieces:
                if within_limit and tally.compared * tensor.dtype.block_elements > (most or 0):
                    return False
                self._compare(tensor, indexes, actual, summaries, tally)
            return True

        is_whole = False
        if most is None or tensor.elements <= most:
            is_whole = compare(selection.everything(program, tensor, window))
        elif repetition:
            assert not self.challenges.patches, "patched inputs do not repeat"
            compare(selection.first_periods(program, tensor, repetition, window))
            # A kernel may round otherwise in a tail or a tile, so a difference is no fault yet.
            unlike = selection.unlike_first_periods(program, tensor, repetition, window)
            if not tally.wrong and (is_whole := compare(unlike, within_limit=True)):
                tally.compared = tensor.blocks
        if not (is_whole or tally.wrong):
            poison = bits(self._poisons[tensor])[0]
            collapses = self._plan.graph.longest_reduction > 1
            compare(selection.sample(program, tensor, window, self._seed, poison, collapses))
        if tally.wrong:
            raise WrongResultError(_verdict(tensor, tally))
        return is_whole

    def _compare(
        self,
        tensor: Tensor,
        indexes: Array,
        actual: Array,
        summaries: dict[Tensor, Array] | None,
        tally: _Tally,
    ) -> None:
        patches = self.challenges.patches
        tally.compared += len(indexes)
        if (poisoned := bits(actual) == bits(self._poisons[tensor])[0]).any():
            suspects = self._suspects.setdefault(tensor, [])
            suspects += indexes[poisoned][: selection.MOST_POISONED - len(suspects)].tolist()

        def compare() -> None:
            expected = self._expect(tensor, indexes, patches, summaries)
            wrong_before = tally.wrong
            self._count_faults(tensor, indexes, actual, expected, tally)
            if tally.wrong == wrong_before:
                self._note_bound(indexes, actual, expected)

        if kept.kept is None:
            compare()
            return
        # What equals, bit for bit, a piece of an earlier round needs no reference. A round with a
        # wrong piece hands nothing on.
        digest = hashlib.sha256(self._plan.graph.results.index(tensor).to_bytes(8))
        for _, start, values in patches:
            digest.update(start.to_bytes(8) + values.tobytes())
        digest.update(indexes[[0, -1]].tobytes() if _is_a_range(indexes) else indexes.tobytes())
        digest.update(actual.tobytes())
        kept.once(digest.hexdigest(), compare)

    def _expect(
        self,
        tensor: Tensor,
        indexes: Array,
        patches: Sequence[Patch],
        summaries: dict[Tensor, Array] | None,
    ) -> Expected:
        return Reference(self._blocks, self._tolerances, patches, summaries).stored(tensor, indexes)

    def _require_right(
        self,
        tensor: Tensor,
        indexes: Array,
        actual: Array,
        patches: Sequence[Patch],
        summaries: dict[Tensor, Array] | None = None,
    ) -> None:
        tally = _Tally(compared=len(indexes))
        expected = self._expect(tensor, indexes, patches, summaries)
        self._count_faults(tensor, indexes, actual, expected, tally)
        if tally.wrong:
            raise WrongResultError(_verdict(tensor, tally))

    def _count_faults(
        self, tensor: Tensor, indexes: Array, actual: Array, expected: Expected, tally: _Tally
    ) -> None:
        wrong = np.flatnonzero(~expected.accepts(actual))
        tally.wrong += len(wrong)
        if tally.first_fault or not len(wrong):
            return
        first, one = wrong[0], expected.take(wrong[:1])
        own, right = wide(actual[wrong[:1]]).ravel(), wide(one.value).ravel()
        low, high = one.ends[0].ravel(), one.ends[-1].ravel()
        within = (~((low <= own) & (own <= high))).argmax()  # which element of a quantised block
        poisoned = bits(actual)[first] == bits(self._poisons[tensor])[0]
        found = "was never written" if poisoned else f"is {own[within]:.9g}"
        bound = "must be exact"
        if low[within] < high[within]:
            bound = f"may be from {low[within]:.9g} to {high[within]:.9g}"
        index = indexes[first] * len(own) + within
        tally.first_fault = _fault(tensor, index, found, f"{right[within]:.9g}, and it {bound}")

    @np.errstate(all="ignore")
    def _note_bound(self, indexes: Array, actual: Array, expected: Expected) -> None:
        some = expected.take(np.arange(min(256, len(indexes))))
        true, width = wide(some.value), some.ends[-1] - some.ends[0]
        if not np.isfinite(true).all():
            self.weakness = "not finite"
        elif indexes[0] == 0 and (width > 0.1 * np.abs(true)).all():
            self.weakness = "wide bound"
        if self.bound_used is not None:
            true, own = wide(expected.value), wide(actual)
            end = np.where(own < true, expected.ends[0], expected.ends[-1])
            shares = np.nan_to_num((own - true) / (end - true), posinf=0, neginf=0)
            self.bound_used = max(self.bound_used, float(shares.max()))

    def _clear_suspects(self, program: Program, rerun: Callable[[], object]) -> None:
        """Run again with another poison, to tell a NaN that was written from one left unwritten."""
        others = {tensor: _nans(tensor, POISONS[1]) for tensor in self._suspects}
        for tensor, nans in others.items():
            program.fill(tensor, nans)
        rerun()
        for tensor, indexes in self._suspects.items():
            for index in indexes:
                if bits(program.read(tensor, index, 1))[0] == bits(others[tensor])[0]:
                    element = index * tensor.dtype.block_elements
                    raise WrongResultError(_fault(tensor, element, "was never written", "nan"))


def _costliness(graph: Graph) -> int:
    return max(1, graph.reference_reads // _USUAL_READS)


def _user_of(tensor: Tensor, graph: Graph) -> Tensor:
    """The first node that writes or reads it."""
    uses = ((node, each.storage) for node in graph.nodes for each in (node, *node.sources))
    return next((node for node, used in uses if used is tensor), graph.nodes[0])


def _is_a_range(indexes: Array) -> bool:
    return bool((np.diff(indexes) == 1).all())


def _verdict(tensor: Tensor, tally: _Tally) -> str:
    unit = "blocks" if tensor.dtype.is_quantised else "elements"
    of = f"{tally.compared:,} {unit}" + ("" if tally.compared == tensor.blocks else " compared")
    return f"{tally.first_fault}. Wrong: {tally.wrong:,} of the {of}"


def _fault(tensor: Tensor, index: int, found: str, right: str) -> str:
    return (
        f"element {index:,} {found}; the reference gives {right}. "
        f"It lies at {_place(tensor, index)} of {_call(tensor)}"
    )


def _place(tensor: Tensor, index: int) -> str:
    return f"({', '.join(str(axis[0]) for axis in coordinates(np.array([index]), tensor.shape))})"


def _call(node: Tensor) -> str:
    operands = (
        f"{format_shape(s.shape)} {s.dtype}{' view' if s.base else ''}" for s in node.sources
    )
    return f"{op_of(node).name}({', '.join(operands)})"


def _guard_nans(guard: Tensor, number: int) -> Array:
    return _nans(guard, _GUARD_NAN + number % 16)


def _nans(tensor: Tensor, pattern: int) -> Array:
    size_bytes = tensor.dtype.size_bytes(min(tensor.elements, 2 * _WINDOW))
    return np.full(size_bytes // 2, pattern, np.uint16).view(tensor.dtype.numpy)
