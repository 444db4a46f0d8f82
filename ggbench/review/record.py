"""What a review adds to its run: the two sides, and how their checks differ."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from ggbench.records.checks import Outcome

Shift: TypeAlias = Literal[
    "newly wrong", "newly failing", "newly unsupported", "newly supported", "mended", "shared fault"
]
NEW_FAULTS: tuple[Shift, ...] = "newly wrong", "newly failing"
FAILING: tuple[Shift, ...] = *NEW_FAULTS, "newly unsupported"
_FAULTS = "wrong", "failed"
_NOT_RUN = "unsupported", "too_large"


class Side(Struct, kw_only=True):
    name: str  # of its build
    revision: str | None = None  # as it was typed; None for the working tree, or a given build
    commit: str | None = None
    edited: bool = False  # beyond that commit
    is_merge_base: bool = False  # the revision has moved on since the change left it at that commit

    @property
    def title(self) -> str:
        if self.commit is None:
            return self.name
        if self.revision is None:
            return f"the working tree ({self.commit[:9]}{' with edits' if self.edited else ''})"
        if self.is_merge_base:
            return f"{self.commit[:9]} (where the change left {self.revision})"
        return (
            self.commit[:9]
            if self.commit.startswith(self.revision)
            else f"{self.revision} ({self.commit[:9]})"
        )


class CheckShift(Struct, kw_only=True):
    kind: Shift
    shape: str  # of the case's first input
    outcome: Outcome  # on the side that did not pass, and else on the new one


class Review(Struct, kw_only=True):
    base: Side
    change: Side
    cmake_arguments: list[str] = []
    threshold: Annotated[float, Meta(ge=0, le=1e6)]  # the slowdown that fails it, as a fraction
    fails_if_inconclusive: bool = False
    planned_checks: int
    finished_checks: int = 0
    passed_checks: int = 0  # on the new side
    shifts: list[CheckShift] = []


def shift(before: str, after: str) -> Shift | None:
    """Name the change between a case's status before and after, if there is one to report."""
    if after in _FAULTS:
        if before == after:
            return "shared fault"
        return "newly wrong" if after == "wrong" else "newly failing"
    if before in _FAULTS:
        return "mended"  # or refused, which is better than a wrong answer
    if (before in _NOT_RUN) == (after in _NOT_RUN):
        return None
    return "newly unsupported" if after in _NOT_RUN else "newly supported"
