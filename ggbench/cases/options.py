"""Every option of a request. Commands, suites and `measure` all take these."""

import math
import re
import unicodedata
from dataclasses import replace
from typing import Any

from ggbench.ops.declaration import Op, op_named
from ggbench.ops.dtypes import FLOATS, DType
from ggbench.ops.errors import InputError, quoted, unknown
from ggbench.ops.options import (
    FLAG,
    SHAPE,
    SIZES,
    Option,
    Syntax,
    dtypes_offering,
    listed,
    named,
    one,
    whole,
)
from ggbench.ops.spelling import parse_real
from ggbench.records.settings import AXES, BASELINE

MAX_NAME_LENGTH = 200


def parse_name(kind: str, name: str) -> str:
    if not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise InputError(f"{kind} takes 1 to {MAX_NAME_LENGTH} characters. Choose another.")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError(f"{kind} {quoted(name)} is not one line of text. Choose another.")
    return name


def _parse_verify(flag: str, text: str) -> str:
    if (word := text.strip().lower()) not in ("auto", "full"):
        raise unknown("way to verify", text, ["auto", "full"])
    return word


def _parse_fill(flag: str, text: str) -> float:
    if not math.isfinite(value := parse_real(flag, text)):
        raise InputError(f"{flag} takes finite numbers, as in {flag} 1.5,2.5")
    return value


def _parse_seconds(flag: str, text: str) -> float:
    if not 0 < (seconds := parse_real(flag, text)) <= 1e6:
        raise InputError(f"{flag} is in seconds, above 0 and at most 1,000,000. Try 600.")
    return seconds


def _parse_duration(flag: str, text: str) -> float:
    found = re.fullmatch(r"\s*([0-9]{1,7}(?:\.[0-9]+)?)\s*(s|sec|m|min|h)?\s*", text.lower())
    seconds = float(found[1]) * {"s": 1, "m": 60, "h": 3600}[(found[2] or "s")[0]] if found else 0
    if not 0 < seconds <= 1e6:
        raise InputError(f"{flag} takes a time such as 90s, 5m or 1h, not {quoted(text)}.")
    return seconds


def _parse_rounds(flag: str, text: str) -> int | None:
    return None if text.strip().lower() == "auto" else whole(1, 1000)(flag, text)


def _single(
    name: str, syntax: Syntax[Any], help_text: str, default: str | None = None
) -> Option[Any]:
    return Option(name, syntax, help_text, default, repeats=False)


def count(
    name: str, low: int, high: int, help_text: str, default: str | None = None
) -> Option[int]:
    return _single(name, one("N", whole(low, high)), help_text, default)


SIZE = Option(
    "size",
    SIZES,
    "Elements, in rows like the default shape's: 500M, 5e8. K, M and G are powers of 1,024. "
    "4K..1G doubles and 4K..1G:4 quadruples.",
)
SHAPES = Option("shape", SHAPE, "Up to four axes, fastest first: 4096x512. Repeat for several.")
EXPRESSION = _single("expr", one("EXPRESSION", lambda _, text: text), "Such as silu(a*b+c).")
INPUT = Option(
    "input",
    named("NAME=SHAPE:DTYPE", "c=4096:f32"),
    "One input's own shape, dtype or both: c=4096:f32.",
)
GGML_LIB = Option(
    "ggml_lib", named("NAME=DIR", "old=build"), "A ggml build to use. Repeat to race several."
)
KERNEL_FILE = Option(
    "kernel_file",
    named("NAME=FILE", "mine=kernel.py"),
    "Your own kernel(out, *inputs), raced on the first backend.",
)
SEED = count("seed", 0, 2**63 - 1, "Seed of the input values.", "0")
FILL = _single("fill", listed(_parse_fill), "Constant inputs instead of seeded ones: 1.5,2.5")
NAME = _single("name", one("TEXT", parse_name), "What a suite calls the case.")
ONLY_OPS = Option(
    "op", listed(lambda _, word: op_named(word)), "Only the cases of these ops; expr is chains."
)
ONLY_DTYPES = Option("dtype", listed(lambda _, name: DType.parse(name)), "Only these dtypes.")
LABEL = _single("label", one("TEXT", parse_name), "A name for the saved run.")
# By their fields in the record.
METHOD = {
    "rounds": _single(
        "rounds",
        one("auto|N", _parse_rounds),
        "How often each case is set up afresh. auto measures until each comparison is decided.",
        "auto",
    ),
    "max_time_s": _single(
        "max_time",
        one("TIME", _parse_duration),
        "When auto gives up: 90s, 5m. [default: 60s, or 6s for each comparison]",
    ),
    "samples": count("samples", 1, 10_000, "Timings per round. [default: 10; under auto 5 to 30]"),
    "warmup": count("warmup", 0, 10_000, "Untimed calls per round.", "2"),
    "seed": SEED,
    "verify": _single(
        "verify",
        one("auto|full", _parse_verify),
        "auto samples the few large results that cannot repeat. full never does.",
        "auto",
    ),
    "head": count("head", 0, 1000, "Show the first N results."),
    "ceiling": _single(
        "ceiling", FLAG, "Show each case as a share of a copy, or of a read if it mostly reads."
    ),
    "breakdown": _single("breakdown", FLAG, "Give each kernel's share of a chain's time."),
    "timeout_s": _single(
        "timeout",
        one("SECONDS", _parse_seconds),
        "Stop a worker silent for this long. [default: 60, and 60 per GB moved]",
    ),
}
RUN_OPTIONS: list[Option[Any]] = [*METHOD.values(), FILL, BASELINE, LABEL]


def axis_options(about: str, op: type[Op] | None) -> list[Option[Any]]:
    return [axis.option for axis in AXES.values() if axis.about == about and axis.offered(op)]


def dtype_option(op: type[Op] | None) -> Option[Any]:
    """Make a --dtype option whose help and errors offer only the dtypes that the op takes."""
    option, dtypes = AXES["dtype"].option, op.main_dtypes() if op else FLOATS
    option = replace(option, syntax=dtypes_offering(dtypes))
    if not any(dtype.is_quantised for dtype in dtypes):
        several = " f16:f32 gives each input its own." if not op or op.dtype_count() > 1 else ""
        option = replace(option, help=f"{', '.join(dtypes)}.{several}")
    return replace(option, default=op.default_dtype) if op and op.default_dtype else option


def work_options(op: type[Op] | None) -> list[Option[Any]]:
    """List the options that describe an op's work, or an expression's if `op` is None."""
    shapes: list[Option[Any]] = (
        [] if op and op.operands[0].default_shape is None else [SIZE, SHAPES]
    )
    axes = [dtype_option(op) if each.name == "dtype" else each for each in axis_options("work", op)]
    return [*shapes, *(op.options() if op else [INPUT]), *axes]


def place_options(op: type[Op] | None) -> list[Option[Any]]:
    return [*axis_options("place", op), GGML_LIB, KERNEL_FILE]
