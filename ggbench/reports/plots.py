"""Pictures of cases. Importing this loads matplotlib."""

import io
import math
import statistics
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from ggbench.records import stats
from ggbench.records.case import CaseRecord
from ggbench.records.history import Series
from ggbench.records.pairing import peak_bytes
from ggbench.reports import colours, names
from ggbench.reports.changes import Change, speed_scale
from ggbench.reports.layout import printable
from ggbench.reports.names import Row
from ggbench.reports.sharing import without_homes
from ggbench.reports.tables import status_word
from ggbench.units import MIB, format_bytes, format_mib, significant, time_unit

Span: TypeAlias = tuple[float, float]
# By label, with their intervals and dtypes.
Rates: TypeAlias = Mapping[str, tuple[float | None, Span | None, str]]
_MIN_SWEEP_SIZES, _MOST_HISTORY_PANELS = 3, 24
_ROW_INCHES = 0.34
_STYLE: dict[Any, object] = {
    "text.parse_math": False,  # a label's dollar signs are text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "svg.hashsalt": "ggbench",  # the same data gives the same file
}


def results_picture(rows: Sequence[Row], kind: str, changes: Sequence[Change] = ()) -> bytes:
    """Plot one op as a sweep or as bars of time and memory, or several by ratio or bandwidth."""
    timed = [row for row in rows if row.case.status == "ok"]
    if len({names.op_name(row.case) for row in timed}) > 1:
        return _render(partial(_ratios, changes) if changes else _bandwidths, rows, kind)
    is_sweep = len({row.case.elements for row in timed}) >= _MIN_SWEEP_SIZES
    return _render(_sweep if is_sweep else _bars, timed if is_sweep else rows, kind)


def rates_picture(rates: Mapping[str, Rates], unit: str, title: str, kind: str) -> bytes:
    """A panel of bars for each heading."""

    def draw(figure: Figure) -> None:
        panels = figure.subplots(len(rates), squeeze=False)[:, 0]
        for axes, (heading, bars) in zip(panels, rates.items(), strict=True):
            edge = 1.3 * max(rate or 0 for rate, _, _ in bars.values()) or 1
            for y, (rate, interval, dtype) in enumerate(bars.values()):
                axes.barh(y, rate or 0, color=colours.of_dtype(dtype))
                if interval:
                    _interval_bar(axes, y, interval, (0, edge))
                text = f" {significant(rate)}" if rate else " not timed"
                axes.text(1, y, text, va="center", transform=axes.get_yaxis_transform())
            _label_rows(axes, list(bars))
            axes.set_xlim(0, edge)
            axes.set_title(heading, loc="left", fontsize="medium")
        panels[-1].set_xlabel(f"{unit}, with the 95% interval")

    return _picture(draw, sum(len(bars) + 2 for bars in rates.values()), _text(title, 100), kind)


def history_picture(
    series: Sequence[Series], latest: Sequence[Row], runs: Sequence[str], title: str, kind: str
) -> bytes:
    """A panel for each work, with a line for each case. `runs` has a name for every run."""
    settings = names.varying_settings(latest) or ["dtype"]
    by_work: dict[str, list[tuple[Series, str, str]]] = {}
    each = zip(series, latest, names.work_names(latest), colours.of_rows(latest), strict=True)
    for one, row, work, colour in each:
        heading = work or f"{names.op_name(row.case)} {names.size_name(row.case)}"
        by_work.setdefault(heading, []).append((one, names.name(row, settings), colour))
    shown = [*by_work.items()][:_MOST_HISTORY_PANELS]
    if len(shown) < len(by_work):
        title += f" (the first {len(shown)} of {len(by_work)} workloads)"
    columns = 1 if len(shown) <= 3 else 2
    rows = math.ceil(len(shown) / columns)

    def draw(figure: Figure) -> None:
        for number, (work, lines) in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, number)
            _times_by_run(axes, lines)
            axes.set_title(_text(work, 60), loc="left", fontsize="medium")
            axes.set_xlim(-0.5, len(runs) - 0.5)
            ticks = MaxNLocator(6 // columns, integer=True).tick_values(0, len(runs) - 1)
            places = sorted({int(tick) for tick in ticks if 0 <= tick < len(runs)})
            labels = ["\n".join(_text(part, 20) for part in runs[n].split("\n", 1)) for n in places]
            axes.set_xticks(places, labels, fontsize="small")
        figure.supxlabel(
            "A line is a level, and a ring marks the first run at a new one. "
            "A cross is a run on a busy machine.",
            fontsize="medium",
        )

    return _picture(draw, 7 * rows, _text(title, 100), kind)


def _times_by_run(axes: Axes, lines: Sequence[tuple[Series, str, str]]) -> None:
    times = [time_s for series, _, _ in lines for time_s in series.times_s.values()]
    unit, scale = time_unit(min(times, default=1e-3))
    for number, (series, label, colour) in enumerate(lines):
        heights = {run: time_s * scale for run, time_s in series.times_s.items()}
        idle, busy = (
            {r: heights[r] for r in heights if (r in series.busy_runs) == b} for b in (0, 1)
        )
        marker = "os^d"[number % 4]
        axes.plot(
            [*idle], [*idle.values()], marker, color=colour, markersize=3, label=_text(label, 30)
        )
        axes.plot([*busy], [*busy.values()], "x", color=colour)
        for level in series.levels:
            axes.hlines(level.median_s * scale, level.runs[0], level.runs[-1], colour, alpha=0.6)
        for first in (level.runs[0] for level in series.levels[1:]):
            axes.plot(first, heights[first], "o", color="black", fillstyle="none", markersize=11)
    axes.set_ylim(0, 1.15 * scale * max(times, default=1e-3))
    axes.set_ylabel(f"time ({unit})")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def samples_picture(rows: Sequence[Row], kind: str) -> bytes:
    return _render(_samples, [row for row in rows if row.case.status == "ok"], kind)


def _render(draw: Callable[[Figure, Sequence[Row]], None], rows: Sequence[Row], kind: str) -> bytes:
    return _picture(lambda figure: draw(figure, rows), len(rows), _title(rows), kind)


def _picture(draw: Callable[[Figure], None], rows: int, title: str, kind: str) -> bytes:
    # A glyph that the font lacks is drawn as a box, which needs no warning.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure, file = Figure((10, 1.7 + _ROW_INCHES * rows), layout="constrained"), io.BytesIO()
        draw(figure)
        figure.suptitle(title)
        figure.savefig(
            file, format=kind, dpi=110, metadata={"Date": None} if kind == "svg" else None
        )
    return file.getvalue()


def _text(text: str, width: int) -> str:
    return textwrap.fill(printable(without_homes(text)), width)


def _title(rows: Sequence[Row]) -> str:
    varying = names.varying(rows)
    shared = names.name(rows[0], [t for t in ("op", "shape", "dtype") if t not in varying])
    devices = " and ".join(dict.fromkeys(r.case.device_name for r in rows if r.case.device_name))
    label = rows[0].run.label if "run" not in varying else None
    return _text(", ".join(filter(None, [label, shared, devices])), 100)


def _name_rows(axes: Axes, rows: Sequence[Row]) -> None:
    settings = names.varying_settings(rows)
    pairs = zip(names.work_names(rows), rows, strict=True)
    labels = [f"{work} {names.name(row, settings)}".strip() for work, row in pairs]
    _label_rows(axes, labels if all(labels) else names.case_names(rows))


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), [_text(label, 50) for label in labels])
    axes.set_ylim(len(labels) - 0.4, -0.6)


def _ratios(changes: Sequence[Change], figure: Figure, rows: Sequence[Row]) -> None:
    figure.set_size_inches(10, 2 + _ROW_INCHES * len(changes))
    axes, palette, dots = figure.subplots(), colours.of_contrasts(rows, changes), {}
    low, high, ticks = speed_scale(changes)
    for y, change in enumerate(changes):
        colour = palette[change.contrast]
        _interval_bar(axes, y, change.bar(low, high), (low, high), colour)
        (dots[_text(change.contrast, 40)],) = axes.plot(change.speed, y, "o", color=colour)
        text = f" {significant(change.speed)}x, {change.verdict}"
        axes.text(1, y, text, va="center", transform=axes.get_yaxis_transform())
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="grey", linewidth=1)
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("speed against the baseline, with its 95% interval; right is faster")
    _label_rows(axes, [change.shared or change.contrast for change in changes])
    figure.legend(dots.values(), dots, loc="outside lower center", ncols=3, frameon=False)


def _interval_bar(axes: Axes, y: int, ends: Span, edges: Span, colour: str = "black") -> None:
    """Draw an interval. An end at or beyond an edge of the axis becomes an arrow there."""
    axes.hlines(y, max(ends[0], edges[0]), min(ends[1], edges[1]), color=colour, linewidth=2)
    if ends[0] <= edges[0]:
        axes.plot(edges[0], y, "<", color=colour, clip_on=False)
    if ends[1] >= edges[1]:
        axes.plot(edges[1], y, ">", color=colour, clip_on=False)


def _time_interval(case: CaseRecord) -> Span:
    """The interval of a case's time, widened to hold the median. One round leaves it unbounded."""
    low, high = stats.time_interval(case.samples_s) or (0, math.inf)
    return min(low, case.median_s or low), max(high, case.median_s or high)


def _bandwidth_interval(case: CaseRecord) -> Span:
    shortest_s, longest_s = _time_interval(case)
    gigabytes = case.bytes_moved / 1e9
    return gigabytes / longest_s, gigabytes / shortest_s if shortest_s else math.inf


def _edge(values: Sequence[float], intervals: Sequence[Span]) -> float:
    """The upper end of an axis that starts at 0.

    An interval that would dwarf the values, as after few rounds, is ignored.
    """
    largest = max(values, default=1)
    return 1.15 * max([largest, *(high for _, high in intervals if high <= 2 * largest)])


def _measured_bars(
    axes: Axes, rows: Sequence[Row], figures: Mapping[Row, tuple[float, Span, str]]
) -> None:
    """Draw a bar for each row. `figures` has the value, interval and label of each timed row."""
    edge = _edge([each[0] for each in figures.values()], [each[1] for each in figures.values()])
    for y, (row, colour) in enumerate(zip(rows, colours.of_rows(rows), strict=True)):
        if row not in figures:
            _annotate(axes, 0, y, status_word(row.case))
            continue
        value, interval, label = figures[row]
        axes.barh(y, value, color=colour)
        _interval_bar(axes, y, interval, (0, edge))
        _annotate(axes, min(interval[1], edge), y, label)
    axes.set_xlim(0, edge)
    _name_rows(axes, rows)


def _bandwidths(figure: Figure, rows: Sequence[Row]) -> None:
    """Plot the bandwidths of different ops, whose times would not fit one axis."""
    axes, figures = figure.subplots(), {}
    for row in rows:
        if rate := row.case.bandwidth_gbs:
            cached = " (in cache)" if row.case.fits_in_cache else ""
            figures[row] = rate, _bandwidth_interval(row.case), significant(rate) + cached
    _measured_bars(axes, rows, figures)
    axes.set_xlabel("bandwidth (GB/s); the line is its 95% interval")
    axes.grid(axis="x", alpha=0.3)


def _bars(figure: Figure, rows: Sequence[Row]) -> None:
    time_axes, memory_axes = figure.subplots(1, 2, sharey=True)
    times = [row.case.median_s for row in rows if row.case.median_s] or [1e-3]
    unit, scale = time_unit(min(times))
    figures = {}
    for y, (row, colour) in enumerate(zip(rows, colours.of_rows(rows), strict=True)):
        if (case := row.case).median_s is None:
            continue
        time, (low, high) = case.median_s * scale, _time_interval(case)
        figures[row] = time, (low * scale, high * scale), significant(time)
        peak = peak_bytes(case) or 0
        memory_axes.barh(y, peak / MIB, color=colour)
        memory_axes.vlines(case.planned_bytes / MIB, y - 0.4, y + 0.4, color="black")
        _annotate(memory_axes, max(peak, case.planned_bytes) / MIB, y, format_mib(peak))
    _measured_bars(time_axes, rows, figures)
    time_axes.set_xlabel(f"median time ({unit}); the line is its 95% interval")
    memory_axes.set_xlabel("peak memory (MiB); the line is the tensors' size")
    memory_axes.margins(x=0.14)
    for axes in (time_axes, memory_axes):
        axes.grid(axis="x", alpha=0.3)


def _annotate(axes: Axes, x: float, y: int, text: str) -> None:
    axes.annotate(text, (x, y), xytext=(6, 0), textcoords="offset points", va="center")


def _sweep(figure: Figure, rows: Sequence[Row]) -> None:
    figure.set_size_inches(10, 5.5)
    axes = figure.subplots()
    traits = [trait for trait in names.varying(rows) if trait != "shape"] or ["dtype", "backend"]
    series: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.case.elements):
        series.setdefault(names.name(row, traits), []).append(row)
    families = list(dict.fromkeys(names.name(r, [t for t in traits if t != "dtype"]) for r in rows))
    palette, lines = dict(zip(rows, colours.of_rows(rows), strict=True)), []
    rates = [max(row.case.bandwidth_gbs or 0, row.case.ceiling_gbs or 0) for row in rows]
    top = _edge(rates, [_bandwidth_interval(row.case) for row in rows])
    for members in series.values():
        family = families.index(names.name(members[0], [t for t in traits if t != "dtype"]))
        style, colour = ("o-", "s--", "^-.", "d:")[family % 4], palette[members[0]]
        points = [(row.case.planned_bytes, row.case.bandwidth_gbs) for row in members]
        lines += axes.plot(*zip(*points, strict=True), style, color=colour, markersize=4)
        for case in (row.case for row in members):
            low, high = _bandwidth_interval(case)
            axes.vlines(case.planned_bytes, low, min(high, top), colour, alpha=0.5)
    labels = [_text(name, 30) for name in series]
    first = next(iter(series.values()))
    if copies := [(r.case.planned_bytes, r.case.ceiling_gbs) for r in first if r.case.ceiling_gbs]:
        lines += axes.plot(*zip(*copies, strict=True), ":", color="black")
        labels.append("copy ceiling")
    axes.set_xscale("log", base=2)
    axes.set_ylim(0, top)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(int(size))))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="working set", ylabel="bandwidth (GB/s), with its 95% interval")
    axes.grid(alpha=0.3)
    _mark_caches(axes, rows)
    figure.legend(lines, labels, loc="outside right center")


def _mark_caches(axes: Axes, rows: Sequence[Row]) -> None:
    caches: dict[str, int] = {}
    for row in rows:
        if row.case.device == "cpu":
            caches |= {
                f"L{c.level}": c.size_bytes * c.instances for c in row.run.environment.caches
            }
        elif row.case.cache_bytes:
            caches["card's L2"] = row.case.cache_bytes
    low, high = axes.get_xlim()
    for name, size in caches.items():
        if low <= size <= high:
            axes.axvline(size, color="grey", linewidth=1)
            text = f" {name} {format_bytes(size)}"
            axes.text(
                size,
                1,
                text,
                color="dimgrey",
                va="bottom",
                ha="center",
                transform=axes.get_xaxis_transform(),
            )


def _samples(figure: Figure, rows: Sequence[Row]) -> None:
    axes = figure.subplots()
    for y, (row, colour) in enumerate(zip(rows, colours.of_rows(rows), strict=True)):
        rounds = row.case.samples_s
        median_s = statistics.median(sample for samples in rounds for sample in samples)
        for number, samples in enumerate(rounds):
            height = y + 0.7 * ((number + 0.5) / len(rounds) - 0.5)
            shares = [100 * sample / median_s for sample in samples]
            axes.plot(shares, [height] * len(shares), ".", color=colour, alpha=0.6)
    axes.axvline(100, color="grey", linewidth=1)
    _name_rows(axes, rows)
    axes.set_xlabel("each sample, in % of its case's median; one line of dots for each round")
