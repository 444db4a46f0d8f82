"""Reads one file of runs, trusting nothing in it."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from ggbench.ops.errors import InputError
from ggbench.records.case import CaseRecord, derive_figures, median_of
from ggbench.records.pairing import compare_in_run, unconfirmed
from ggbench.records.run import SCHEMA, Run

MAX_FILE_BYTES = 512 << 20


class _Header(msgspec.Struct):
    """The fields that tell apart a run, an export of runs, and other commands' JSON."""

    schema: int
    id: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    runs: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    cases: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _Export(msgspec.Struct):
    runs: Annotated[list[Run], msgspec.Meta(min_length=1)]


def read_run(path: Path, warn: Callable[[str], None] = warnings.warn) -> Run:
    return only_run(read_runs(path, warn), str(path))


def only_run(runs: Sequence[Run], name: str) -> Run:
    if len(runs) > 1:
        raise InputError(
            f"{name} holds {len(runs)} runs, and this takes one. Put it in the folder of saved "
            f"runs, and name one by its id, such as {runs[0].id}."
        )
    return runs[0]


def read_runs(path: Path, warn: Callable[[str], None] = warnings.warn) -> list[Run]:
    """A saved run, or the runs that `export --json` wrote."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 512 MiB, too large for a run. Name another file.")
        data = path.read_bytes()
        runs = _decode(data.decode(json.detect_encoding(data)), path)  # PowerShell writes UTF-16
        for run in runs:
            _check(run)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = error if data.strip() else "it is empty"
        raise InputError(
            f"{path} is not a valid run: {cause}. If it was one, restore it from a copy."
        ) from error
    for run in runs:
        if stale := _rederive(run):
            warn(
                f"{path} was edited: `$.{stale[0]}` disagrees with the shape and samples. "
                "The figures shown are derived from those again."
            )
    return runs


def _decode(text: str, path: Path) -> list[Run]:
    header = msgspec.json.decode(text, type=_Header)
    if header.schema > SCHEMA:
        raise InputError(
            f"{path} has schema {header.schema}, and this ggbench reads up to {SCHEMA}. "
            "Upgrade ggbench to open it."
        )
    if header.id:
        return [msgspec.json.decode(text, type=Run)]
    if header.runs and not header.cases:
        return msgspec.json.decode(text, type=_Export).runs
    raise InputError(
        f"{path} holds no whole run, like the JSON of `compare`, `check` or `export --samples`. "
        "Name a saved run, or a file from `export --json`."
    )


def _check(run: Run) -> None:
    """Check the rules of a saved run that its types cannot express."""
    for place, case in _places(run):
        if (case.status == "ok") != bool(case.samples_s):
            raise msgspec.DecodeError(f"`$.{place}.samples_s` does not fit status {case.status!r}")
    for number, comparison in enumerate(run.comparisons):
        for field in ("baseline", "case"):
            if getattr(comparison, field) >= len(run.cases):
                raise msgspec.DecodeError(f"`$.comparisons[{number}].{field}` names no case")
    if any(index >= len(run.cases) for index in run.cases_that_a_job_names):
        raise msgspec.DecodeError(f"its {run.job} names a case that it does not have")


def _rederive(run: Run) -> list[str]:
    """Mend the figures that no longer follow from the samples, and name them. Add newer ones."""
    stale = []
    for place, case in _places(run):
        elements = math.prod(case.shape)
        median_s = median_of(case.samples_s)
        afresh = {"elements": elements, "median_s": median_s}
        afresh["bandwidth_gbs"] = case.bytes_moved / median_s / 1e9 if median_s else None
        edited = [
            f"{place}.{field}"
            for field, value in afresh.items()
            if not math.isclose(value or 0, getattr(case, field) or 0, rel_tol=1e-9)
        ]
        case.elements = elements
        derive_figures(case, missing_only=not edited)
        stale += edited
        if len(case.heats) != len(case.samples_s):
            stale.append(f"{place}.heats")
            case.heats = list(range(len(case.samples_s)))
    if stale:
        run.comparisons = [
            unconfirmed(again) if c.unconfirmed else again
            for c in run.comparisons
            if (
                again := compare_in_run(
                    run.cases, (c.baseline, c.case), c.paired, c.heats, c.error_rate
                )
            )
        ]
    return stale


def _places(run: Run) -> Iterator[tuple[str, CaseRecord]]:
    for name, cases in (("cases", run.cases), ("ceilings", run.ceilings)):
        yield from ((f"{name}[{number}]", case) for number, case in enumerate(cases))
