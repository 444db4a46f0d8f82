"""Makes a timed call show that it does its work.

Just before the call, a few results are poisoned and inputs that they depend on get new values.
Just after it, those results are noted. A kernel that skips the call, or keeps anything that it
made of an earlier input, leaves the wrong ones. They are judged at the end, so that little runs
between calls.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ggbench.backends import kept
from ggbench.backends.protocol import POISONS, Program
from ggbench.ops.bounds import wide
from ggbench.ops.declaration import ValueRange
from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan
from ggbench.ops.reference import Patch, Reference, input_values
from ggbench.ops.tensors import Tensor
from ggbench.worker.inputs import usual_ranges

_RUN = 16  # neighbouring blocks
_SITES, _SITES_PER_CALL = 16, 2
_READS_PER_SITE = 1 << 16  # beyond that, the reference's cost allows fewer


class Site(NamedTuple):
    result: Tensor
    indexes: Array
    new_ids: list[Patch]  # these decide what else is read, so a site always has the same
    read: list[tuple[Tensor, int]]  # an offset into each other input that the results depend on


class Challenges:
    def __init__(
        self,
        asked: Graph,
        plan: Plan,
        blocks: Mapping[Tensor, Array],
        seed: Sequence[int],
        capacity: int,
    ) -> None:
        """`asked` is the graph before fusion, whose ops say how each input changes.

        All memory is taken now, for the answers to the last `capacity` challenges.
        """
        self._plan, self._blocks, self._seed = plan, blocks, seed
        self._changes, self._ranges = asked.changes, usual_ranges(asked)
        self._reads, chance = plan.graph.reference_reads, np.random.default_rng(seed)
        costly = self._reads * _RUN > _READS_PER_SITE
        self._summaries: dict[Tensor, Array] = {}
        count = 1 if costly else min(_SITES, capacity * _SITES_PER_CALL)
        self._tensors = [*plan.graph.inputs, *plan.graph.results]
        self._sites = kept.of_the_graph(
            "sites",
            lambda: [self._site(1 if costly else _RUN, chance) for _ in range(count)],
            self._tensors,
        )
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
            for site in sites:
                size = program.stored_dtype(site.result).block_bytes
                poison = self._poison[: len(site.indexes) * size]
                program.write_bytes(site.result, int(site.indexes[0]) * size, poison)
        self.patches = patches
        for patch in (*originals, *patches):
            program.write(*patch)

    def read_answer(self, program: Program) -> list[bytes]:
        return [
            program.read(site.result, int(site.indexes[0]), len(site.indexes)).tobytes()
            for site in self._next[0]
        ]

    def note_answer(self, program: Program) -> None:
        answers = self._answers[self._answered % len(self._answers)]
        for answer, data in zip(answers, self.read_answer(program), strict=False):
            answer[: len(data)] = np.frombuffer(data, np.uint8)
        self._answered += 1

    @property
    def noted(self) -> bytes:
        """The answers as bytes. Two rounds' are equal only if challenges and answers were too."""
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
        """Yield the result, indexes, values and patches for each site of each challenge."""
        for number in range(max(0, self._answered - len(self._answers)), self._answered):
            sites, patches = self._challenge(number)
            noted = self._answers[number % len(self._answers)]
            for answer, site in zip(noted, sites, strict=False):
                dtype = site.result.dtype
                stored = answer[: len(site.indexes) * dtype.block_bytes]
                yield site.result, site.indexes, stored.view(dtype.numpy), patches

    def _site(self, length: int, chance: np.random.Generator) -> Site:
        results = self._plan.graph.results
        result = results[chance.integers(len(results))]
        length = min(length, result.blocks)
        indexes = chance.integers(result.blocks - length + 1) + np.arange(length)

        def read(reference: Reference) -> dict[Tensor, int]:
            reference.stored(result, indexes[:1])
            offsets = reference.last_read.items()
            return {tensor: int(at[0]) for tensor, at in offsets if tensor in self._changes}

        starts = read(Reference(self._blocks, summaries=self._summaries))
        ids = [tensor for tensor in starts if self._changes[tensor] == "ids"]
        new_ids = [self._another_id(tensor, starts[tensor], chance) for tensor in ids]
        if new_ids:
            starts = read(Reference(self._blocks, patches=new_ids))
        changing = (tensor for tensor in starts if self._changes[tensor] not in ("ids", "nothing"))
        return Site(result, indexes, new_ids, [(tensor, starts[tensor]) for tensor in changing])

    def _another_id(self, tensor: Tensor, offset: int, chance: np.random.Generator) -> Patch:
        legal, block = self._ranges[tensor], self._blocks[tensor]
        assert isinstance(legal, ValueRange)
        count = int(legal.high)
        another = (int(block[offset % len(block)]) + chance.integers(1, max(2, count))) % count
        return Patch(tensor, offset, np.array([another], block.dtype))

    def _challenge(self, number: int) -> tuple[list[Site], list[Patch]]:
        make = partial(self._new_challenge, number)
        return kept.of_the_graph(f"challenge {number}", make, self._tensors)

    def _new_challenge(self, number: int) -> tuple[list[Site], list[Patch]]:
        chance = np.random.default_rng([*self._seed, number])
        sites = [self._sites[n] for n in chance.permutation(len(self._sites))[:_SITES_PER_CALL]]
        patches: list[Patch] = []
        for site in sites:
            reference = Reference(self._blocks, patches=patches)
            own = op_of(site.result).challenge(site.result, int(site.indexes[0]), reference, chance)
            usual = (self._patch(tensor, start, chance) for tensor, start in site.read)
            patches += own or [*site.new_ids, *usual]
        return sites, patches

    @np.errstate(all="ignore")  # inputs may be infinite or NaN
    def _patch(self, tensor: Tensor, start: int, chance: np.random.Generator) -> Patch:
        block = self._blocks[tensor]
        elements = max(_RUN, min(self._reads >> 14, 1024))
        length = min(-(-elements // tensor.dtype.block_elements), tensor.blocks - start)
        others = Patch(tensor, start, block[chance.integers(len(block), size=length)])
        if tensor.dtype.is_quantised:
            return others
        values, held = wide(others.values), wide(self._original(others).values)
        if self._changes[tensor] == "signs":
            values = held * chance.choice([-1, 1], length)
        elif self._changes[tensor] == "mask":
            # A row's first column always stays open, so that no row is wholly hidden.
            is_first = (start + np.arange(length)) % tensor.shape[0] == 0
            hides = (chance.random(length) < 0.25) & ~is_first
            values = np.where(hides, -np.inf, np.where(held < -0.5, 0, -1))
        elif self._reads == 1:
            values *= chance.uniform(0.75, 1, length)
        else:  # enough to top a window or move its average, and still exact in its sum
            values = np.abs(values) * min(max(4, 1 << (self._reads >> 8).bit_length()), 1024)
        return Patch(tensor, start, tensor.dtype.encoded(values))

    def _original(self, patch: Patch) -> Patch:
        offsets = patch.start + np.arange(len(patch.values))
        return patch._replace(
            values=input_values(patch.tensor, self._blocks[patch.tensor], [], offsets)
        )
