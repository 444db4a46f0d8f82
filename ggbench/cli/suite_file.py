"""Reads a suite's TOML, and turns its values into what the command line would have given."""

import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ggbench.ops.errors import InputError, unknown

_MAX_FILE_BYTES = 1 << 20
_JOINERS = {
    "shape": "x",
    "b_shape": "x",
    "kernel": "x",
    "stride": "x",
    "padding": "x",
    "permute": ",",
}
Options = dict[str, Any]


def load(path: Path, built_in: Collection[str]) -> Options:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a suite. Name another file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"cannot read the suite {path}: {error.strerror}. Built in are: {', '.join(built_in)}."
        ) from error
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8, as TOML requires. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f'{path} is not valid TOML: {error}. Text needs quotes: size = "500M".'
        ) from None


def read_table(table: Mapping[str, object], allowed: Collection[str]) -> Options:
    options: Options = {}
    for spelling, value in table.items():
        key = spelling.replace("-", "_")
        if key not in allowed:
            raise unknown("key", spelling, map(spelled, allowed))
        if key in options:
            raise InputError(f"key {spelling!r} is given twice. Keep one.")
        with at(f"key {spelling!r}"):
            options[key] = _as_option(key, value)
    return options


def _as_option(key: str, value: object) -> object:
    """What typer would have made of the same value on the command line."""
    if key in ("inplace", "ceiling"):
        if not isinstance(value, bool):
            raise InputError(f"{value!r} is not a switch. Write true or false.")
        return value
    if key in ("rounds", "samples", "warmup", "seed", "head", "timeout"):
        try:
            return (float if key == "timeout" else int)(str(value))
        except ValueError:
            raise InputError(f"{value!r} is not a whole number. Write it like 5.") from None
    items = value if isinstance(value, list) else [value]
    if not items or any(isinstance(item, dict) for item in items):
        raise InputError("this needs text or a number, or a list of them.")
    if key in _JOINERS and all(type(item) is int for item in items):
        items = [items]  # one shape written as [4096, 512]
    texts = [
        _JOINERS.get(key, ",").join(map(str, item)) if isinstance(item, list) else str(item)
        for item in items
    ]
    return ",".join(texts) if key in ("verify", "fill", "label") else texts


def spelled(key: str) -> str:
    return key.replace("_", "-")


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
