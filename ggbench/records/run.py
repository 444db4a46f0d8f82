"""The run record, as saved and as printed."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct, structs

from ggbench.model.record import Estimate, ModelFacts
from ggbench.records.case import CaseRecord, Count, Length, Positive
from ggbench.records.judge import Policy, Ruling, Verdict, judge
from ggbench.records.yardstick import Yardstick
from ggbench.review.record import Review

# The format's history. A change that old readers would misread raises this number and adds an
# upgrade step to `reading.read_run`; a new optional field does neither.
#   1: the first format
SCHEMA = 1

Bound: TypeAlias = Annotated[float, Meta(gt=0, le=1e300)]


class Method(Struct, kw_only=True, frozen=True):
    """How every case of a run is measured."""

    rounds: int = 5  # if left to us, the most that any case had
    samples: int = 10  # likewise
    warmup: int = 2
    seed: int = 0
    verify: Literal["auto", "full"] = "auto"
    fill: list[float] | None = None
    head: int = 0
    timeout_s: float | None = None
    ceiling: bool = False
    breakdown: bool = False
    max_time_s: float | None = None  # set if the rounds were left to us


class Cache(Struct):
    level: int
    size_bytes: Length
    instances: Length


class Environment(Struct, kw_only=True):
    processor: str
    physical_cores: int
    logical_cpus: int
    cpu_quota: float | None
    caches: list[Cache]
    memory_total_bytes: Count
    memory_available_bytes: Count
    container_limit_bytes: Count | None
    huge_pages: str | None
    system: str
    load_average: list[float]
    versions: dict[str, str]
    variables: dict[str, str] | None = None  # those that change speed
    affinity: list[int] | None = None  # the CPUs that the run could use


class Comparison(Struct, kw_only=True):
    baseline: Count  # indexes into the cases
    case: Count
    time_ratio: Positive  # case / baseline
    interval: tuple[Bound, Bound] | None
    verdict: Verdict | None
    memory_ratio: Bound | None = None
    paired: bool = True  # whether the two took turns
    # These are set if the rounds were left to us.
    heats: list[int] | None = None  # the numbers of the rounds that count
    error_rate: Annotated[float, Meta(gt=0, lt=1)] | None = (
        None  # the share of the 5% that this interval has
    )
    unconfirmed: bool = False  # a difference that there was no time to measure again
    time_needed_s: Positive | None = None  # roughly, for the whole run to decide it

    def ruling(self, policy: Policy) -> Ruling:
        return judge(self.time_ratio, self.interval, policy, not self.unconfirmed)


# A job is a command with a report of its own. It adds the fields at the end of `Run`, and has a
# line here: the field that marks its runs, and what makes their report. Nothing else knows of it.
JOBS = {
    "review": "ggbench.review.report:ReviewReport",
    "model": "ggbench.model.summed_report:report_of",
}


class Run(Struct, kw_only=True):
    schema: Length
    id: Annotated[str, Meta(min_length=1)]
    label: str | None
    created: Annotated[datetime, Meta(tz=True)]
    complete: bool
    command: str | None
    settings: Method
    environment: Environment
    cases: list[CaseRecord]
    comparisons: list[Comparison]
    ceilings: list[CaseRecord] = []  # the copies behind the cases' `ceiling_gbs`
    warnings: list[str] = []
    yardstick: Yardstick | None = None
    review: Review | None = None
    model: ModelFacts | None = None
    estimates: list[Estimate] = []

    @property
    def job(self) -> str | None:
        return next((name for name in JOBS if getattr(self, name)), None)

    @property
    def cases_that_a_job_names(self) -> list[int]:
        return [index for each in self.estimates for index in each.named_cases]

    def without_job(self) -> Run:
        return structs.replace(self, review=None, model=None, estimates=[])
