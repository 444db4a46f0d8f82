"""Suite files: a request's options as TOML, with one `[[case]]` table for each command."""

import tomllib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggbench.cases.case import Case
from ggbench.cases.expand import expand
from ggbench.cases.options import (
    EXPRESSION,
    NAME,
    ONLY_OPS,
    RUN_OPTIONS,
    SHAPES,
    dtype_option,
    place_options,
    work_options,
)
from ggbench.cases.request import Request, read_request, require_measurable
from ggbench.cases.works import read_works, require_case_count
from ggbench.listener import Listener
from ggbench.ops.declaration import OPS, Op, op_named
from ggbench.ops.dtypes import FLOATS, QUANTISED, DType
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.options import Given, Option
from ggbench.records.settings import AXES

BUILT_IN = {
    path.stem: path for path in sorted((Path(__file__).parents[1] / "suites").glob("*.toml"))
}
_MAX_FILE_BYTES = 1 << 20


def read_suite(
    name: str,
    given: Given,
    listener: Listener,
    command: str | None = None,
    only_dtypes: Collection[DType] = (),
) -> Request:
    """Read a suite. A case's keys override the top of the file, and `given` overrides both."""
    document, cases = _load(BUILT_IN.get(name) or Path(name)), []
    tables = document.pop("case", None) or document.pop("cases", None)
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f'{name} lists no cases. Add a [[case]] table with op = "add".')
    with _at(name):
        any_op = [option for op in (None, *OPS.values()) for option in _case_options(op)]
        top = _keys(document, [*any_op, *RUN_OPTIONS])
    given = {key: value for key, value in given.items() if value is not None}
    for unknown_op in (only := set(ONLY_OPS.values(given))) - {*OPS, "expr"}:
        raise unknown("op", unknown_op, [*OPS, "expr"])
    for number, table in enumerate(tables, 1):
        with _at(f"{name}, case {number}", [*top, *table]):
            op = _op(table)
            if only and (op.name if op else "expr") not in only:
                continue
            own = _keys(table, [NAME, *_case_options(op), *([] if op else [EXPRESSION])])
            own, usable = _merged(_usable(op, top), own), _usable(op, given)
            if any(shape[1:] != (1, 1, 1) for shape in SHAPES.values(own)):
                usable.pop("size", None)  # the suite chose these axes, and a count would lose them
            for key in sorted(given.keys() & {"size", "dtype"} - usable.keys()):
                who = f"Case {number} ({op.name if op else 'expr'})"
                listener.note(f"{who} cannot take --{key}, and keeps its own.")
            if only_dtypes:
                usable["dtype"] = _narrowed(op, own, only_dtypes)
            if usable.get("dtype") != []:
                cases += _cases(op, _merged(own, usable))
            require_case_count(len(cases))
    if not cases:
        wanted = " in ".join(" or ".join(sorted(each)) for each in (only, only_dtypes) if each)
        raise InputError(f"{name} has no case of {wanted}. Change {'--op' if only else '--dtype'}.")
    if given.keys() & {"rounds", "max_time"}:
        top = {key: value for key, value in top.items() if key not in ("rounds", "max_time")}
    with _at(name, top.keys() - given.keys()):
        return read_request(cases, top | given, command)


def cases_of_several(ops: Sequence[type[Op]], given: Given, listener: Listener) -> list[Case]:
    """List the cases of a command of several ops. Like a suite's, each takes what it can."""
    given, cases = {key: value for key, value in given.items() if value is not None}, []
    dtypes = AXES["dtype"].option.values(given) if "dtype" in given else []
    for op in ops:
        own = _usable(op, given)
        if dtypes and "dtype" not in own:
            own["dtype"] = dtypes  # so that the op says what it takes
        elif lacking := [dtype for dtype in dtypes if not _takes(op, dtype)]:
            listener.note(f"{op.name} has no {' or '.join(lacking)}, so that is left out.")
        with _at(op.name):
            cases += _cases(op, own)
        require_case_count(len(cases))
    return cases


def _cases(op: type[Op] | None, options: Given) -> list[Case]:
    cases = expand(read_works(op, options), options)
    for case in cases:  # here, so that an error names the entry
        require_measurable(case)
    return [replace(case, name=NAME.value(options)) for case in cases]


def _narrowed(op: type[Op] | None, own: Given, dtypes: Collection[DType]) -> list[str]:
    """Keep the case's dtypes that are wanted, and add the other wanted ones that its op takes."""
    labels = dtype_option(op).values(own)
    kept = [label for label in labels if any(dtype in dtypes for dtype in label.dtypes)]
    takes = () if any(":" in label for label in labels) else op.main_dtypes() if op else FLOATS
    return [*dict.fromkeys([*kept, *(dtype.value for dtype in dtypes if dtype in takes)])]


def _load(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size <= _MAX_FILE_BYTES:
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"cannot read the suite {path}: {error.strerror}. Built in are: {', '.join(BUILT_IN)}."
        ) from error
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8, as TOML requires. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Text needs quotes: size = "500M".'
        ) from None
    raise InputError(f"{path} is over 1 MiB, too large for a suite. Name another file.")


def _op(table: dict[str, Any]) -> type[Op] | None:
    """Remove the `op` key from the table and return that op, or None for an expression."""
    name = op_named(str(table.pop("op", "expr" if "expr" in table else "")))
    if not name:
        raise InputError("key 'op' is missing. Add one, such as op = \"add\".")
    if name != "expr" and name not in OPS:
        raise InputError(f"key 'op': {unknown('op', name, [*OPS, 'expr'])}")
    for key in table.keys() & {option.name for option in RUN_OPTIONS}:
        raise InputError(f"key {key!r} holds for the whole run. Move it to the top.")
    return OPS.get(name)


def _case_options(op: type[Op] | None) -> list[Option[Any]]:
    return [*work_options(op), *place_options(op)]


def _keys(table: Given, allowed: Iterable[Option[Any]]) -> dict[str, object]:
    """Check a table's keys and turn them into option names. A key may be spelled with hyphens."""
    names, options = {option.name: option.flag[2:] for option in allowed}, {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in names:
            raise unknown("key", key, names.values())
        if name in options:
            raise InputError(f"key {key!r} is given twice. Keep one.")
        options[name] = value
    return options


def _usable(op: type[Op] | None, common: Given) -> dict[str, object]:
    """Keep the common keys that this op can use. Dtypes that it does not take are dropped."""
    names = {option.name for option in _case_options(op)}
    usable = {name: value for name, value in common.items() if name in names}
    labels = AXES["dtype"].option.values(usable) if "dtype" in usable else []
    usable["dtype"] = [label for label in labels if _takes(op, label)]
    return {name: value for name, value in usable.items() if name != "dtype" or value}


def _takes(op: type[Op] | None, label: str) -> bool:
    """Whether a suite's dtype applies to the op. Other mistakes are left for the op to report."""
    dtypes = op.main_dtypes() if op else FLOATS
    if label in QUANTISED:
        return label in dtypes and not (op and op.name == "cast")  # which needs FROM:TO
    return len(dtypes) > 1


def _merged(under: Given, over: Given) -> dict[str, object]:
    replaced = {"size", "shape"} if over.keys() & {"size", "shape"} else set()
    return {key: value for key, value in under.items() if key not in replaced} | dict(over)


@contextmanager
def _at(place: str, keys: Collection[str] = ()) -> Iterator[None]:
    """Add to an error its place in the file, and its key if that is among `keys`."""
    try:
        yield
    except InputError as error:
        blamed = (f"key {key!r}: " for key in keys if key.replace("-", "_") == error.option)
        raise InputError(f"{place}: {next(blamed, '')}{error}") from None
