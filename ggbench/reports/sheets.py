"""Cases as CSV rows: in full, with the same columns whatever the ops, or as a summary."""

from collections.abc import Sequence
from itertools import chain, zip_longest

from ggbench.ops.work import spell_param
from ggbench.records.case import FIGURES
from ggbench.records.pairing import peak_bytes
from ggbench.records.run import Comparison
from ggbench.records.settings import AXES
from ggbench.reports import names
from ggbench.reports.changes import Change
from ggbench.reports.formats import Cell, Sheet
from ggbench.reports.names import Row
from ggbench.reports.tables import status_word
from ggbench.units import MIB

_RUN_COLUMNS = ["id", "label", "created", "complete", "processor"]
_CASE_COLUMNS = [
    *("case", "name", "op", "shape", "elements", "params"),
    *(*AXES, "device_name", "library_path"),
]
_RESULT_COLUMNS = [
    *("status", "reason", "rounds", "samples", "min_s", "max_s"),
    *(name for name, figure in FIGURES.items() if figure.combine is not list),
]
_SAMPLE_COLUMNS = ["round", "sample", "time_s", "kernel_s"]
_COMPARISON_COLUMNS = [
    *("baseline", "time_ratio", "interval_low", "interval_high", "verdict", "memory_ratio"),
]


def case_sheet(rows: Sequence[Row], comparisons: Sequence[Comparison]) -> Sheet:
    """One row for each case. A case with several baselines shows the first; JSON has them all."""
    first = {comparison.case: comparison for comparison in reversed(comparisons)}
    return Sheet(
        [*_RUN_COLUMNS, *_CASE_COLUMNS, *_RESULT_COLUMNS, *_COMPARISON_COLUMNS, "warnings"],
        [_cells(row, n) | _comparison_cells(first.get(n)) for n, row in enumerate(rows)],
    )


def summary_sheet(results: Sequence[tuple[Row, Change | None]]) -> Sheet:
    """The columns that a person wants, with units in their headings and figures as printed."""
    varying = names.varying_settings([row for row, _ in results])
    settings = [name for name in varying if name not in ("run", "dtype", "backend")]
    rows = [_summary_cells(row, change, settings) for row, change in results]
    return Sheet([*rows[0]] if rows else [], rows)


def _summary_cells(row: Row, change: Change | None, settings: Sequence[str]) -> dict[str, Cell]:
    run, case = row.run, row.case
    return {
        "run": run.label or run.id,
        "date (UTC)": f"{run.created:%Y-%m-%d %H:%M}",
        "op": names.TRAITS["op"](row),
        "size": names.size_name(case),
        "dtype": case.dtype,
        "backend": names.backend_name(case),
        **{name: case.spelled.get(name) for name in settings},
        "time (ms)": _rounded(case.median_s, 1e3),
        "bandwidth (GB/s)": _rounded(case.bandwidth_gbs),
        "peak memory (MiB)": _rounded(peak_bytes(case), 1 / MIB),
        "error": None if case.error is None else float(f"{case.error:.1e}"),
        "baseline": change.baseline if change else None,
        "speed (x baseline)": _rounded(change.speed) if change else None,
        "verdict": change.verdict if change else None if case.median_s else status_word(case),
    }


def _rounded(value: float | None, scale: float = 1) -> float | None:
    """Keep three digits, or as in a table all the digits before the point."""
    if value is None:
        return None
    return round(value * scale) if value * scale >= 100 else float(f"{value * scale:.3g}")


def sample_sheet(rows: Sequence[Row]) -> Sheet:
    """One row for each sample."""
    samples = []
    for number, row in enumerate(rows):
        cells, case = _cells(row, number), row.case
        identity = {name: cells[name] for name in _RUN_COLUMNS + _CASE_COLUMNS}
        for round_number, times in enumerate(case.samples_s):
            on_card = dict(enumerate(case.kernel_samples_s)).get(round_number, [])
            for sample, (time_s, kernel_s) in enumerate(zip_longest(times, on_card[: len(times)])):
                values = round_number, sample, time_s, kernel_s
                samples.append(identity | dict(zip(_SAMPLE_COLUMNS, values, strict=True)))
    return Sheet(_RUN_COLUMNS + _CASE_COLUMNS + _SAMPLE_COLUMNS, samples)


def _cells(row: Row, number: int) -> dict[str, Cell]:
    run, case = row.run, row.case
    samples = [*chain(*case.samples_s)]
    derived: dict[str, Cell] = {
        "id": run.id,
        "label": run.label,
        "created": run.created.isoformat(timespec="seconds"),
        "complete": run.complete,
        "processor": run.environment.processor,
        "warnings": " ".join(run.warnings),
        "case": number,
        "shape": "x".join(map(str, case.shape)),
        "params": " ".join(f"{k}={spell_param(case.op, k, v)}" for k, v in case.params.items()),
        "rounds": len(case.samples_s),
        "samples": len(samples),
        "min_s": min(samples, default=None),
        "max_s": max(samples, default=None),
        "breakdown": " ".join(f"{each.name}={each.share:.4f}" for each in case.breakdown or []),
        "head": " ".join(map(str, case.head or [])),
    }
    stored = (name for name in _CASE_COLUMNS + _RESULT_COLUMNS if name not in derived)
    return derived | {name: getattr(case, name) for name in stored}


def _comparison_cells(comparison: Comparison | None) -> dict[str, Cell]:
    if comparison is None:
        return dict.fromkeys(_COMPARISON_COLUMNS)
    low, high = comparison.interval or (None, None)
    ends = {"interval_low": low, "interval_high": high}
    return ends | {n: getattr(comparison, n) for n in _COMPARISON_COLUMNS if n not in ends}
