"""The conformance cases of every op."""

import random
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ggbench.ops import expression
from ggbench.ops.declaration import OPS, Op, Trial, every_view, in_blocks
from ggbench.ops.dtypes import FLOATS, DType
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor, tensor

CHECKED = [*OPS, "expr"]
# Past four of the widest f32 vectors, and then around the ends of unrolled loops.
_ROW_LENGTHS = *range(1, 68), 127, 128, 129, 257
_ROW_BLOCKS = *range(1, 10), 15, 16, 17, 33
_SHARED_ROW = 40_009  # long enough that libraries wake their threads


@dataclass(frozen=True, eq=False)
class ListedTrial(Trial):
    """A trial with its place in the catalog."""

    op: str = ""
    dtype: DType = DType.F32
    number: int = 0  # within its op and dtype

    @cached_property
    def graph(self) -> Graph:
        return Graph.of(self.outputs)

    @property
    def is_small(self) -> bool:
        return sum(t.size_bytes for t in (*self.graph.inputs, *self.graph.results)) < 8 << 20


def trials(
    seed: int, names: Collection[str] = CHECKED, dtypes: Collection[DType] = tuple(DType)
) -> Iterator[ListedTrial]:
    """Yield the conformance cases.

    A case depends on the seed, its op and its dtype only, so a filter never changes it.
    """
    for name in names:
        op = OPS.get(name)
        for dtype in (d for d in (op.main_dtypes() if op else FLOATS) if d in dtypes):
            chance = random.Random(f"{seed} {name} {dtype}")
            found = (
                [*op.trials(chance, dtype), *_systematic(op, dtype)]
                if op
                else _chains(chance, dtype)
            )
            for number, trial in enumerate(found, 1):
                yield ListedTrial(**vars(trial), op=name, dtype=dtype, number=number)


def _chains(chance: random.Random, dtype: DType) -> Iterator[Trial]:
    for trial in expression.trials(chance, dtype):
        yield trial
        if len(Graph.of(trial.outputs).nodes) > 1:
            yield replace(trial, about=f"{trial.about}, unfused", fusion=False)


def _systematic(op: type[Op], dtype: DType) -> Iterator[Trial]:
    """Yield cases with the same shapes at every seed. Each is a graph of many separate nodes."""

    def case(about: str, operands: Iterable[Tensor], threads: int | None = None) -> Iterator[Trial]:
        if outputs := [output for x in operands for output in op.typical(x)]:
            yield Trial(about, outputs, threads=threads, systematic=True)

    lengths = (
        n * dtype.block_elements for n in (_ROW_BLOCKS if dtype.is_quantised else _ROW_LENGTHS)
    )
    yield from case("every row length", (tensor(dtype, [length]) for length in lengths))
    for about, views in every_view(dtype, (in_blocks(dtype, 9), 4, 3, 2)).items():
        yield from case(about, views)
    splits = [(3, (2, 4))] if dtype.is_quantised else [(3, (1, 2, 3, 4, 5)), (8, (7, 9))]
    for threads, counts in splits:
        shared = (tensor(dtype, (in_blocks(dtype, _SHARED_ROW), rows)) for rows in counts)
        yield from case(f"rows shared by {threads} threads", shared, threads)
