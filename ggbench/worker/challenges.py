"""Makes a timed call show that it does its work.

Just before the call, a few results are poisoned and inputs that they depend on get new values.
Just after it, those results are noted. A kernel that skips the call, or repeats an earlier
answer, leaves the wrong ones. They are judged at the end, so that little runs between calls.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggbench.backends.protocol import POISONS, Program
from ggbench.ops.bounds import wide
from ggbench.ops.dtypes import Array
from ggbench.ops.planner import Plan
from ggbench.ops.reference import Patch, Reference, input_values
from ggbench.ops.tensors import Tensor

_RUN = 16  # neighbouring blocks
_SITES, _SITES_PER_CALL = 16, 2
_READS_PER_SITE = 1 << 16  # beyond that, the reference's cost allows fewer


class Site(NamedTuple):
    result: Tensor
    indexes: Array
    read: list[tuple[Tensor, int]]  # an offset into each input that these results depend on


class Challenges:
    def __init__(
        self, plan: Plan, blocks: Mapping[Tensor, Array], seed: Sequence[int], capacity: int
    ) -> None:
        """All memory is taken now, for the answers to the last `capacity` challenges."""
        self._plan, self._blocks, self._seed = plan, blocks, seed
        self._reads, chance = plan.graph.reference_reads, np.random.default_rng(seed)
        costly = self._reads * _RUN > _READS_PER_SITE
        self._summaries: dict[Tensor, Array] = {}
        count = 1 if costly else min(_SITES, capacity * _SITES_PER_CALL)
        self._sites = [self._site(1 if costly else _RUN, chance) for _ in range(count)]
        run_bytes = _RUN * max(result.dtype.block_bytes for result in plan.graph.results)
        self._answers = np.ones((capacity, _SITES_PER_CALL, run_bytes), np.uint8)
        self._answered, self._poison = 0, np.full(run_bytes, POISONS[0], np.uint16).view(np.uint8)
        self.patches: list[Patch] = []  # that the inputs hold now
        self._next: tuple[list[Site], list[Patch], list[Patch]] = [], [], []
        self.draw()

    def draw(self) -> None:
        """Prepare the next challenge, so that posing it is quick."""
        self._next = *self._challenge(self._answered), [*map(self._original, self.patches)]

    def pose(self, program: Program) -> None:
        sites, patches, originals = self._next
        if not self._plan.overwritten:  # in place, a result is an input too
            for result, indexes, _ in sites:
                size = program.stored_dtype(result).block_bytes
                poison = self._poison[: len(indexes) * size]
                program.write_bytes(result, int(indexes[0]) * size, poison)
        self.patches = patches
        for patch in (*originals, *patches):
            program.write(*patch)

    def note_answer(self, program: Program) -> None:
        answers = self._answers[self._answered % len(self._answers)]
        for answer, (result, indexes, _) in zip(answers, self._next[0], strict=False):
            data = program.read(result, int(indexes[0]), len(indexes)).view(np.uint8)
            answer[: len(data)] = data
        self._answered += 1

    @property
    def noted(self) -> bytes:
        """Equal in two rounds only if they had the same challenges and the same answers."""
        return self._answered.to_bytes(8) + self._answers.tobytes()

    def repeat(self, program: Program) -> None:
        """Write the present patches again."""
        for patch in self.patches:
            program.write(*patch)

    def withdraw(self, program: Program) -> None:
        for patch in self.patches:
            program.write(*self._original(patch))
        self.patches = []

    def answers(self) -> Iterator[tuple[Tensor, Array, Array, list[Patch]]]:
        """For each site of each challenge: the result, indexes, their values and the patches."""
        for number in range(max(0, self._answered - len(self._answers)), self._answered):
            (sites, patches), noted = (
                self._challenge(number),
                self._answers[number % len(self._answers)],
            )
            for answer, (result, indexes, _) in zip(noted, sites, strict=False):
                stored = answer[: len(indexes) * result.dtype.block_bytes]
                yield result, indexes, stored.view(result.dtype.numpy), patches

    def _site(self, length: int, chance: np.random.Generator) -> Site:
        results, changes = self._plan.graph.results, self._plan.graph.changes
        result = results[chance.integers(len(results))]
        length = min(length, result.blocks)
        indexes = chance.integers(result.blocks - length + 1) + np.arange(length)
        reference = Reference(self._blocks, summaries=self._summaries)
        reference.stored(result, indexes[:1])
        read = (each for each in reference.last_read if changes.get(each, "nothing") != "nothing")
        return Site(result, indexes, [(t, int(reference.last_read[t][0])) for t in read])

    def _challenge(self, number: int) -> tuple[list[Site], list[Patch]]:
        chance = np.random.default_rng([*self._seed, number])
        sites = [self._sites[n] for n in chance.permutation(len(self._sites))[:_SITES_PER_CALL]]
        return sites, [self._patch(t, start, chance) for site in sites for t, start in site.read]

    @np.errstate(all="ignore")  # inputs may be infinite or NaN
    def _patch(self, tensor: Tensor, start: int, chance: np.random.Generator) -> Patch:
        block = self._blocks[tensor]
        elements = max(_RUN, min(self._reads >> 14, 1024))
        length = min(-(-elements // tensor.dtype.block_elements), tensor.blocks - start)
        others = Patch(tensor, start, block[chance.integers(len(block), size=length)])
        if tensor.dtype.is_quantised:
            return others
        if self._plan.graph.changes[tensor] == "signs":
            values = wide(self._original(others).values) * chance.choice([-1, 1], length)
            return Patch(tensor, start, tensor.dtype.encoded(values))
        values = wide(others.values)
        if self._reads == 1:
            values *= chance.uniform(0.75, 1, length)
        else:  # enough to top a window or move its average, and still exact in its sum
            values = np.abs(values) * min(max(4, 1 << (self._reads >> 8).bit_length()), 1024)
        return Patch(tensor, start, tensor.dtype.encoded(values))

    def _original(self, patch: Patch) -> Patch:
        offsets = patch.start + np.arange(len(patch.values))
        return patch._replace(
            values=input_values(patch.tensor, self._blocks[patch.tensor], [], offsets)
        )
