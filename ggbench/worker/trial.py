"""Runs one conformance case on a loaded backend: the worker's side of `ggbench check`."""

from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ggbench.backends.protocol import Backend, UnavailableError
from ggbench.ops.catalog import ListedTrial, trials
from ggbench.ops.declaration import Values, has_special_values
from ggbench.ops.dtypes import DType
from ggbench.ops.graph import op_of
from ggbench.ops.planner import guarded
from ggbench.planning.job import Job
from ggbench.worker.inputs import input_blocks
from ggbench.worker.values import with_values
from ggbench.worker.verify import Extent, Verifier

_REPEATS = 2  # calls after the first, with new inputs
_REFERENCE_ELEMENTS = 1 << 20  # the few larger cases exist for their stores


class Limit(NamedTuple):
    op: str
    dtypes: frozenset[DType]
    reasons: tuple[str, ...]


def run_trial(backend: Backend, job: Job, values: Values, seed: int) -> float:
    """The largest share of its bound that a result used.

    Raises WrongResultError for a wrong value, or for a byte changed elsewhere.
    """
    reason = backend.unsupported(job.graph, job.on)
    if has_special_values(values):
        reason = reason or backend.special_values_differ(job.graph, job.on)
    if reason:
        raise UnavailableError(reason)
    plan, coverage = guarded(job.plan), Extent.within(job.graph, _REFERENCE_ELEMENTS)
    if values != "ordinary":  # these have lengths of their own
        coverage = Extent(coverage.most_elements)
    ordinary = input_blocks(job.graph, seed, None, coverage.input_periods)
    blocks, tolerances = with_values(job.graph, ordinary, values, seed), job.tolerances(backend)
    verifier = Verifier(job.graph, plan, blocks, tolerances, coverage, [seed], calls=_REPEATS)
    verifier.bound_used = 0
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
        verifier.check(program, run)
        for _ in range(_REPEATS if values == "ordinary" else 0):
            run(challenged=True)
            verifier.challenges.note_answer(program)
        verifier.check_answers()
    return verifier.bound_used


def trials_of_limits(
    backend: Backend, job: Job, known: Collection[Limit]
) -> dict[Limit, list[ListedTrial]]:
    """For each node with limits to try, list the small conformance cases that meet only those.

    A list is empty unless its cases meet them all, and for a limit that is `known` already.
    """
    found: dict[Limit, list[ListedTrial]] = {}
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
