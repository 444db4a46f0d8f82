"""The web page's picture of time, memory and error, with one panel for each op."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ggbench.records.pairing import peak_bytes
from ggbench.reports import colours, names
from ggbench.reports.changes import Change
from ggbench.reports.layout import MISSING
from ggbench.reports.names import Row
from ggbench.reports.tables import status_word
from ggbench.units import format_mib, significant, time_unit

_SMALLEST_ERROR_DIGITS = 9  # where the logarithmic bar of an error starts


@dataclass(frozen=True)
class Bar:
    text: str
    percent: float = 0  # of its column's width
    note: str = ""


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    bars: list[Bar]


@dataclass(frozen=True)
class Panel:
    op: str
    headings: list[str]
    sizes: dict[str, list[Line]]


def panels(rows: Sequence[Row], found: Sequence[Change]) -> list[Panel]:
    settings = names.varying_settings(rows) or ["dtype"]
    palette = dict(zip(rows, colours.of_rows(rows), strict=True))
    has_errors = any(row.case.error is not None for row in rows)
    headings = ["time", "memory", *(["error (log scale)"] if has_errors else [])]
    # A speed beside a bar has no room to say which of several baselines it means.
    one_baseline = len({change.baseline for change in found}) == 1
    change_of = {rows[change.comparison.case]: change for change in found if one_baseline}
    by_op: dict[str, dict[str, list[Row]]] = {}
    for row, (_, size) in zip(rows, names.work_parts(rows), strict=True):
        by_op.setdefault(names.TRAITS["op"](row), {}).setdefault(size, []).append(row)

    def line(row: Row, among: Sequence[Row]) -> Line:
        bars = [_time(row, among, change_of.get(row)), _memory(row, among), _error(row)]
        return Line(names.name(row, settings), palette[row], bars[: len(headings)])

    return [
        Panel(op, headings, {size: [line(row, own) for row in own] for size, own in sizes.items()})
        for op, sizes in by_op.items()
    ]


def _time(row: Row, among: Sequence[Row], change: Change | None) -> Bar:
    if (time_s := row.case.median_s) is None:
        return Bar(status_word(row.case))
    times = [each.case.median_s for each in among if each.case.median_s]
    unit, scale = time_unit(min(times))
    note = ""
    if change:
        is_clear = change.verdict in ("faster", "slower", "same")
        note = f"{significant(change.speed)}x{' as fast' if is_clear else ', unproven'}"
    text = f"{significant(time_s * scale)} {unit}{'?' if row.is_uneven else ''}"
    return Bar(text, 100 * time_s / max(times), note)


def _memory(row: Row, among: Sequence[Row]) -> Bar:
    if not (peak := peak_bytes(row.case)):
        return Bar(MISSING)
    return Bar(f"{format_mib(peak)} MiB", 100 * peak / max(peak_bytes(r.case) or 0 for r in among))


def _error(row: Row) -> Bar:
    if not (error := row.case.error):
        return Bar(MISSING if error is None else "0")
    share = 1 + math.log10(error) / _SMALLEST_ERROR_DIGITS
    return Bar(f"{error:.1e}", 100 * min(max(share, 0), 1))
