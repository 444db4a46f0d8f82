"""Runs one conformance case on a loaded backend: the worker's side of `ggbench check`."""

from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ggbench.backends.protocol import Backend, UnavailableError
from ggbench.ops.catalog import trials
from ggbench.ops.declaration import SPECIAL_VALUES, Trial
from ggbench.ops.dtypes import Array, DType, bits
from ggbench.ops.graph import op_of
from ggbench.ops.planner import guarded
from ggbench.ops.tensors import Tensor
from ggbench.worker.inputs import input_blocks
from ggbench.worker.job import Job
from ggbench.worker.verify import Verifier

_REPEATS = 2  # calls after the first, with new inputs
_LEVELS = {"near 100": 100, "near 500": 500}
_SPECIAL = (
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1.0,
    2.0**-24,
    2.0**-130,
    65504.0,
    -3.0,
    99_999.5,
    123_456.7,
)
_FULL_UP_TO_ELEMENTS = 1 << 20  # the few larger cases exist for their stores, and are sampled


class Limit(NamedTuple):
    op: str
    dtypes: frozenset[DType]
    reasons: tuple[str, ...]


def run_trial(backend: Backend, job: Job, values: str, seed: int) -> float:
    """The largest error. Raises WrongResultError for a wrong value or a byte changed elsewhere."""
    reason = backend.unsupported(job.graph, job.on)
    if values in SPECIAL_VALUES:
        reason = reason or backend.special_values_differ(job.graph, job.on)
    if reason:
        raise UnavailableError(reason)
    (plan, guards), blocks = guarded(job.plan), input_blocks(job.graph, seed, None)
    floats = [t for t in job.graph.variables if not t.dtype.is_quantised]
    chance = np.random.default_rng(seed)
    if level := _LEVELS.get(values):
        blocks |= {t: t.dtype.encoded(level + DType.decoded(blocks[t])) for t in floats}
    if values == "uneven":
        blocks |= {t: t.dtype.encoded(_uneven(DType.decoded(blocks[t]), chance)) for t in floats}
    if values in SPECIAL_VALUES:
        blocks |= {t: _awkward(t, blocks[t], chance, values) for t in floats}
    verifier = Verifier(plan, guards, blocks, job.tolerances(backend), [seed], calls=_REPEATS)
    with closing(backend.prepare(plan, job.on, job.threads)) as program, np.errstate(all="ignore"):

        def run(challenged: bool = False) -> None:
            verifier.restore(program)
            if challenged:
                verifier.challenges.draw()
                verifier.challenges.pose(program)
            program.run()
            program.synchronize()

        program.allocate()
        verifier.poison(program)
        verifier.load(program)
        run()
        verifier.check(program, run, _FULL_UP_TO_ELEMENTS, errors=True)
        for _ in range(_REPEATS if values == "ordinary" else 0):
            run(challenged=True)
            verifier.challenges.note_answer(program)
        verifier.check_answers()
    return verifier.largest_error


def trials_of_limits(
    backend: Backend, job: Job, known: Collection[Limit]
) -> dict[Limit, list[Trial]]:
    """For each node with limits to try, the small conformance cases that meet those and no other.

    A list is empty unless its cases meet them all, and for a limit that is `known` already.
    """
    found: dict[Limit, list[Trial]] = {}
    for node in job.graph.nodes:
        if not (reasons := backend.limits_to_try(node, job.on)):
            continue
        limit = Limit(op_of(node).name, frozenset(s.dtype for s in node.sources), tuple(reasons))
        if limit in found or limit in known:
            found.setdefault(limit, [])
            continue
        met = {
            trial: {r for each in trial.graph.nodes for r in backend.limits_to_try(each, job.on)}
            for trial in trials(0, [limit.op], limit.dtypes)
            if trial.is_small and trial.values == "ordinary"
        }
        chosen = [trial for trial in met if met[trial] and met[trial] <= set(reasons)]
        found[limit] = chosen if set().union(*map(met.__getitem__, chosen)) == set(reasons) else []
    return found


def _uneven(ordinary: Array, chance: np.random.Generator) -> Array:
    """Each stretch of 32 has its own size."""
    sizes = 2 ** chance.uniform(-2, 0, len(ordinary) // 32 + 1).repeat(32)[: len(ordinary)]
    values: Array = ordinary * sizes * chance.uniform(0.5, 1, len(ordinary))
    return values


def _awkward(of: Tensor, ordinary: Array, chance: np.random.Generator, kind: str) -> Array:
    """Special values among ordinary ones; or, if extreme, among every bit pattern's."""
    block = ordinary.copy()
    if kind == "extreme":
        length = min(of.elements, 65536 + len(_SPECIAL) * 3)
        patterns = np.resize(chance.permutation(65536), length)
        if of.dtype is DType.F32:
            patterns = patterns << 16 | chance.integers(65536, size=length)
        block = patterns.astype(bits(block).dtype).view(block.dtype)
        places = np.arange(length)[-len(_SPECIAL) * 3 :]
    else:
        places = chance.integers(len(block), size=len(block) // 8)
    block[places] = of.dtype.encoded(chance.permutation(np.resize(_SPECIAL, len(places))))
    return block
