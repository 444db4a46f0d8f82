"""The conformance cases of every op."""

import random
from collections.abc import Collection, Iterator
from dataclasses import replace

from ggbench.ops import expression
from ggbench.ops.declaration import OPS, Trial
from ggbench.ops.dtypes import FLOATS, DType

CHECKED = [*OPS, "expr"]


def trials(
    seed: int, names: Collection[str] = CHECKED, dtypes: Collection[DType] = tuple(DType)
) -> Iterator[Trial]:
    """A case depends on the seed, its op and its dtype only, so a filter never changes it."""
    for name in names:
        op = OPS.get(name)
        for dtype in (d for d in (op.operands[0].dtypes if op else FLOATS) if d in dtypes):
            chance, found = random.Random(f"{seed} {name} {dtype}"), []
            for trial in (op or expression).trials(chance, dtype):
                found.append(trial)
                if len(trial.graph.nodes) > 1:
                    found.append(replace(trial, about=f"{trial.about}, unfused", fusion=False))
            for number, trial in enumerate(found, 1):
                yield replace(trial, op=name, dtype=dtype, number=number)
