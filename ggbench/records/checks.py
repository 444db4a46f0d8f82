"""The record of a conformance run. It is printed, not saved."""

from typing import Literal

from msgspec import Struct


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
    largest_error: float | None = None  # absolute up to a magnitude of 1, and relative above
    command: str | None = None  # repeats a case that is wrong or failed
