"""What a worker gives back from one round."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ggbench.records.case import CardRound


@dataclass(frozen=True)
class Result:
    """What a worker measured in one round. It is made only if the results were right."""

    readings: dict[str, Any]  # by the name of a figure in `records/case.py`; None if unknown
    settled: bool = True  # whether its threads came to rest between turns
    weakness: Literal["not finite", "wide bound"] | None = None  # why verifying said little
    started_processes: bool = False
    kept: dict[str, bytes] = field(default_factory=dict)  # for the next round's worker
    files: dict[str, str] = field(default_factory=dict)  # that a kernel file loaded, with hashes

    @property
    def samples_s(self) -> list[float]:
        return list(self.readings["samples_s"])

    @property
    def card(self) -> CardRound | None:
        return self.readings.get("card_rounds")
