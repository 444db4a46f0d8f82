"""The run record, as saved and as printed. An unknown figure is None, never 0 or NaN."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct, structs

from ggbench.model.record import Estimate, ModelFacts
from ggbench.ops.tensors import Params
from ggbench.ops.work import work_key
from ggbench.records.judge import Policy, Ruling, Verdict, judge
from ggbench.records.settings import Settings
from ggbench.review.record import Review

# The format's history. A change that old readers would misread raises this number and adds an
# upgrade step to `reading.read_run`; a new optional field does neither.
#   1: the first format
SCHEMA = 1

Status: TypeAlias = Literal["ok", "unsupported", "too_large", "wrong", "failed", "planned"]
HeadValue: TypeAlias = float | Literal["nan", "inf", "-inf"]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]
Length: TypeAlias = Annotated[int, Meta(ge=1, le=2**62)]
Positive: TypeAlias = Annotated[float, Meta(ge=1e-18, le=1e18)]
Bound: TypeAlias = Annotated[float, Meta(gt=0, le=1e300)]
Rounds: TypeAlias = list[Annotated[list[Positive], Meta(min_length=1)]]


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


class CardRound(Struct, kw_only=True):
    """The card during one round. Clocks are the lowest seen, the temperature the highest."""

    vram_peak_bytes: Count  # the drop that was seen; 0 leaves the case's own figure unknown
    vram_source: str
    context_bytes: Count | None  # the context, the kernels and the buffer that flushes L2
    sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    temperature_c: int | None
    throttling: list[str]
    processes: int | None
    l2_flushed: bool  # before each call; the first release did so without being asked


class CaseRecord(Settings, Struct, kw_only=True):
    name: str | None = None  # from a suite or a model
    count: Length | None = None  # of its calls for one token of a model
    op: str
    shape: Annotated[list[Length], Meta(min_length=4, max_length=4)]
    elements: Length
    params: Params
    device_name: str | None = None
    library_path: str | None = None
    loaded_files: list[str] = []
    file_hashes: dict[str, str] = {}  # the SHA-256 of each, by its name
    form: str | None = None  # which copy a ceiling is
    weights_buffer: str | None = None  # ggml's name for where it kept a product's weights
    bits_per_weight: Positive | None = None  # or for each element of attention's cache
    versions: dict[str, str] = {}
    status: Status
    reason: str | None = None
    samples_s: Rounds = []
    heats: list[int] = []  # one per round: rounds with equal numbers were measured together
    calls_per_sample: list[Length] = []  # one per round
    median_s: Positive | None = None
    spread: float | None = None  # half the samples' interquartile range, over their median
    busy_cores: Annotated[float, Meta(ge=0)] | None = None  # CPU time over wall time
    kernel_samples_s: Rounds = []  # from events on a card
    kernel_median_s: Positive | None = None
    latency_samples_s: Rounds = []  # on a card: of a lone call, from its launch to its end
    latency_s: Positive | None = None
    replayed: bool | None = None  # on a card: whether each batch was one recorded graph
    bytes_moved: Count
    flops: Annotated[int, Meta(ge=0)] | None = None
    bandwidth_gbs: Positive | None = None
    elements_per_s: Positive | None = None  # of the result, for ops bound by arithmetic
    ceiling_gbs: Positive | None = None
    ceiling_share: Positive | None = None
    nominal_bandwidth_gbs: Positive | None = None
    cache_bytes: Length | None = None  # the device's last level
    fits_in_cache: bool | None = None
    input_bytes: Count
    planned_bytes: Count
    host_peak_bytes: Count | None = None
    host_peak_source: str | None = None
    vram_peak_bytes: Count | None = None
    vram_source: str | None = None
    context_bytes: Count | None = None
    card_rounds: list[CardRound] = []
    verified: Literal["full", "sampled"] | None = None
    head: list[HeadValue] | None = None

    def __post_init__(self) -> None:
        if any(card.l2_flushed for card in self.card_rounds):
            self.cache = "cold"

    @property
    def gflops(self) -> float | None:
        return self.flops / self.median_s / 1e9 if self.flops and self.median_s else None

    @property
    def work(self) -> str:
        return work_key(self.op, self.shape, self.params)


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
