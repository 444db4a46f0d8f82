"""The record of a conformance run. It is printed, not saved."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType


class Outcome(Struct, kw_only=True):
    op: str
    dtype: str
    case: int
    about: str
    backend: str
    build: str | None
    device: str
    status: Literal["passed", "unsupported", "wrong", "failed"]
    reason: str | None = None
    bound_used: float | None = None  # the largest share of its bound that a result took
    largest_error: float | UnsetType | None = UNSET  # saved reviews have it in the place of that
    command: str | None = None  # repeats a case that is wrong or failed
