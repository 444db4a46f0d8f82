"""Short names for cases: only what tells one from the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ggbench.ops.spelling import format_count
from ggbench.ops.tensors import format_shape
from ggbench.ops.work import spell_param
from ggbench.records.run import CaseRecord, Run
from ggbench.records.settings import AXES


@dataclass(frozen=True, eq=False)
class Row:
    """A case, with the run that it comes from."""

    run: Run
    case: CaseRecord
    run_name: str = ""  # set when a report holds several runs


def shape_name(case: CaseRecord) -> str:
    flat = case.shape[0] == case.elements
    return format_count(case.elements) if flat else format_shape(case.shape)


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
    "op": lambda row: op_name(row.case),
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


def name(row: Row, traits: Sequence[str]) -> str:
    return " ".join(filter(None, (TRAITS[trait](row) for trait in traits)))


def case_names(rows: Sequence[Row]) -> list[str]:
    traits = varying(rows) or ["dtype", "backend"]
    return [name(row, traits) for row in rows]
