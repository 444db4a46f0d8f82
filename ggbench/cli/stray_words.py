"""What to type instead of a word that belongs to no option."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ggbench.backends.registry import BACKENDS
from ggbench.ops.declaration import OPS, op_named
from ggbench.ops.errors import InputError, quoted
from ggbench.ops.options import DTYPES, SHAPE, SIZES, Syntax

_BY_SPELLING: dict[str, Syntax[Any]] = {"--size": SIZES, "--shape": SHAPE, "--dtype": DTYPES}
_REPEATED = "SHAPE", "AxB", "AXES", "NAME=DIR", "NAME=FILE", "NAME=SHAPE:DTYPE", "KEY=VALUE", "ARG"


def stray_word_error(
    arguments: Sequence[str], stray: Sequence[str], metavars: Mapping[str, str | None]
) -> InputError:
    """`metavars` has the command's options, with what each takes."""
    return InputError(f"unexpected {quoted(stray[0])}. {_advice(arguments, stray, metavars)}")


def _advice(
    arguments: Sequence[str], stray: Sequence[str], metavars: Mapping[str, str | None]
) -> str:
    word, owner = stray[0], _option_for(stray[0])
    flag, values = _list_around(arguments, stray)
    if flag in metavars and owner in (None, flag, _option_for(values[0])):
        values = [values[0], *takewhile(lambda value: _option_for(value) == owner, values[1:])]
        if metavars[flag] == "LIST":
            joined = ",".join(value.strip(",") for value in values)
            return f"Join a list with commas: {flag} {shlex.quote(joined)}"
        if metavars[flag] == "SHAPE" and {*map(_option_for, values)} == {"--size"}:
            return f"Join axes with x: {flag} {shlex.quote('x'.join(values))}"
        if metavars[flag] in _REPEATED:
            repeated = [part for value in values for part in (flag, value)]
            return f"Repeat the option: {shlex.join(repeated)}"
    if op_named(word) in OPS and "--samples" in metavars and arguments[0] == word:
        return "Join ops with commas, as in: ggbench add,silu"
    if owner in metavars:
        return f"Write {owner} {shlex.quote(word)}"
    return "Put a value that has spaces in quotes. --help lists the options."


def _list_around(arguments: Sequence[str], stray: Sequence[str]) -> tuple[str, list[str]]:
    """The option whose value stands just before the first stray word, and all that follows it."""
    words = [part for word in arguments for part in _split(word)]
    for index in range(2, len(words)):
        if words[index] == stray[0] and words[index - 2].startswith("-"):
            following = takewhile(lambda word: word in stray, words[index:])
            return words[index - 2], [words[index - 1], *following]
    return "", []


def _split(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--") else [word]


def _option_for(word: str) -> str | None:
    for flag, syntax in _BY_SPELLING.items():
        with suppress(InputError):
            syntax.parse(flag, word.strip(","))
            return flag
    return "--backend" if {*word.strip(",").lower().split(",")} <= {*BACKENDS} else None
