"""What a worker gives back from one round."""

from dataclasses import dataclass, field
from typing import Literal

from ggbench.records.run import CardRound, HeadValue


@dataclass(frozen=True)
class Result:
    """One worker's verified measurements."""

    samples_s: list[float]
    calls_per_sample: int
    host_peak_bytes: int
    host_peak_source: str
    verified: Literal["full", "sampled"]
    head: list[HeadValue] | None
    settled: bool  # whether its threads came to rest between turns
    kernel_samples_s: list[float]
    card: CardRound | None
    form: str | None
    weakness: Literal["not finite", "wide bound"] | None  # why verifying said little
    busy_cores: float | None
    started_processes: bool
    kept: dict[str, bytes]  # for the next round's worker
    weights_buffer: str | None = None
    latency_samples_s: list[float] = field(default_factory=list)
    replayed: bool = False
    files: dict[str, str] = field(default_factory=dict)  # that a kernel file loaded, with hashes
