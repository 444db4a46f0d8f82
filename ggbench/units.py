"""Numbers as people read them."""

import math
from collections.abc import Sequence

from ggbench.ops.spelling import SUFFIXES

MIB = 1 << 20


def format_mib(size_bytes: int) -> str:
    mib = size_bytes / MIB
    if mib >= 10 or mib == 0:
        return f"{mib:,.0f}"
    return f"{mib:.2f}" if mib >= 0.005 else "<0.01"


def format_bytes(size_bytes: int) -> str:
    """Format a size in the largest binary unit that it fills: `512 KiB`."""
    for suffix, unit in reversed(SUFFIXES.items()):
        if size_bytes >= unit:
            return f"{size_bytes / unit:.4g} {suffix}iB"
    return f"{size_bytes} B"


def significant(value: float, digits: int = 3) -> str:
    """Round to significant digits, with no exponent and keeping all digits before the point."""
    rounded = float(f"{value:.{digits}g}")
    places = digits - 1 - math.floor(math.log10(rounded)) if rounded > 0 else 0
    return f"{value:,.{max(0, places)}f}"


def time_unit(shortest_s: float) -> tuple[str, float]:
    """The unit for a column of times, and how many of it make a second."""
    return ("s", 1) if shortest_s >= 1 else ("ms", 1e3) if shortest_s >= 1e-3 else ("µs", 1e6)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def enumerated(words: Sequence[str]) -> str:
    """List words as a sentence does: `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def few(words: Sequence[str], most: int = 3) -> str:
    """List the first distinct words, and count the rest: `a, b, c and 2 more`."""
    distinct = list(dict.fromkeys(words))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def format_ranges(numbers: list[int]) -> str:
    """Format sorted numbers as ranges, such as `0-3,8`."""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ",".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True))


def format_duration(seconds: float) -> str:
    """Round a duration up, and format it so that it can be typed back: `90s`, `5m`."""
    if seconds <= 90:
        return f"{math.ceil(seconds / 10) * 10}s"
    return f"{math.ceil(seconds / 60)}m" if seconds <= 5400 else f"{math.ceil(seconds / 3600)}h"
