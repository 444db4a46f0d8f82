"""Typed options, which read themselves alike from the command line, a suite and Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, TypeAlias, TypeVar

from ggbench.ops import spelling
from ggbench.ops.dtypes import DType, dtype_label
from ggbench.ops.errors import InputError, blaming, quoted
from ggbench.ops.tensors import format_shape

Value = TypeVar("Value")
# By option: text as it is typed, a number, a list of those, a mapping of names, or None.
Given: TypeAlias = Mapping[str, object]


@dataclass(frozen=True)
class Syntax(Generic[Value]):
    """How values of one type are written."""

    metavar: str  # empty for an option that is just given or not
    parse: Callable[[str, str], Sequence[Value]]  # from the option's flag and one text
    spell: Callable[[Any], str] = str
    joiner: str | None = None  # set if a list of whole numbers is one value, as a shape is


def one(
    metavar: str,
    parse: Callable[[str, str], Value],
    spell: Callable[[Any], str] = str,
    joiner: str | None = None,
) -> Syntax[Value]:
    """Make a syntax that reads a text as one value."""
    return Syntax(metavar, lambda flag, text: [parse(flag, text)], spell, joiner)


def listed(parse: Callable[[str, str], Value], spell: Callable[[Any], str] = str) -> Syntax[Value]:
    """Make a syntax that reads a text as values separated by commas."""
    return Syntax(
        "LIST", lambda flag, text: [parse(flag, i) for i in spelling.split_list(flag, text)], spell
    )


def named(metavar: str, example: str) -> Syntax[tuple[str, str]]:
    def parse(flag: str, text: str) -> tuple[str, str]:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise InputError(f"{flag} needs a name and a value, not {quoted(text)}. Try {example}.")
        return name, value

    return one(metavar, parse, "=".join)


def whole(low: int, high: int) -> Callable[[str, str], int]:
    def parse(flag: str, text: str) -> int:
        if not low <= (value := spelling.parse_integer(flag, text)) <= high:
            raise InputError(f"{flag} must be from {low} to {high:,}, not {value:,}.")
        return value

    return parse


class DTypeChoice(str):
    """One item of --dtype: a label such as `f16:f32`, with the `dtypes` that it names."""

    dtypes: list[DType]


def dtypes_offering(offered: Sequence[DType]) -> Syntax[DTypeChoice]:
    """Make a syntax that reads any dtype, and suggests the `offered` ones for an unknown name."""

    def parse(flag: str, text: str) -> DTypeChoice:
        dtypes = [DType.parse(name, offered) for name in text.split(":")]
        choice = DTypeChoice(dtype_label(dtypes))
        choice.dtypes = dtypes if len(set(dtypes)) > 1 else dtypes[:1]
        return choice

    return listed(parse)


def _saved_dtype(flag: str, text: str) -> str:
    try:
        return dtype_label(map(DType.parse, text.split(":")))
    except InputError:
        return text.strip().lower()


def _joined(joiner: str) -> Callable[[Sequence[int]], str]:
    return lambda numbers: joiner.join(map(str, numbers))


COUNTS = Syntax("LIST", spelling.parse_counts)
REALS = Syntax("LIST", spelling.parse_reals)
SIZES = Syntax("LIST", spelling.parse_sizes, spelling.format_count)
WORDS = listed(lambda _, word: word.lower())
DTYPES = dtypes_offering(tuple(DType))
SAVED_DTYPES = listed(_saved_dtype)  # a saved case may also have a mix of types, such as q4_k_m
SWITCHES = listed(spelling.parse_switch, lambda on: "on" if on else "off")
FLAG = Syntax("", SWITCHES.parse, SWITCHES.spell)
SHAPE = one("SHAPE", spelling.parse_shape, format_shape, "x")
PAIR = one("AxB", spelling.parse_pair, _joined("x"), "x")
PERMUTATION = one("AXES", spelling.parse_axes, _joined(","), ",")


@dataclass(frozen=True)
class Option(Generic[Value]):
    name: str
    syntax: Syntax[Value]
    help: str
    default: str | None = None  # as it would be typed
    repeats: bool = True  # else it has one value for the whole run

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def values(self, given: Given) -> list[Value]:
        """Read this option's values. The list is empty if it is not given and has no default."""
        value = given.get(self.name)
        with blaming(self.name):
            return self.read(self.default if value is None else value)

    def value(self, given: Given) -> Value | None:
        if len(values := self.values(given)) > 1:
            raise InputError(f"{self.flag} takes one value here. Keep one.", self.name)
        return values[0] if values else None

    def read(self, value: object) -> list[Value]:
        if value is None:
            return []
        if isinstance(value, Mapping):
            value = [f"{name}={part}" for name, part in value.items()]
        if isinstance(value, str) or not isinstance(value, Iterable):
            return list(self.syntax.parse(self.flag, str(value)))
        if not (items := list(value)):
            raise InputError(f"{self.flag} is an empty list. Give a value, or leave it out.")
        if joiner := self.syntax.joiner:
            items = [items] if all(isinstance(item, Integral) for item in items) else items
            items = [joiner.join(map(str, i)) if isinstance(i, list | tuple) else i for i in items]
        return [parsed for item in items for parsed in self.read(item)]


def at_least_one(option: Option[int], chosen: Mapping[str, int]) -> int:
    if (count := chosen[option.name]) < 1:
        raise InputError(f"{option.flag} must be 1 or more, not {count}.", option.name)
    return count
