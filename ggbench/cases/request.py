"""A request: the cases of one run and how to measure them, checked before any worker starts."""

from dataclasses import dataclass
from functools import cached_property

from ggbench.cases.case import Case
from ggbench.cases.options import FILL, LABEL, METHOD
from ggbench.ops.errors import InputError
from ggbench.ops.options import Given
from ggbench.records.archive import LATEST
from ggbench.records.pairing import Pair, pair_up
from ggbench.records.run import Method
from ggbench.records.settings import Spelled, no_such_baseline, read_baseline
from ggbench.units import plural

MAX_NODES = 1000


@dataclass(frozen=True)
class Request:
    cases: list[Case]
    method: Method
    baseline: Spelled  # values that count as first
    label: str | None
    command: str | None

    @cached_property
    def pairs(self) -> list[Pair]:
        works = [case.work.key for case in self.cases]
        return pair_up(works, [case.settings.spelled for case in self.cases], self.baseline)


def read_request(cases: list[Case], given: Given, command: str | None = None) -> Request:
    for case in cases:
        require_measurable(case)
    values = {field: option.value(given) for field, option in METHOD.items()}
    values["fill"] = _fill(given, max(len(case.work.graph.variables) for case in cases))
    method = Method(**{field: value for field, value in values.items() if value is not None})
    if (label := LABEL.value(given)) == LATEST:
        raise InputError(
            "the label 'latest' already names the newest run. Choose another.", "label"
        )
    baseline = read_baseline(given)
    if not any(baseline.items() <= case.settings.spelled.items() for case in cases):
        raise no_such_baseline(baseline, [case.settings for case in cases])
    return Request(cases, method, baseline, label, command)


def require_measurable(case: Case) -> None:
    graph = case.work.graph
    if not graph.nodes:
        raise InputError("the graph has only inputs and views. Apply an op to them.")
    if len(graph.nodes) > MAX_NODES:
        raise InputError(f"a measured graph has at most {MAX_NODES:,} ops. Measure a part.")
    if case.settings.inplace and not case.plan_on(case.entry).overwritten:
        raise InputError(
            "nothing here can run in place: that needs an element-wise op on a contiguous "
            "input with the result's shape and dtype. Leave out --inplace.",
            "inplace",
        )


def _fill(given: Given, inputs: int) -> list[float] | None:
    if len(fill := FILL.values(given)) not in (0, 1, inputs):
        raise InputError(
            f"--fill has {len(fill)} values for {plural(inputs, 'input')}. Give one per input or "
            "one for all, with a decimal point: --fill 1.5,2.5",
            FILL.name,
        )
    return fill or None
