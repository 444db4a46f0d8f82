"""Short names for cases: only what tells one from the others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ggbench.ops.spelling import format_count
from ggbench.ops.tensors import format_shape
from ggbench.ops.work import shapeless_key, spell_param
from ggbench.records.case import CaseRecord
from ggbench.records.pairing import times_disagree
from ggbench.records.run import Comparison, Run
from ggbench.records.settings import AXES


@dataclass(frozen=True, eq=False)
class Row:
    """A case, with the run that it comes from."""

    run: Run
    case: CaseRecord
    run_name: str = ""  # set when a report holds several runs
    is_uneven: bool = False  # its time does not match a speed that the report gives


def uneven_cases(cases: Sequence[CaseRecord], comparisons: Sequence[Comparison]) -> set[int]:
    doubted = (each for each in comparisons if times_disagree(cases, each))
    return {index for each in doubted for index in (each.baseline, each.case)}


def shape_name(case: CaseRecord) -> str:
    flat = case.shape[0] == case.elements
    return format_count(case.elements) if flat else format_shape(case.shape)


def size_name(case: CaseRecord) -> str:
    """The count, with the shape if that is more than one row: `8M (4096x2048)`."""
    count, shape = format_count(case.elements), shape_name(case)
    return count if count == shape else f"{count} ({shape})"


def backend_name(case: CaseRecord) -> str:
    return f"{case.backend}:{case.build}" if case.build else case.backend


def op_name(case: CaseRecord) -> str:
    """The op with its parameters: `mul (b-shape 4096)`."""
    rest = dict(case.params)
    op = str(rest.pop("expr")) if "expr" in rest else case.op
    params = [
        f"{key.replace('_', '-')} {spell_param(case.op, key, value)}" for key, value in rest.items()
    ]
    return f"{op} ({', '.join(params)})" if params else op


def _phrase(name: str, row: Row) -> str:
    value = getattr(row.case, name)
    return "" if value is None else AXES[name].phrase(value)


# A build is part of its backend's name.
TRAITS: dict[str, Callable[[Row], str]] = {
    "op": lambda row: row.case.name or op_name(row.case),
    "shape": lambda row: shape_name(row.case),
    "run": lambda row: row.run_name,
    **{name: partial(_phrase, name) for name in AXES if name != "build"},
    "backend": lambda row: backend_name(row.case),
}


def varying(rows: Sequence[Row]) -> list[str]:
    """The traits that differ among `rows`, less those that only follow from the backend."""
    by_backend: dict[str, list[Row]] = {}
    for row in rows:
        by_backend.setdefault(backend_name(row.case), []).append(row)

    def varies(trait: str) -> bool:
        groups = by_backend.values() if trait in AXES and AXES[trait].follows_backend else [rows]
        return any(len({TRAITS[trait](row) for row in group}) > 1 for group in groups)

    return [trait for trait in TRAITS if varies(trait)]


def varying_settings(rows: Sequence[Row]) -> list[str]:
    return [trait for trait in varying(rows) if trait not in ("op", "shape")]


def name(row: Row, traits: Sequence[str]) -> str:
    return " ".join(filter(None, (TRAITS[trait](row) for trait in traits)))


def case_names(rows: Sequence[Row]) -> list[str]:
    traits = varying(rows) or ["dtype", "backend"]
    return [name(row, traits) for row in rows]


def work_names(rows: Sequence[Row]) -> list[str]:
    return [" ".join(filter(None, parts)) for parts in work_parts(rows)]


def work_parts(rows: Sequence[Row]) -> list[tuple[str, str]]:
    """Give each row its op, or a suite's name for it, and its size. What all share is empty."""
    params: dict[str, set[str]] = {}
    shapes: dict[str | None, set[str]] = {}
    for case in (row.case for row in rows):
        params.setdefault(case.op, set()).add(op_name(case))
        shapes.setdefault(case.name, set()).add(shape_name(case))
    one_op = len({TRAITS["op"](row) for row in rows}) == 1
    size = _count_name if _counts_say_all([row.case for row in rows]) else shape_name

    def parts(case: CaseRecord) -> tuple[str, str]:
        plain = case.op != "expr" and len(params[case.op]) == 1
        op = "" if one_op else case.name or (case.op if plain else op_name(case))
        return op, size(case) if len(shapes[case.name]) > 1 else ""

    return [parts(row.case) for row in rows]


def _count_name(case: CaseRecord) -> str:
    return format_count(case.elements)


def _counts_say_all(cases: Sequence[CaseRecord]) -> bool:
    """Whether the work is element-wise, and no two of its shapes have as many elements."""
    works = {case.work: case for case in cases}.values()
    if len({case.elements for case in works}) < len({tuple(case.shape) for case in works}):
        return False
    return all(not c.name and shapeless_key(c.op, c.shape, c.params) for c in works)


def measured(cases: Sequence[CaseRecord]) -> str:
    """Sum up what was measured in a few words, such as `add f32,f16 500M cpu`."""

    def summary(values: Iterable[str], noun: str) -> str:
        distinct = list(dict.fromkeys(values))
        return ",".join(distinct) if len(distinct) <= 3 else f"{len(distinct)} {noun}"

    parts = [
        summary((case.op for case in cases), "ops"),
        summary((case.dtype for case in cases), "dtypes"),
        summary(map(shape_name, cases), "sizes"),
        summary(map(backend_name, cases), "backends"),
    ]
    return " ".join(parts)
