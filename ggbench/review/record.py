"""What a review adds to its run: the two sides, how their checks differ, and what it covers."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from ggbench.records.checks import Outcome

Shift: TypeAlias = Literal[
    "newly wrong", "newly failing", "newly unsupported", "newly supported", "mended", "shared fault"
]
NEW_FAULTS: tuple[Shift, ...] = "newly wrong", "newly failing"
FAILING: tuple[Shift, ...] = *NEW_FAULTS, "newly unsupported"
TREE_CASE = "case"  # the parameter that names a raced case of test-backend-ops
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
    shape: str  # of the case's first input; empty for a case of test-backend-ops
    outcome: Outcome  # on the side that did not pass, and else on the new one


class OpCounts(Struct, kw_only=True):
    """An op of ggml's test-backend-ops, and the counts of its cases."""

    op: str
    cases: int
    compared: int = 0  # with the base's results
    alone: int = 0  # run on each side by itself


class Gap(Struct, kw_only=True):
    """Changed code that nothing exercised."""

    names: list[str]  # of files or ops
    why: str  # with the option that would exercise it


class Coverage(Struct, kw_only=True):
    code_differs: bool  # in the builds' machine code
    reached: list[str]  # the ops that the changed code serves
    is_general: bool  # it may reach any other op too
    is_exercised: bool = False  # some of the changed code has run
    tested: list[OpCounts] = []
    shifts: list[CheckShift] = []  # that test-backend-ops found
    gaps: list[Gap] = []
    notes: list[str] = []  # of what was not compared, or not raced


class Review(Struct, kw_only=True):
    base: Side
    change: Side
    cmake_arguments: list[str] = []
    threshold: Annotated[float, Meta(ge=0, le=1e6)]  # the slowdown that fails it, as a fraction
    fails_if_inconclusive: bool = False
    planned_checks: int = 0
    finished_checks: int = 0
    passed_checks: int = 0  # on the new side
    shifts: list[CheckShift] = []
    coverage: Coverage | None = None

    @property
    def all_shifts(self) -> list[CheckShift]:
        return [*self.shifts, *(self.coverage.shifts if self.coverage else ())]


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
