"""What a model's run adds: its cases, counted up into tokens per second."""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

Whole: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]


class ModelFacts(Struct, kw_only=True):
    name: str
    architecture: str
    parameters: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    notes: list[str] = []


class EstimatePart(Struct, kw_only=True):
    name: str
    kind: str
    count: Annotated[int, Meta(ge=1, le=2**62)]  # of calls for one batch
    case: Whole | None  # an index into the cases; None if the run did not reach it
    seconds: float | None = None  # of all those calls


class Estimate(Struct, kw_only=True):
    dtype: str  # `file` is each tensor's own
    kv_dtype: str
    backend: str
    build: str | None
    device: str | None
    threads: int | None
    batch: Annotated[int, Meta(ge=1, le=2**62)]
    context: Whole
    tokens_per_s: float | None = None
    interval: tuple[float, float] | None = None
    weight_bytes: Whole
    read_bytes: Whole = 0  # of those, what one batch's products read
    kv_bytes: Whole
    free_bytes: Whole | None  # on the device; None too if the cache's size is unknown
    unaccounted: dict[str, Whole]  # the bytes of tensors that no op uses, by their name in a layer
    parts: list[EstimatePart]

    @property
    def fits(self) -> bool | None:
        return (
            None
            if self.free_bytes is None
            else self.weight_bytes + self.kv_bytes <= self.free_bytes
        )
