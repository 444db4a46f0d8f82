"""From what was asked to a review that is ready to run. All that can be refused comes first."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggbench.cases.case import Case
from ggbench.cases.expand import ggml_builds
from ggbench.cases.options import GGML_LIB, ONLY_DTYPES, ONLY_OPS
from ggbench.cases.request import Request
from ggbench.cases.suites import read_suite
from ggbench.listener import Listener
from ggbench.measuring.conformance import targets
from ggbench.ops.catalog import CHECKED, trials
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError
from ggbench.ops.options import Given
from ggbench.planning.schedule import Schedule
from ggbench.records.settings import AXES
from ggbench.records.store import Store
from ggbench.review.builds import BuildCache
from ggbench.review.checkout import Checkout
from ggbench.review.measurement import ReviewMeasurement
from ggbench.review.record import Review, Side

RACE_S, NARROWED_RACE_S = 200, 30
_SAMPLES = 12
# A turn passes once the other side's threads rest, and their usual spinning is half of a round.
_SHORT_SPINS = {"GOMP_SPINCOUNT": "30000", "KMP_BLOCKTIME": "1"}


@dataclass(frozen=True)
class Question:
    """Everything that defines a review, except the two builds."""

    suite: str
    threshold: float
    given: Given
    command: str
    fails_if_inconclusive: bool = False

    def request(self, builds: dict[str, Path], listener: Listener) -> Request:
        """Make the request to time the builds. With no builds, this only checks the options."""
        for name in ("device", "threads"):
            AXES[name].option.value(self.given)
        usual = {
            "max_time": NARROWED_RACE_S if self.given.get("op") else RACE_S,
            "samples": _SAMPLES,
        }
        given = usual | {k: v for k, v in self.given.items() if v is not None and k != "dtype"}
        given |= {"backend": "ggml", GGML_LIB.name: builds or None}
        request = read_suite(self.suite, given, listener, self.command, self._dtypes)
        if any(case.settings.backend != "ggml" for case in request.cases):
            raise InputError(
                f"{self.suite} names a kernel file. A review races only ggml's builds."
            )
        # A repeated case would be compared with itself.
        distinct = {(case.work.key, repr(case.settings)): case for case in request.cases}
        cases = [*map(_resting_soon, distinct.values())]
        return replace(request, cases=cases, baseline={}, builds_only=True)

    def measurement(
        self, builds: "Builds", listener: Listener, store: Store | None
    ) -> ReviewMeasurement:
        request = self.request(builds.by_name, listener)
        place = {name: self.given.get(name) for name in ("device", "threads")}
        names = dict.fromkeys(ONLY_OPS.values(self.given)) or CHECKED
        checks = [*trials(request.method.seed, names, self._dtypes or tuple(DType))]
        base, change = builds.sides
        review = Review(
            base=base,
            change=change,
            cmake_arguments=list(builds.arguments),
            threshold=self.threshold,
            fails_if_inconclusive=self.fails_if_inconclusive,
            planned_checks=len(checks),
        )
        checked = [*targets(place | {GGML_LIB.name: builds.by_name}, listener)]
        return ReviewMeasurement(
            Schedule.of(request, listener), listener, store, review, checks, checked
        )

    @property
    def _dtypes(self) -> list[DType]:
        return ONLY_DTYPES.values(self.given)


def _resting_soon(case: Case) -> Case:
    assert case.entry
    spins = ((name, value) for name, value in _SHORT_SPINS.items() if name not in os.environ)
    return replace(case, entry=replace(case.entry, environment=(*case.entry.environment, *spins)))


@dataclass(frozen=True)
class Builds:
    """The two builds under review. Each list has the base first, and then the change."""

    sides: list[Side]
    folders: list[Path]
    arguments: Sequence[str] = ()

    @classmethod
    def given(cls, given: Given) -> "Builds":
        if len(entries := ggml_builds(given)) != 2:
            raise InputError(
                "a review needs two sides. Name a base revision, as in `ggbench review master`, or "
                "two builds: --ggml-lib old=DIR --ggml-lib new=DIR."
            )
        return cls(
            [Side(name=str(e.build)) for e in entries], [Path(e.arguments[0]) for e in entries]
        )

    @classmethod
    def from_git(
        cls,
        checkout: Checkout,
        revisions: Sequence[str],
        arguments: Sequence[str],
        cache: Path,
        listener: Listener,
    ) -> "Builds":
        base, change = revisions[0], revisions[1] if len(revisions) > 1 else None
        sources = [
            checkout.where_they_parted(base, change, "old"),
            checkout.working_tree("new") if change is None else checkout.at(change, "new"),
        ]
        if cache.resolve().is_relative_to(checkout.top):
            raise InputError(f"{cache} lies in the checkout. Choose a --build-cache outside it.")
        kept = BuildCache(cache, arguments, listener)
        listener.note(f"Builds are kept in {cache}")
        return cls([each.side for each in sources], [*map(kept.build, sources)], arguments)

    @property
    def by_name(self) -> dict[str, Path]:
        return {side.name: folder for side, folder in zip(self.sides, self.folders, strict=True)}
