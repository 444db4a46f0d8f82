"""What to measure: cases and settings, checked before any worker starts."""

import math
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property

from ggbench.backends.registry import AUTO, Entry
from ggbench.harness.job import make_plan
from ggbench.ops.describe import Description, describe
from ggbench.ops.errors import InputError, quoted, unknown
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.records.archive import LATEST
from ggbench.records.compare import no_such_baseline
from ggbench.records.pairing import Pair, Traits, pair_up, traits
from ggbench.records.run import Settings, work_key

MAX_CASES = 512
MAX_NODES = 1000
MAX_THREADS = 1024
MAX_LABEL_LENGTH = 200
_RANGES = {
    "rounds": (1, 1000),
    "samples": (1, 10_000),
    "warmup": (0, 10_000),
    "seed": (0, 2**63 - 1),
    "head": (0, 1000),
}


@dataclass(frozen=True, eq=False)
class Case:
    """One graph on one backend, as the user asked for it. None leaves the choice to us."""

    graph: Graph
    entry: Entry | None
    device: str | None = None
    threads: int | None = None
    inplace: bool = False
    fuse: bool = True
    described_as: Description | None = None

    def __post_init__(self) -> None:
        if self.threads is not None:
            require_between("threads", self.threads, 1, MAX_THREADS)
        if not self.graph.nodes:
            raise InputError("the graph has only inputs and views. Apply an op to them.")
        if len(self.graph.nodes) > MAX_NODES:
            raise InputError(f"a measured graph has at most {MAX_NODES:,} ops. Measure a part.")
        if self.inplace and not self.plan.overwritten:
            raise InputError(
                "nothing here can run in place: that needs an element-wise op on a contiguous "
                "input with the result's shape and dtype. Leave out --inplace."
            )

    @property
    def fuses(self) -> bool:
        return self.fuse and (self.entry is None or self.entry.fuses)

    @property
    def fusion(self) -> bool | None:
        """None for a lone op, a peer or a user's kernel, which offer no choice."""
        ours = self.entry is None or (self.entry.fuses and not self.entry.build)
        return self.fuse if ours and len(self.graph.nodes) > 1 else None

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.graph, self.fuses, self.inplace)

    @cached_property
    def description(self) -> Description:
        return self.described_as or describe(self.graph)

    @cached_property
    def work(self) -> str:
        return work_key(self.description.op, self.description.shape, self.description.params)

    @property
    def traits(self) -> Traits:
        backend, build = (self.entry.name, self.entry.build) if self.entry else (AUTO, None)
        return traits(
            self.description.dtype,
            backend,
            build,
            self.device,
            self.threads,
            self.inplace,
            self.fusion,
        )


@dataclass(frozen=True)
class Experiment:
    cases: list[Case]
    settings: Settings
    label: str | None = None
    command: str | None = None
    baseline: Traits = field(default_factory=dict)  # values that count as first

    def __post_init__(self) -> None:
        require_case_count(len(self.cases))
        for name, (low, high) in _RANGES.items():
            require_between(name, getattr(self.settings, name), low, high)
        if self.settings.verify not in ("auto", "full"):
            raise unknown("way to verify", str(self.settings.verify), ["auto", "full"])
        if self.settings.timeout_s is not None and not 0 < self.settings.timeout_s <= 1e6:
            raise InputError("--timeout is in seconds, above 0 and at most 1,000,000. Try 600.")
        if self.settings.fill is not None:
            _check_fill(self.settings.fill, max(len(case.graph.variables) for case in self.cases))
        if self.label is not None:
            require_name("label", self.label)
        if self.label == LATEST:
            raise InputError("the label 'latest' already names the newest run. Choose another.")
        if not any(self.baseline.items() <= case.traits.items() for case in self.cases):
            raise no_such_baseline(self.baseline, [case.traits for case in self.cases])

    @cached_property
    def pairs(self) -> list[Pair]:
        return pair_up(
            [case.work for case in self.cases], [case.traits for case in self.cases], self.baseline
        )


def require_case_count(count: int) -> None:
    if count == 0:
        raise InputError("there is no case to measure. Name at least one backend.")
    if count > MAX_CASES:
        raise InputError(
            f"these lists make {count:,} cases, and a run holds at most {MAX_CASES}. "
            "Shorten a list, or split the run."
        )


def require_between(name: str, value: int, low: int, high: int) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


def require_name(kind: str, name: str) -> None:
    if not name.strip() or len(name) > MAX_LABEL_LENGTH:
        raise InputError(f"a {kind} has 1 to {MAX_LABEL_LENGTH} characters. Choose another.")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError(f"{kind} {quoted(name)} is not one line of text. Choose another.")


def _check_fill(fill: list[float], inputs: int) -> None:
    if len(fill) not in (1, inputs):
        raise InputError(
            f"--fill has {len(fill)} values for {inputs} input{'s' * (inputs > 1)}. Give one per "
            "input or one for all, with a decimal point: --fill 1.5,2.5"
        )
    if not all(map(math.isfinite, fill)):
        raise InputError("--fill takes finite numbers, as in --fill 1.5,2.5")
