"""Short names for cases: only what tells one from the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ggbench.ops.tensors import format_shape
from ggbench.records.run import CaseRecord, Run
from ggbench.units import format_count, plural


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
    params = [f"{key.replace('_', '-')} {param_text(key, value)}" for key, value in rest.items()]
    return f"{op} ({', '.join(params)})" if params else op


def param_text(key: str, value: object) -> str:
    """As it is typed on the command line."""
    if not isinstance(value, list):
        return str(value)
    if key.endswith("shape"):
        return format_shape(value)
    return ("," if key.endswith("permute") else "x").join(map(str, value))


TRAITS: dict[str, Callable[[Row], str]] = {
    "op": lambda row: op_name(row.case),
    "shape": lambda row: shape_name(row.case),
    "run": lambda row: row.run_name,
    "dtype": lambda row: row.case.dtype,
    "backend": lambda row: backend_name(row.case),
    "device": lambda row: row.case.device or "",
    "threads": lambda row: plural(row.case.threads, "thread") if row.case.threads else "",
    "inplace": lambda row: "in place" if row.case.inplace else "out of place",
    "fusion": lambda row: {True: "fused", False: "unfused", None: ""}[row.case.fusion],
}


def varying(rows: Sequence[Row]) -> list[str]:
    """The traits that differ among `rows`, less those that only follow from the backend."""
    by_backend: dict[str, list[Row]] = {}
    for row in rows:
        by_backend.setdefault(backend_name(row.case), []).append(row)

    def varies(trait: str) -> bool:
        groups = by_backend.values() if trait in ("device", "threads", "fusion") else [rows]
        return any(len({TRAITS[trait](row) for row in group}) > 1 for group in groups)

    return [trait for trait in TRAITS if varies(trait)]


def name(row: Row, traits: Sequence[str]) -> str:
    return " ".join(filter(None, (TRAITS[trait](row) for trait in traits)))


def case_names(rows: Sequence[Row]) -> list[str]:
    traits = varying(rows) or ["dtype", "backend"]
    return [name(row, traits) for row in rows]
