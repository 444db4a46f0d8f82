"""What a review is asked, and its two builds. Bad options are refused before those are built."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ggbench.backends.ggml.locate import find_library
from ggbench.cases.case import Case
from ggbench.cases.expand import ggml_builds
from ggbench.cases.options import GGML_LIB, ONLY_DTYPES, ONLY_OPS
from ggbench.cases.request import Request
from ggbench.cases.suites import read_suite
from ggbench.listener import Listener
from ggbench.ops.catalog import CHECKED
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError
from ggbench.ops.options import Given
from ggbench.records.settings import AXES
from ggbench.review.backend_ops import SHORT_SPINS
from ggbench.review.builds import BuildCache
from ggbench.review.checkout import Checkout
from ggbench.review.model_race import PROGRAMS, ModelChoice
from ggbench.review.names import require_plausible, spelled
from ggbench.review.record import Side
from ggbench.review.sources import Sources

RACE_S, NARROWED_RACE_S = 200, 30
_SAMPLES = 12


@dataclass(frozen=True)
class Question:
    """Everything that defines a review, except the two builds."""

    suite: str
    threshold: float
    given: Given
    command: str
    fails_if_inconclusive: bool = False
    whole_model: ModelChoice | None = None

    @cached_property
    def ops(self) -> list[str]:
        return [*dict.fromkeys(map(spelled, ONLY_OPS.values(self.given)))]

    @cached_property
    def dtypes(self) -> list[DType]:
        return ONLY_DTYPES.values(self.given)

    def request(self, builds: dict[str, Path], listener: Listener) -> Request:
        """Make the request to race our own ops. With no builds, this only checks the options."""
        for name in ("device", "threads"):
            AXES[name].option.value(self.given)
        usual = {"max_time": NARROWED_RACE_S if self.ops else RACE_S, "samples": _SAMPLES}
        given = usual | {k: v for k, v in self.given.items() if v is not None and k != "dtype"}
        given |= {"backend": "ggml", GGML_LIB.name: builds or None}
        given["op"] = self.ops if self.ops and {*self.ops} <= {*CHECKED} else None
        request = read_suite(self.suite, given, listener, self.command, self.dtypes)
        if any(case.settings.backend != "ggml" for case in request.cases):
            raise InputError(
                f"{self.suite} names a kernel file. A review races only ggml's builds."
            )
        wanted = (case for case in request.cases if not self.ops or case.work.op in self.ops)
        # A repeated case would be compared with itself.
        distinct = {(case.work.key, repr(case.settings)): case for case in wanted}
        cases = [*map(_resting_soon, distinct.values())]
        return replace(request, cases=cases, baseline={}, builds_only=True)


def _resting_soon(case: Case) -> Case:
    assert case.entry
    spins = ((name, value) for name, value in SHORT_SPINS.items() if name not in os.environ)
    return replace(case, entry=replace(case.entry, environment=(*case.entry.environment, *spins)))


@dataclass(frozen=True)
class Builds:
    """The two builds under review. Each list has the base first, and then the change."""

    sides: list[Side]
    libraries: list[Path]  # the libggml of each
    arguments: Sequence[str] = ()
    sources: Sequence[Sources] = ()  # finished builds have none

    @classmethod
    def given(cls, given: Given) -> "Builds":
        if len(entries := ggml_builds(given)) != 2:
            raise InputError(
                "a review needs two sides. Name a base revision, as in `ggbench review master`, or "
                "two builds: --ggml-lib old=DIR --ggml-lib new=DIR."
            )
        libraries = [Path(entry.arguments[0]) for entry in entries]
        return cls([Side(name=str(entry.build)) for entry in entries], libraries)

    @classmethod
    def from_git(
        cls,
        question: Question,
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
        require_plausible(question.ops, sources)
        if cache.resolve().is_relative_to(checkout.top):
            raise InputError(f"{cache} lies in the checkout. Choose a --build-cache outside it.")
        if question.whole_model and not all("include/llama.h" in each.files for each in sources):
            raise InputError(f"{checkout.top} is not llama.cpp, which --model needs. Leave it out.")
        kept = BuildCache(cache, arguments, listener, PROGRAMS if question.whole_model else ())
        listener.note(f"Builds are kept in {cache}")
        libraries = [find_library(kept.build(each)) for each in sources]
        return cls([each.side for each in sources], libraries, arguments, sources)

    @property
    def folders(self) -> list[Path]:
        return [library.parent for library in self.libraries]

    @property
    def by_name(self) -> dict[str, Path]:
        return {side.name: path for side, path in zip(self.sides, self.libraries, strict=True)}
