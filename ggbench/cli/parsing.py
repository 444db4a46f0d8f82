"""Sizes, shapes and lists as users type them. Nothing here is evaluated as Python."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction

from ggbench.ops.describe import dtype_label
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError, quoted
from ggbench.ops.tensors import MAX_ELEMENTS, Shape, as_shape
from ggbench.units import SUFFIXES, format_count

_MAX_LENGTH = 100
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = rf"(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:e\+?[0-9]{{1,2}})?"
_FACTOR = re.compile(rf"({_NUMBER})\s*(?:([KMGT])i?)?", re.IGNORECASE | re.ASCII)
_POWER = re.compile(r"([0-9]+)\s*\^\s*([0-9]{1,2})")
_BYTES = re.compile(rf"({_NUMBER})\s*(?:([KMGT])i?)?B", re.IGNORECASE | re.ASCII)
_THOUSANDS = re.compile(r"[0-9]{1,3}(,[0-9]{3})+")
_TIMES = re.compile("[xX\N{MULTIPLICATION SIGN}]")


def split_list(option: str, texts: Sequence[str]) -> list[str]:
    """The items of an option that takes commas and may be repeated."""
    items = [item.strip() for text in texts for item in text.split(",")]
    if "" in items:
        raise InputError(f"{option} {quoted(','.join(texts))} has an empty item. Remove the gap.")
    return items


def parse_count(text: str, what: str = "size") -> int:
    """`500M`, `500Mi`, `1.5G`, `5e8`, `500_000_000`, `2^31` or `1024*1024*500`."""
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


def parse_sizes(texts: Sequence[str]) -> list[int]:
    _refuse_thousands("--size", texts)
    return [size for item in split_list("--size", texts) for size in _size_or_range(item)]


def parse_counts(option: str, texts: Sequence[str]) -> list[int]:
    """A negative one is left for the op to refuse, with its own limits."""
    # 128,256 is plainly a list of dims or kernels, but 10,000 is not.
    _refuse_thousands(option, [text for text in texts if ",0" in text])
    items = split_list(option, texts)
    return [parse_integer(option, i) if i[0] == "-" else parse_count(i, option) for i in items]


def parse_pair(option: str, text: str) -> tuple[int, int]:
    """`3x2`, or `3` for both axes."""
    parts = [part.strip() for part in _TIMES.split(text)]
    if "," in text or len(parts) > 2 or "" in parts:
        raise InputError(
            f"cannot read {option} {quoted(text)}. Write 3x2, or 3 for both axes; for several "
            "repeat the option."
        )
    values = parse_counts(option, parts)
    return values[0], values[-1]


def parse_shape(text: str) -> Shape:
    if "," in text:
        raise InputError(
            f"shape {quoted(text)} has a comma. Join axes with x, fastest first, as in 4096x512; "
            "for several shapes repeat the option."
        )
    return as_shape([parse_count(axis, "axis length") for axis in _TIMES.split(text)])


def parse_dtypes(text: str, operands: int) -> list[DType]:
    """`f16` for every operand, or one each as in `f16:f32`."""
    dtypes = [DType.parse(name) for name in text.split(":")]
    if len(dtypes) not in (1, operands):
        raise InputError(
            f"dtype {quoted(text)} names {len(dtypes)} operands, but there "
            f"{'is 1' if operands == 1 else f'are {operands}'}. To compare dtypes, use commas."
        )
    return dtypes * (operands // len(dtypes))


def parse_integer(option: str, text: str) -> int:
    if not re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", text):
        raise InputError(f"{option} takes whole numbers, not {quoted(text)}. Try {option} 2.")
    return int(text)


def parse_fill(text: str) -> list[float]:
    items = split_list("--fill", [text])
    try:
        return [float(item) for item in items]
    except ValueError:
        raise InputError(f"--fill takes numbers, not {quoted(text)}. Try --fill 1.5,2.5") from None


def parse_dtype_label(text: str) -> str:
    """As records spell it."""
    return dtype_label(map(DType.parse, text.split(":")))


def parse_device(text: str) -> str:
    return f"cuda:{text}" if text.isdigit() else text


def parse_switch(option: str, text: str) -> bool:
    if (word := text.strip().lower()) not in ("on", "off", "true", "false", "yes", "no"):
        raise InputError(f"{option} takes on or off, not {quoted(text)}.")
    return word in ("on", "true", "yes")


def parse_assignment(option: str, text: str, example: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise InputError(f"{option} needs a name and a value, not {quoted(text)}. Try {example}.")
    return name, value


def _refuse_thousands(option: str, texts: Sequence[str]) -> None:
    for text in texts:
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
    """`4K..1G` doubles and `4K..1G:4` quadruples. Both ends are always included."""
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
