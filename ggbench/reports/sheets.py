"""Cases as CSV rows. The columns are the same whatever the ops."""

from collections.abc import Sequence
from itertools import zip_longest

from ggbench.ops.work import spell_param
from ggbench.records.run import Comparison
from ggbench.records.settings import AXES
from ggbench.reports.formats import Cell, Sheet
from ggbench.reports.names import Row

_RUN_COLUMNS = ["id", "label", "created", "complete", "processor"]
_IDENTITY_COLUMNS = [
    *("case", "op", "dtype", "shape", "elements", "params", "backend", "device", "device_name"),
    *("threads", "inplace", "fusion", "build", "library_path"),
]
_FIGURE_COLUMNS = [
    *("status", "reason", "rounds", "samples", "median_s", "spread", "min_s", "max_s"),
    *("bytes_moved", "bandwidth_gbs", "fits_in_cache", "input_bytes", "planned_bytes"),
    *("host_peak_bytes", "vram_peak_bytes", "verified", "head"),
    *("kernel_median_s", "vram_source", "context_bytes", "elements_per_s"),
    *("ceiling_gbs", "ceiling_share", "nominal_bandwidth_gbs"),
]
_SAMPLE_COLUMNS = ["round", "sample", "time_s", "kernel_s"]
_COMPARISON_COLUMNS = [
    *("baseline", "time_ratio", "interval_low", "interval_high", "verdict", "memory_ratio"),
]
# Columns are only ever added at the end, so that none changes its place.
_LATER_SETTINGS = [name for name in AXES if name not in _IDENTITY_COLUMNS]
_LATER_COLUMNS = [
    *dict.fromkeys(
        (
            *("flops", "busy_cores", "name", "warnings", "cache", "repack"),
            *("weights_buffer", "bits_per_weight", "gflops", "count", "latency_s", "replayed"),
            *_LATER_SETTINGS,
        )
    )
]


def case_sheet(rows: Sequence[Row], comparisons: Sequence[Comparison]) -> Sheet:
    """One row per case. A case with several baselines shows the first; JSON has them all."""
    first = {comparison.case: comparison for comparison in reversed(comparisons)}
    return Sheet(
        _RUN_COLUMNS + _IDENTITY_COLUMNS + _FIGURE_COLUMNS + _COMPARISON_COLUMNS + _LATER_COLUMNS,
        [_cells(row, n) | _comparison_cells(first.get(n)) for n, row in enumerate(rows)],
    )


def sample_sheet(rows: Sequence[Row]) -> Sheet:
    """One row per sample."""
    samples = []
    for number, row in enumerate(rows):
        cells, case = _cells(row, number), row.case
        identity = {
            name: cells[name] for name in _RUN_COLUMNS + _IDENTITY_COLUMNS + _LATER_SETTINGS
        }
        for round_number, times in enumerate(case.samples_s):
            on_card = dict(enumerate(case.kernel_samples_s)).get(round_number, [])
            for sample, (time_s, kernel_s) in enumerate(zip_longest(times, on_card[: len(times)])):
                figures = zip(
                    _SAMPLE_COLUMNS, (round_number, sample, time_s, kernel_s), strict=True
                )
                samples.append(identity | dict(figures))
    return Sheet(_RUN_COLUMNS + _IDENTITY_COLUMNS + _SAMPLE_COLUMNS + _LATER_SETTINGS, samples)


def _cells(row: Row, number: int) -> dict[str, Cell]:
    run, case = row.run, row.case
    samples = [sample for one in case.samples_s for sample in one]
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
        "head": " ".join(map(str, case.head or [])),
    }
    stored = _IDENTITY_COLUMNS + _FIGURE_COLUMNS + _LATER_COLUMNS
    return derived | {name: getattr(case, name) for name in stored if name not in derived}


def _comparison_cells(comparison: Comparison | None) -> dict[str, Cell]:
    if comparison is None:
        return dict.fromkeys(_COMPARISON_COLUMNS)
    low, high = comparison.interval or (None, None)
    return {
        "baseline": comparison.baseline,
        "time_ratio": comparison.time_ratio,
        "interval_low": low,
        "interval_high": high,
        "verdict": comparison.verdict,
        "memory_ratio": comparison.memory_ratio,
    }
