"""The table of cases, and the notes under it."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from ggbench.ops.work import has_weights
from ggbench.records.case import SECONDS, CaseRecord, Figure, with_columns
from ggbench.records.settings import AXES
from ggbench.reports import names
from ggbench.reports.layout import MISSING, Block, Column, Heading, Table
from ggbench.reports.names import Row
from ggbench.units import format_mib, plural, time_unit

UNEVEN_NOTE = (
    "? These times cannot be trusted: they were so uneven that their medians disagree with "
    "the comparison. Go by the comparison, which pairs times that were taken together."
)
_MAX_SECTIONS = 2
_LAUNCH_SHOWS_BELOW_S = 200e-6
Field = tuple[Column, Callable[[Row], str]]
_MARKS: dict[str, tuple[str, Callable[[Row], bool]]] = {  # by figure; `notes` explains them
    "median_s": ("?", lambda row: row.is_uneven),
    "bandwidth_gbs": ("*", lambda row: _is_cached(row.case)),
}
_OTHER_SETTINGS = [name for name in AXES if name not in ("dtype", "backend", "build")]


def case_tables(rows: Sequence[Row]) -> list[Block]:
    """A table for each op with its parameters; or one for all, if there are many."""
    sections: dict[str, list[Row]] = {}
    for row in rows:
        sections.setdefault(names.TRAITS["op"](row), []).append(row)
    blocks: list[Block] = []
    for section in [rows] if len(sections) > _MAX_SECTIONS else sections.values():
        keys = _identity(section)
        fields = keys + _figures(section)
        cells = [[cell(row) for _, cell in fields] for row in section]
        blocks += [
            Heading(title(section)),
            Table([column for column, _ in fields], cells, len(keys)),
        ]
    return blocks


def status_word(case: CaseRecord) -> str:
    return case.status.replace("_", " ")


def marked(text: str, mark: str, is_marked: bool, any_marked: bool) -> str:
    """Append the mark, or a space that keeps the digits aligned with marked cells."""
    if is_marked:
        return text + mark
    return f"{text} " if any_marked else text


def _distinct(rows: Sequence[Row], value: Callable[[CaseRecord], object]) -> list[object]:
    return list(dict.fromkeys(value(row.case) for row in rows if value(row.case) is not None))


def title(rows: Sequence[Row]) -> str:
    """What the rows share."""
    case, ops = rows[0].case, {names.TRAITS["op"](row) for row in rows}
    parts = [
        ops.pop() if len(ops) == 1 else plural(len({row.case.work for row in rows}), "workload")
    ]
    if len(_distinct(rows, names.shape_name)) == 1:
        shape = names.shape_name(case)
        parts[0] += f" of {plural(case.elements, 'element')}"
        parts[0] += "" if shape == str(case.elements) else f" ({shape})"
    if ops:  # no table of several ops has a column for what they share
        each = ({*map(names.TRAITS[trait], rows)} for trait in ("dtype", "backend"))
        parts += [shared.pop() for shared in each if len(shared) == 1]
    for name in (name for name in _OTHER_SETTINGS if name != "device"):
        values, option = _distinct(rows, attrgetter(name)), AXES[name].option
        if len(values) == 1 and values != option.values({}):
            parts.append(AXES[name].phrase(values[0]))
    parts.append(" and ".join(map(str, _distinct(rows, lambda case: case.device_name))))
    return ", ".join(filter(None, parts))


def _identity(rows: Sequence[Row]) -> list[Field]:
    """The columns that name a row: dtype, backend, and any other setting that differs."""

    def differs(value: Callable[[CaseRecord], object]) -> bool:
        return len(_distinct(rows, value)) > 1

    several = len({names.TRAITS["op"](row) for row in rows}) > 1
    works = dict(zip(rows, names.work_names(rows), strict=True))
    flat = all(row.case.shape[0] == row.case.elements for row in rows)
    size: Field = Column("elements", numeric=True), lambda row: f"{row.case.elements:,}"
    shape: Field = Column("shape"), names.TRAITS["shape"]
    candidates: list[tuple[bool, Field]] = [
        (several, (Column("work"), works.__getitem__)),
        (not several and differs(attrgetter("elements")), size),
        (not several and differs(names.shape_name) and not flat, shape),
        (any(row.run_name for row in rows), (Column("run"), names.TRAITS["run"])),
        (not several or differs(attrgetter("dtype")), (Column("dtype"), names.TRAITS["dtype"])),
        (not several or differs(names.backend_name), (Column("backend"), names.TRAITS["backend"])),
        *((differs(attrgetter(name)), _setting(name, rows)) for name in _OTHER_SETTINGS),
    ]
    return [field for shown, field in candidates if shown]


def _setting(name: str, rows: Sequence[Row]) -> Field:
    numeric = any(type(getattr(row.case, name)) is int for row in rows)
    return Column(name, numeric=numeric), lambda row: row.case.spelled.get(name, MISSING)


def _figures(rows: Sequence[Row]) -> list[Field]:
    cases = [row.case for row in rows]
    if any(case.status == "planned" for case in cases):
        sizes = {"inputs": "input_bytes", "tensors": "planned_bytes", "moved": "bytes_moved"}
        planned = {name: Figure(column, "MiB", format_mib) for column, name in sizes.items()}
        status: Field = Column("status"), lambda row: status_word(row.case)
        return [*(_figure(name, figure, rows) for name, figure in planned.items()), status]
    return [_figure(name, figure, rows) for name, figure in with_columns(cases).items()]


def _figure(name: str, figure: Figure, rows: Sequence[Row]) -> Field:
    cases, unit, scale = [row.case for row in rows], figure.unit, 1.0
    if unit == SECONDS:
        unit, scale = time_unit(min((c.median_s for c in cases if c.median_s), default=1e-3))
    mark, is_marked = _MARKS.get(name, ("", lambda row: False))
    any_marked = any(map(is_marked, rows))

    def cell(row: Row) -> str:
        if (value := getattr(row.case, name)) is not None:
            text = figure.spell(value * scale)
        else:
            text = status_word(row.case) if name == "median_s" else MISSING
        return marked(text, mark, is_marked(row), any_marked)

    return Column(figure.heading(cases), unit, numeric=True), cell


def _is_cached(case: CaseRecord) -> bool:
    return bool(case.fits_in_cache) and case.status == "ok"


def trouble_notes(troubled: Sequence[Row], among: Sequence[Row]) -> list[str]:
    troubles: dict[str, list[str]] = {}
    for name, row in zip(names.case_names(among), among, strict=True):
        if row in troubled:
            troubles.setdefault(f"{status_word(row.case)}: {row.case.reason}", []).append(name)
    subjects = (
        ", ".join(w) if len(w) <= 3 else f"{w[0]} and {len(w) - 1} more" for w in troubles.values()
    )
    return [f"{subject} - {trouble}" for subject, trouble in zip(subjects, troubles, strict=True)]


def notes(rows: Sequence[Row], shown: Sequence[Row]) -> list[str]:
    """Write notes on the figures in the table of the `shown` rows, and on any row's trouble."""
    lines = [UNEVEN_NOTE] if any(row.is_uneven for row in shown) else []
    if any(_is_cached(row.case) for row in shown):
        lines.append("* The tensors fit in the last-level cache: this is not memory's bandwidth.")
    if any(_is_cached(row.case) and has_weights(row.case.op) for row in shown):
        lines.append("A model reads each matrix from memory, once a token. Use --cache cold.")
    cases = [row.case for row in shown]
    for name, figure in with_columns(cases).items():
        lines += figure.notes(name, cases)
    lines += _repacking_notes([row.case for row in shown])
    lines += _card_notes([row.case for row in shown if row.case.vram_source])
    lines += _queue_notes([row.case for row in shown if row.case.latency_s])
    lines += trouble_notes([row for row in rows if row.case.reason], rows)
    for name, row in zip(names.case_names(rows), rows, strict=True):
        if (case := row.case).breakdown:
            shares = ", ".join(f"{each.name} {each.share:.0%}" for each in case.breakdown)
            lines.append(f"Kernels of {name}: {shares}.")
        elif row.run.settings.breakdown and case.status == "ok":
            lines.append(f"{name} runs as one call, so it has no breakdown.")
        if case.head:
            values = (value if isinstance(value, str) else f"{value:.7g}" for value in case.head)
            lines.append(f"First results of {name}: {' '.join(values)}")
    return lines


def _repacking_notes(cases: Sequence[CaseRecord]) -> list[str]:
    dtypes: dict[tuple[str, str], dict[str, None]] = {}
    for case in cases:
        if case.device == "cpu" and case.weights_buffer not in (None, "CPU"):
            dtypes.setdefault((names.backend_name(case), str(case.weights_buffer)), {})[
                case.dtype
            ] = None
    advice = "" if any(case.repack is False for case in cases) else " --repack off stops that."
    return [
        f"{backend} repacks {', '.join(repacked)} into {buffer}, as in llama.cpp.{advice}"
        for (backend, buffer), repacked in dtypes.items()
    ]


def _queue_notes(cases: Sequence[CaseRecord]) -> list[str]:
    short = (case for case in cases if (case.latency_s or 0) < _LAUNCH_SHOWS_BELOW_S)
    queued = (case for case in short if max(case.calls_per_sample, default=1) > 1)
    if not (unrecorded := dict.fromkeys(names.backend_name(c) for c in queued if not c.replayed)):
        return []
    return [
        f"The calls of {' and '.join(unrecorded)} could not be recorded as a graph, so their time "
        "may be that of launching them."
    ]


def _card_notes(cases: Sequence[CaseRecord]) -> list[str]:
    blind = {str(case.vram_source) for case in cases if case.vram_peak_bytes is None}
    notes = [f"VRAM is unknown where {source} showed no change." for source in sorted(blind)]
    if not (cases := [case for case in cases if case.vram_peak_bytes is not None]):
        return notes
    note = f"VRAM is from {' and '.join(sorted({str(case.vram_source) for case in cases}))}"
    if contexts := sorted(case.context_bytes for case in cases if case.context_bytes):
        extent = " to ".join(dict.fromkeys(map(format_mib, (contexts[0], contexts[-1]))))
        note += f", without the {extent} MiB that context and kernels take"
    return [f"{note}.", *notes]
