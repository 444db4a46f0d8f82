"""A request: the cases of one run and how to measure them, checked before any worker starts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ggbench.cases.case import Case
from ggbench.cases.options import FILL, LABEL, METHOD
from ggbench.ops.errors import InputError
from ggbench.ops.options import Given
from ggbench.records.archive import LATEST
from ggbench.records.pairing import Pair, gated_pairs, pair_up
from ggbench.records.run import Method
from ggbench.records.settings import Spelled, no_such_baseline, read_baseline
from ggbench.units import plural

MAX_NODES = 1000
_MAX_TIME_S, _MAX_TIME_PER_PAIR_S = 60, 6


@dataclass(frozen=True)
class Request:
    cases: list[Case]
    method: Method
    baseline: Spelled  # values that count as first
    label: str | None
    command: str | None
    given: frozenset[str]  # the method's fields that were not left to us
    builds_only: bool = False  # nothing else is compared
    unsupported: frozenset[int] = frozenset()  # known once the cases have their backends

    @property
    def max_time_s(self) -> float | None:
        """The time limit, or None if the rounds were given or there is nothing to compare."""
        if "rounds" in self.given or not self.pairs:
            return None
        return self.method.max_time_s or max(_MAX_TIME_S, _MAX_TIME_PER_PAIR_S * len(self.pairs))

    @cached_property
    def gated_pairs(self) -> list[Pair]:
        return gated_pairs([case.settings for case in self.cases], self.pairs)

    @cached_property
    def pairs(self) -> list[Pair]:
        settings = [case.settings.spelled for case in self.cases]
        return pair_up(self.works, settings, self.baseline, self.unsupported)

    @cached_property
    def works(self) -> list[str]:
        """A key for each case, which is equal for the cases that may be compared."""
        if not self.builds_only:
            return [case.work.key for case in self.cases]
        return [
            f"{case.work.key} { ({**case.settings.spelled, 'build': ''}) }" for case in self.cases
        ]


def read_request(cases: list[Case], given: Given, command: str | None = None) -> Request:
    for case in cases:
        require_measurable(case)
    values: dict[str, Any] = {field: option.value(given) for field, option in METHOD.items()}
    values["fill"] = _fill(given, max(len(case.work.graph.variables) for case in cases))
    if values["fill"] and any(t.dtype.is_quantised for c in cases for t in c.work.graph.inputs):
        raise InputError("quantised inputs are random blocks. Leave out --fill.", FILL.name)
    values = {field: value for field, value in values.items() if value is not None}
    if {"rounds", "max_time_s"} <= values.keys():
        raise InputError(
            "--max-time limits --rounds auto, but a number is given. Leave one out.", "max_time"
        )
    baseline = read_baseline(given)
    if not any(baseline.items() <= case.settings.spelled.items() for case in cases):
        raise no_such_baseline(baseline, [case.settings for case in cases])
    return Request(cases, Method(**values), baseline, read_label(given), command, frozenset(values))


def read_label(given: Given) -> str | None:
    if (label := LABEL.value(given)) == LATEST:
        raise InputError(
            "the label 'latest' already names the newest run. Choose another.", "label"
        )
    return label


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
