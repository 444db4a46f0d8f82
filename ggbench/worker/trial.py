"""Runs one conformance case on a loaded backend: the worker's side of `ggbench check`."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggbench.backends.protocol import Backend, Program, UnavailableError
from ggbench.ops.bounds import Expected, wide
from ggbench.ops.catalog import trials
from ggbench.ops.declaration import Trial
from ggbench.ops.dtypes import Array, DType, bits
from ggbench.ops.graph import op_of
from ggbench.ops.planner import ALIGNMENT, Plan
from ggbench.ops.tensors import Tensor, tensor
from ggbench.worker.inputs import input_blocks
from ggbench.worker.job import Job
from ggbench.worker.verify import Verifier, WrongResultError, poison

_GUARD_BYTES = ALIGNMENT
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
    if values != "ordinary":
        reason = reason or backend.special_values_differ(job.graph, job.on)
    if reason:
        raise UnavailableError(reason)
    plan, guards = _guarded(job.plan)
    blocks = input_blocks(job.graph, seed, None)
    if values != "ordinary":
        chance = np.random.default_rng(seed)
        blocks |= {t: _awkward(t, blocks[t], chance, values) for t in job.graph.variables}
    verifier = Verifier(plan, blocks, seed, False, backend.tolerances(job.graph, job.on))
    with closing(backend.prepare(plan, job.on, job.threads)) as program:
        program.allocate()
        untouchable = {t: blocks[t] for t in job.graph.inputs if t not in plan.overwritten}
        if program.follows_plan:
            untouchable |= {guard: poison(guard) for guard in guards}
        elif plan.overwritten:
            untouchable = {}
        verifier.poison(program)

        def run() -> None:
            for each, block in (blocks | untouchable).items():
                program.fill(each, block)
            with np.errstate(all="ignore"):
                program.run()
            program.synchronize()

        run()
        for each in _changed(program, untouchable):
            raise WrongResultError(
                f"it wrote {'beside its output' if each in guards else 'to an input'}"
            )
        pieces = verifier.compared(program, run, _FULL_UP_TO_ELEMENTS)
        return max(_error(*piece) for piece in pieces)


def trials_of_limits(backend: Backend, job: Job) -> dict[Limit, list[Trial]]:
    """For each node with limits to try, the small conformance cases that meet those and no other.

    A list is empty unless its cases meet them all.
    """
    found: dict[Limit, list[Trial]] = {}
    for node in job.graph.nodes:
        if not (reasons := backend.limits_to_try(node, job.on)):
            continue
        limit = Limit(op_of(node).name, frozenset(s.dtype for s in node.sources), tuple(reasons))
        met = {
            trial: set(backend.limits_to_try(trial.graph.nodes[0], job.on))
            for trial in trials(0, [limit.op], limit.dtypes)
            if trial.is_small and trial.values == "ordinary"
        }
        chosen = [trial for trial in met if met[trial] and met[trial] <= set(reasons)]
        found[limit] = chosen if set().union(*map(met.__getitem__, chosen)) == set(reasons) else []
    return found


def _error(actual: Array, expected: Expected) -> float:
    """Absolute up to a magnitude of 1, and relative above."""
    with np.errstate(invalid="ignore"):
        true = wide(expected.value)
        errors = np.abs(wide(actual) - true) / np.maximum(1, np.abs(true))
        return float(np.nan_to_num(errors, posinf=0).max())


def _guarded(plan: Plan) -> tuple[Plan, list[Tensor]]:
    """The same plan spread out, with guard tensors directly before and after every tensor."""
    offsets: dict[Tensor, int] = {}
    guards, end = [], 0
    for each in plan.graph.inputs + plan.graph.nodes:
        if donor := next((s for s in each.sources if plan.overwrites(each, s)), None):
            offsets[each] = offsets[donor.storage]
            continue
        before, after = (tensor("f16", [_GUARD_BYTES // 2]) for _ in range(2))
        start = -(-end // ALIGNMENT) * ALIGNMENT + _GUARD_BYTES
        offsets |= {before: start - _GUARD_BYTES, each: start, after: start + each.size_bytes}
        guards += [before, after]
        end = offsets[after] + _GUARD_BYTES
    return replace(plan, offsets=offsets, size_bytes=end), guards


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


def _changed(program: Program, blocks: dict[Tensor, Array]) -> Iterator[Tensor]:
    for each, block in blocks.items():
        found = program.read(each, 0, each.elements)
        if not np.array_equal(bits(found), np.resize(bits(block), each.elements)):
            yield each
