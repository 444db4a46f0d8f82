"""What a model adds to its run. The run's own cases hold the times, and so the comparisons."""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

Whole: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]
Seconds: TypeAlias = Annotated[float, Meta(ge=1e-18, le=1e18)]
MODEL_OP = "model"  # the op of a case that is a whole batch of a model


class ModelFacts(Struct, kw_only=True):
    name: str
    architecture: str
    parameters: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    layers: Whole | None = None
    notes: list[str] = []


class DeviceMemory(Struct, kw_only=True):
    device: str
    weight_bytes: Whole
    kv_bytes: Whole
    compute_bytes: Whole
    free_bytes: Whole | None = None

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.compute_bytes


class Timing(Struct, kw_only=True):
    """One of llama-bench's tests. An estimate's time is the sum of each one's times its factor."""

    layers: Whole
    depth: Whole  # the tokens that were in the cache before
    factor: float
    samples_s: list[list[Seconds]]  # for one batch, in each round


class EstimatePart(Struct, kw_only=True):
    """A matrix that --ops raced. Runs that added up ops have one for each op."""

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
    case: Whole | None = None  # None in a run that added up ops
    tokens_per_s: Annotated[float, Meta(gt=0, le=1e30)] | None = None
    interval: tuple[float, float] | None = None
    scaled: bool = False  # whether some of the timings had fewer layers than the model
    attention_share: float | None = None  # of the time: what an empty cache would save
    file_bytes: Whole | None = None
    weight_bytes: Whole
    read_bytes: Whole = 0  # of the weights, what one token reads; 0 if that is unknown
    kv_bytes: Whole
    compute_bytes: Whole = 0
    free_bytes: Whole | None  # on the first device
    memory: list[DeviceMemory] = []
    split: str | None = None  # the arguments that keep a part off the cards
    timings: list[Timing] = []
    unaccounted: dict[str, Whole] = {}  # the bytes that a sum of ops left out, by tensor
    parts: list[EstimatePart] = []

    @property
    def named_cases(self) -> list[int]:
        indexes = [self.case, *(part.case for part in self.parts)]
        return [index for index in indexes if index is not None]

    @property
    def fits(self) -> bool | None:
        if self.memory:
            return all(each.total_bytes <= (each.free_bytes or 0) for each in self.memory)
        if self.free_bytes is None:
            return None
        return self.weight_bytes + self.kv_bytes <= self.free_bytes
