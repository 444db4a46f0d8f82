"""The record of one case, with the table of its figures.

A row that has a `Figure` is a field of the JSON, a column of the CSV and, if it names one, a column
of the tables and the web page. To add a figure, add a row with a default, and have the worker give
a reading of that name in `Session.finish`. An unknown figure is None, never 0 or NaN.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from ggbench.ops.tensors import Params
from ggbench.ops.work import mostly_reads, multiplies, work_key
from ggbench.records import stats
from ggbench.records.settings import Settings
from ggbench.units import format_mib, significant

Status: TypeAlias = Literal["ok", "unsupported", "too_large", "wrong", "failed", "planned"]
HeadValue: TypeAlias = float | Literal["nan", "inf", "-inf"]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]
Length: TypeAlias = Annotated[int, Meta(ge=1, le=2**62)]
Positive: TypeAlias = Annotated[float, Meta(ge=1e-18, le=1e18)]
NotNegative: TypeAlias = Annotated[float, Meta(ge=0)]
Rounds: TypeAlias = list[Annotated[list[Positive], Meta(min_length=1)]]
Cases: TypeAlias = Sequence["CaseRecord"]
SECONDS = "s"  # a table chooses one unit for all its times


@dataclass(frozen=True)
class Figure:
    """Declares a figure of a case. One with neither `combine` nor `derive` comes from the plan."""

    column: str | Callable[[Cases], str] = ""
    unit: str = ""
    spell: Callable[[Any], str] = significant
    is_standard: bool = False  # its column is shown even if no case has a value
    shown: Callable[[Cases], bool] = lambda cases: True  # otherwise, whether it is worth a column
    note: str = ""  # stands under a table that has its column
    note_if_missing: str = ""  # follows that, if a measured case has no value
    combine: Callable[[list[Any]], Any] | None = None  # from the readings of the rounds
    derive: Callable[["CaseRecord"], Any] | None = None  # from the rows above it
    is_compared: bool = False  # it stands beside the speed. Time and memory get ratios instead

    def notes(self, name: str, cases: Cases) -> list[str]:
        is_missing = any(case.status == "ok" and getattr(case, name) is None for case in cases)
        text = f"{self.note} {self.note_if_missing}" if is_missing else self.note
        return [text.strip()] if self.note else []

    def heading(self, cases: Cases) -> str:
        return self.column if isinstance(self.column, str) else self.column(cases)


class CardRound(Struct, kw_only=True):
    """The card during one round. Clocks are the lowest seen, and the temperature the highest."""

    vram_peak_bytes: Count  # the drop that was seen; 0 leaves the case's own figure unknown
    vram_source: str
    context_bytes: Count | None  # the context, the kernels and the buffer that flushes L2
    sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    temperature_c: int | None
    throttling: list[str]
    processes: int | None
    l2_flushed: bool  # some saved runs flushed it before each call, and those cases were cold


class KernelTime(Struct):
    """One kernel of a graph. A fused one is named by its ops, as in `mul+add`."""

    name: str
    time_s: Positive
    share: NotNegative  # of all the kernels' time

    @classmethod
    def shares(cls, times: Sequence[tuple[str, float]]) -> list["KernelTime"]:
        total_s = sum(time_s for _, time_s in times)
        return [cls(name, time_s, time_s / total_s) for name, time_s in times]


def _median_kernels(rounds: list[list[KernelTime]]) -> list[KernelTime]:
    kernels = zip(*rounds, strict=True)
    return KernelTime.shares(
        [(same[0].name, statistics.median(each.time_s for each in same)) for same in kernels]
    )


def median_of(rounds: Rounds) -> float | None:
    return statistics.median(chain(*rounds)) if rounds else None


def _billions_a_second(count: int | None, case: "CaseRecord") -> float | None:
    return count / case.median_s / 1e9 if count and case.median_s else None


def _have_one_op(cases: Cases) -> bool:
    """Whether the cases share one op. With several, a column for only one would crowd the table."""
    return len({case.op for case in cases}) == 1


def _are_batched(cases: Cases) -> bool:
    return any(max(case.calls_per_sample, default=1) > 1 for case in cases if case.latency_s)


def _ceiling_heading(cases: Cases) -> str:
    return "of " + "/".join(sorted({"read" if mostly_reads(c.op) else "copy" for c in cases}))


_PLANNED, _EACH_ROUND = Figure(), Figure(combine=list)
_FIRST_ROUND = Figure(combine=itemgetter(0))


class CaseRecord(Settings, Struct, kw_only=True):
    name: str | None = None  # from a suite or a model
    op: str
    shape: Annotated[list[Length], Meta(min_length=4, max_length=4)]
    elements: Length
    params: Params
    device_name: str | None = None
    library_path: str | None = None
    loaded_files: list[str] = []
    file_hashes: dict[str, str] = {}  # the SHA-256 of each, by its name
    versions: dict[str, str] = {}
    status: Status
    reason: str | None = None
    heats: list[int] = []  # one for each round: rounds with equal numbers were measured together

    # What each round gave. The last three are from a card.
    samples_s: Annotated[Rounds, _EACH_ROUND] = []
    calls_per_sample: Annotated[list[Length], _EACH_ROUND] = []
    kernel_samples_s: Annotated[Rounds, _EACH_ROUND] = []  # between two events
    latency_samples_s: Annotated[Rounds, _EACH_ROUND] = []  # of a lone call, from launch to end
    card_rounds: Annotated[list[CardRound], _EACH_ROUND] = []

    # The columns of a table, in their order.
    bits_per_weight: Annotated[
        Positive | None, Figure("weight", "bits", "{:.4g}".format, shown=_have_one_op)
    ] = None
    median_s: Annotated[
        Positive | None,
        Figure("time", SECONDS, is_standard=True, derive=lambda case: median_of(case.samples_s)),
    ] = None
    spread: Annotated[
        float | None,
        Figure(
            "spread",
            spell="±{:.1%}".format,
            is_standard=True,
            derive=lambda case: stats.spread([*chain(*case.samples_s)]),
        ),
    ] = None
    kernel_median_s: Annotated[
        Positive | None,
        Figure("kernel", SECONDS, derive=lambda case: median_of(case.kernel_samples_s)),
    ] = None
    latency_s: Annotated[
        Positive | None,
        Figure(
            "latency",
            SECONDS,
            shown=_are_batched,
            note="On a card, time is that of calls in a queue, and latency that of a lone call.",
            derive=lambda case: median_of(case.latency_samples_s),
        ),
    ] = None
    bandwidth_gbs: Annotated[
        Positive | None,
        Figure(
            "bandwidth",
            "GB/s",
            is_standard=True,
            derive=lambda case: _billions_a_second(case.bytes_moved, case),
        ),
    ] = None
    gflops: Annotated[
        NotNegative | None,
        Figure(
            "arithmetic",
            "GFLOP/s",
            shown=lambda cases: _have_one_op(cases) and multiplies(cases[0].op),
            derive=lambda case: _billions_a_second(case.flops, case),
        ),
    ] = None
    ceiling_share: Annotated[Positive | None, Figure(_ceiling_heading, "", "{:.0%}".format)] = None
    elements_per_s: Annotated[
        Positive | None,
        Figure("results", "G/s", lambda rate: significant(rate / 1e9), shown=_have_one_op),
    ] = None
    error: Annotated[
        NotNegative | None,
        Figure(
            "error",
            spell=lambda error: f"{error:.1e}" if error else "0",
            shown=lambda cases: len({case.dtype for case in cases}) > 1,
            note="Error is relative to the f64 result. It is one op's error, and not a model's.",
            note_if_missing="It is missing where we cannot encode the type, or a result overflows.",
            combine=itemgetter(0),
            is_compared=True,
        ),
    ] = None
    bytes_moved: Annotated[
        Count,
        Figure(
            "moved",
            "MiB",
            format_mib,
            shown=lambda cases: {case.op for case in cases} in ({"expr"}, {"graph"}),
        ),
    ]
    planned_bytes: Annotated[Count, Figure("tensors", "MiB", format_mib)]
    host_peak_bytes: Annotated[
        Count | None, Figure("host peak", "MiB", format_mib, is_standard=True, combine=max)
    ] = None
    vram_peak_bytes: Annotated[
        Count | None,
        Figure("VRAM", "MiB", format_mib, is_standard=True, combine=lambda all: max(all) or None),
    ] = None

    # Figures without a column.
    count: Annotated[Length | None, _PLANNED] = None  # of its calls for one token of a model
    flops: Annotated[Annotated[int, Meta(ge=0)] | None, _PLANNED] = None
    input_bytes: Annotated[Count, _PLANNED]
    cache_bytes: Annotated[Length | None, _PLANNED] = None  # the device's last level
    fits_in_cache: Annotated[bool | None, _PLANNED] = None
    nominal_bandwidth_gbs: Annotated[Positive | None, _PLANNED] = None
    ceiling_gbs: Annotated[Positive | None, Figure()] = None  # from the copy that --ceiling adds
    form: Annotated[  # which way of copying won, in a ceiling
        str | None, Figure(combine=lambda forms: " or ".join(sorted({*forms})))
    ] = None
    busy_cores: Annotated[  # CPU time over wall time
        NotNegative | None, Figure(combine=statistics.median)
    ] = None
    breakdown: Annotated[list[KernelTime] | None, Figure(combine=_median_kernels)] = None
    shares: Annotated[  # with the cases that it is compared with
        Literal["tensors", "process"] | None, Figure(combine=itemgetter(-1))
    ] = None
    apart_because: Annotated[str | None, _PLANNED] = None  # why builds of ggml share no process
    replayed: Annotated[bool | None, Figure(combine=all)] = None  # each batch was a recorded graph
    weights_buffer: Annotated[str | None, _FIRST_ROUND] = None  # where ggml kept the weights
    host_peak_source: Annotated[str | None, _FIRST_ROUND] = None
    vram_source: Annotated[str | None, _FIRST_ROUND] = None
    context_bytes: Annotated[Count | None, _FIRST_ROUND] = None
    verified: Annotated[Literal["full", "sampled"] | None, _FIRST_ROUND] = None
    head: Annotated[list[HeadValue] | None, _FIRST_ROUND] = None

    def __post_init__(self) -> None:
        if any(card.l2_flushed for card in self.card_rounds):
            self.cache = "cold"

    @property
    def work(self) -> str:
        return work_key(self.op, self.shape, self.params)


FIGURES: dict[str, Figure] = {
    name: hint.__metadata__[-1]
    for name, hint in CaseRecord.__annotations__.items()
    if isinstance(getattr(hint, "__metadata__", [None])[-1], Figure)
}


def with_columns(cases: Cases) -> dict[str, Figure]:
    """The figures that a table of these cases shows."""

    def is_shown(name: str, figure: Figure) -> bool:
        is_known = any(getattr(case, name) is not None for case in cases)
        return figure.is_standard or (is_known and figure.shown(cases))

    return {name: each for name, each in FIGURES.items() if each.column and is_shown(name, each)}


def derive_figures(case: CaseRecord, missing_only: bool = False) -> None:
    for name, figure in FIGURES.items():
        if figure.derive and not (missing_only and getattr(case, name) is not None):
            setattr(case, name, figure.derive(case))
