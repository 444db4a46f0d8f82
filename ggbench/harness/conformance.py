"""The conformance run: seeded cases of every op, on each chosen backend, against the reference."""

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from ggbench.harness.job import Job
from ggbench.harness.placement import Placement
from ggbench.harness.probe import Prober
from ggbench.harness.process import CaseError
from ggbench.ops.catalog import TRIALS
from ggbench.ops.dtypes import DType
from ggbench.ops.graph import Graph
from ggbench.ops.recipe import Trial
from ggbench.records.checks import Outcome


@dataclass(frozen=True, eq=False)
class CheckCase:
    op: str
    dtype: DType
    number: int  # within its op and dtype
    trial: Trial
    fusion: bool = True

    @cached_property
    def graph(self) -> Graph:
        return Graph.of(self.trial.outputs)


def check_cases(
    seed: int, names: Collection[str] = TRIALS, dtypes: Collection[DType] = tuple(DType)
) -> Iterator[CheckCase]:
    """A case depends on the seed, its op and its dtype only, so a filter never changes it."""
    for name in names:
        trials, accepted = TRIALS[name]
        for dtype in (dtype for dtype in accepted if dtype in dtypes):
            number = 0
            for trial in trials(random.Random(f"{seed} {name} {dtype}"), dtype):
                yield CheckCase(name, dtype, number := number + 1, trial)
                if len(Graph.of(trial.outputs).nodes) > 1:
                    unfused = replace(trial, about=f"{trial.about}, unfused")
                    yield CheckCase(name, dtype, number := number + 1, unfused, fusion=False)


def check(case: CheckCase, seed: int, on: Placement, prober: Prober) -> Outcome:
    assert on.device
    outcome = Outcome(
        op=case.op,
        dtype=case.dtype.value,
        case=case.number,
        about=case.trial.about,
        backend=on.entry.name,
        build=on.entry.build,
        device=on.device.id,
        status="passed",
    )
    fusion = case.fusion and on.entry.fuses
    job = Job(case.graph, fusion, case.trial.inplace, on.device, on.threads or 1)
    try:
        error_size = prober.ask(on.entry, "trial", job, case.trial.values, seed)
    except CaseError as error:
        status = error.status if error.status in ("unsupported", "wrong") else "failed"
        return structs.replace(outcome, status=status, reason=error.reason)
    return structs.replace(outcome, largest_error=error_size)
