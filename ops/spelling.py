"""Sizes, shapes and lists as users type them. Nothing here is evaluated as Python."""

import math
import re
from fractions import Fraction

from ggbench.ops.errors import InputError, quoted
from ggbench.ops.tensors import MAX_ELEMENTS, Shape, as_shape

SUFFIXES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_MAX_LENGTH = 100
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = rf"(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:e\+?[0-9]{{1,2}})?"
_FACTOR = re.compile(rf"({_NUMBER})\s*(?:([KMGT])i?)?", re.IGNORECASE | re.ASCII)
_REAL = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?", re.IGNORECASE)
_POWER = re.compile(r"([0-9]+)\s*\^\s*([0-9]{1,2})")
_BYTES = re.compile(rf"({_NUMBER})\s*(?:([KMGT])i?)?B", re.IGNORECASE | re.ASCII)
_THOUSANDS = re.compile(r"[0-9]{1,3}(,[0-9]{3})+")
_TIMES = re.compile("[xX\N{MULTIPLICATION SIGN}]")


def format_count(elements: int) -> str:
    """Format a count exactly, and so that it can be typed back: `500M`, `1000`."""
    for suffix, unit in reversed(SUFFIXES.items()):
        if elements % unit == 0:
            return f"{elements // unit}{suffix}"
    return str(elements)


def split_list(option: str, text: str) -> list[str]:
    items = [item.strip() for item in text.split(",")]
    if "" in items:
        raise InputError(f"{option} {quoted(text)} has an empty item. Remove the gap.")
    return items


def parse_count(text: str, what: str = "size") -> int:
    """Read a count: `500M`, `500Mi`, `1.5G`, `5e8`, `500_000_000`, `2^31` or `1024*1024*500`."""
    if len(text) > _MAX_LENGTH:
        raise InputError(f"{what} {quoted(text)} is too long. Write it like 500M.")
    if in_bytes := _BYTES.fullmatch(text.strip()):
        raise InputError(_bytes_are_ambiguous(what, text, in_bytes[1], in_bytes[2] or ""))
    value = math.prod(_factor(part, text, what) for part in text.replace("**", "^").split("*"))
    if value > MAX_ELEMENTS:
        raise InputError(f"{what} {quoted(text)} is above the limit of 2^48. Try 500M.")
    if value.denominator != 1:
        raise InputError(
            f"{what} {quoted(text)} is not a whole number (K, M and G are powers of 1,024). "
            f"The nearest is {max(1, round(value))}."
        )
    return int(value)


def parse_sizes(option: str, text: str) -> list[int]:
    _refuse_thousands(option, text)
    return [size for item in split_list(option, text) for size in _size_or_range(item)]


def parse_counts(option: str, text: str) -> list[int]:
    """Read a list of counts. A negative one is left for the op to refuse, with its own limits."""
    items = _split_numbers(option, text)
    return [parse_integer(option, i) if i[0] == "-" else parse_count(i, option) for i in items]


def parse_reals(option: str, text: str) -> list[float]:
    """Read a list of numbers, each a real such as `1e-5` or any count."""
    items = _split_numbers(option, text)
    return [float(item) if _REAL.fullmatch(item) else parse_count(item, option) for item in items]


def parse_axes(option: str, text: str) -> tuple[int, ...]:
    return tuple(parse_integer(option, axis) for axis in split_list(option, text.strip(" ()[]")))


def parse_pair(option: str, text: str) -> tuple[int, int]:
    """Read `3x2`, or `3` for both axes."""
    parts = [part.strip() for part in _TIMES.split(text)]
    if "," in text or len(parts) > 2 or "" in parts:
        raise InputError(
            f"cannot read {option} {quoted(text)}. Write 3x2, or 3 for both axes; for several "
            "repeat the option."
        )
    values = parse_counts(option, ", ".join(parts))
    return values[0], values[-1]


def parse_shape(option: str, text: str) -> Shape:
    if "," in text:
        raise InputError(
            f"shape {quoted(text)} has a comma. Join axes with x, fastest first, as in 4096x512; "
            "for several shapes repeat the option."
        )
    return as_shape([parse_count(axis, "axis length") for axis in _TIMES.split(text)])


def parse_integer(option: str, text: str) -> int:
    if not re.fullmatch(r"\s*[+-]?[0-9](?:_?[0-9]){0,18}\s*", text):
        raise InputError(f"{option} takes whole numbers, not {quoted(text)}. Try {option} 2.")
    return int(text)


def parse_real(option: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{option} takes numbers, not {quoted(text)}. Try {option} 1.5") from None


def parse_switch(option: str, text: str) -> bool:
    if (word := text.strip().lower()) not in ("on", "off", "true", "false", "yes", "no", "1", "0"):
        raise InputError(f"{option} takes on or off, not {quoted(text)}.")
    return word in ("on", "true", "yes", "1")


def parse_percent(option: str, text: str) -> float:
    """Read a percentage as a fraction. A bare `5` is 5%; a bare `0.05` is refused as ambiguous."""
    found = re.fullmatch(r"\s*([0-9]{1,6}(?:[.,][0-9]{1,2})?|[0-9]?\.[0-9]{1,9})\s*(%?)\s*", text)
    if not found:
        raise InputError(f"{option} takes a percentage such as 5%, not {quoted(text)}.")
    value = float(found[1].replace(",", "."))
    if not found[2] and value % 1:
        raise InputError(
            f"{option} {quoted(text)} could be a percentage or a ratio. Add the sign, as in 5%."
        )
    return value / 100


def _split_numbers(option: str, text: str) -> list[str]:
    if ",0" in text:  # 128,256 is plainly a list of dims or kernels, but 10,000 is not
        _refuse_thousands(option, text)
    return split_list(option, text)


def _refuse_thousands(option: str, text: str) -> None:
    if _THOUSANDS.fullmatch(text.strip()):
        raise InputError(
            f"{option} {quoted(text)} could be one number or a list. For one number write "
            f"{text.strip().replace(',', '_')}, or use a suffix as in 500M; for a list put a "
            f"space after each comma, or repeat {option}."
        )


def _factor(part: str, whole: str, what: str) -> Fraction:
    if power := _POWER.fullmatch(part.strip()):
        return Fraction(int(power[1]) ** int(power[2]))
    if found := _FACTOR.fullmatch(part.strip()):
        return Fraction(found[1].replace("_", "")) * SUFFIXES.get((found[2] or "").upper(), 1)
    hint = " For several axes use --shape." if what == "size" and _TIMES.search(whole) else ""
    raise InputError(
        f"cannot read {what} {quoted(whole)}. Write a count of elements such as 4096, 500M, 1.5G "
        f"or 5e8.{hint}"
    )


def _bytes_are_ambiguous(what: str, text: str, number: str, suffix: str) -> str:
    count = Fraction(number.replace("_", "")) * SUFFIXES.get(suffix.upper(), 1)
    f32, f16 = (format_count(max(1, int(count / itemsize))) for itemsize in (4, 2))
    return (
        f"{what} {quoted(text)} reads as bytes, but sizes count elements. Write "
        f"{number}{suffix.upper()} for that many elements; for a tensor of that many bytes, "
        f"{f32} in f32 or {f16} in f16."
    )


def _size_or_range(text: str) -> list[int]:
    """Read a size or a range with both its ends. `4K..1G` doubles and `4K..1G:4` quadruples."""
    first, dots, rest = text.partition("..")
    last, colon, factor_text = rest.partition(":")
    low = parse_count(first)
    if low < 1:
        raise InputError(f"size {quoted(text)} has no elements. The smallest size is 1.")
    if not dots:
        return [low]
    high, factor = parse_count(last), parse_count(factor_text, "factor") if colon else 2
    if high < low or factor < 2:
        raise InputError(
            f"range {quoted(text)} must rise, by a factor of 2 or more. Write it like 4K..1G:4."
        )
    sizes = [low]
    while sizes[-1] < high:
        sizes.append(min(high, sizes[-1] * factor))
    return sizes
