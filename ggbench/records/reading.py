"""Reads one run file, trusting nothing in it."""

import json
import math
import statistics
from itertools import chain
from pathlib import Path

import msgspec

from ggbench.ops.errors import InputError
from ggbench.records.run import SCHEMA, CaseRecord, Run

MAX_FILE_BYTES = 512 << 20


class _Header(msgspec.Struct):
    schema: int


def read_run(path: Path) -> Run:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 512 MiB, too large for a run. Name another file.")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # PowerShell's > writes UTF-16
        schema = msgspec.json.decode(text, type=_Header).schema
        if schema > SCHEMA:
            raise InputError(
                f"{path} has schema {schema}, and this ggbench reads up to {SCHEMA}. "
                "Upgrade ggbench to open it."
            )
        run = msgspec.json.decode(text, type=Run)
        _check(run)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = error if data.strip() else "it is empty"
        raise InputError(
            f"{path} is not a valid run: {cause}. Restore it from a copy, or remove it."
        ) from error
    return run


def _check(run: Run) -> None:
    """What the types cannot say: that the fields agree with each other."""
    for name, cases in (("cases", run.cases), ("ceilings", run.ceilings)):
        for number, case in enumerate(cases):
            if field := _disagreeing_field(case):
                raise _disagreement(f"{name}[{number}].{field}")
    for number, comparison in enumerate(run.comparisons):
        for field in ("baseline", "case"):
            if getattr(comparison, field) >= len(run.cases):
                raise _disagreement(f"comparisons[{number}].{field}")


def _disagreeing_field(case: CaseRecord) -> str | None:
    if case.elements != math.prod(case.shape):
        return "elements"
    if (case.status == "ok") != bool(case.samples_s):
        return "samples_s"
    if len(case.heats) != len(case.samples_s):
        return "heats"
    median_s = statistics.median(chain(*case.samples_s)) if case.samples_s else 0
    if not math.isclose(case.median_s or 0, median_s, rel_tol=1e-6):
        return "median_s"
    bandwidth_gbs = case.bytes_moved / median_s / 1e9 if median_s else 0
    return (
        None
        if math.isclose(case.bandwidth_gbs or 0, bandwidth_gbs, rel_tol=1e-6)
        else "bandwidth_gbs"
    )


def _disagreement(field: str) -> msgspec.DecodeError:
    return msgspec.DecodeError(f"`$.{field}` disagrees with the fields that it comes from")
