"""Says whether two builds have the same machine code."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ggbench.backends import system

_USES_ITS_LINE = re.compile(r"(?:[A-Z_]{4}|assert)\s*\(")
_MOST_MOVED_BYTES = 100_000
Lines = tuple[Sequence[str], Sequence[str]]  # of a changed file, before and after


def libraries_differ(folders: Sequence[Path], stem: str, changed: Sequence[Lines]) -> bool:
    """Compare the libraries whose names start with `stem`.

    An assertion holds its line number, which any edit above it moves. That is no difference.
    """
    pattern = system.library_pattern(f"{stem}*")
    old, new = (
        {path.name: path for path in folder.glob(pattern) if not path.is_symlink()}
        for folder in folders
    )
    return old.keys() != new.keys() or any(
        _differ(old[name].read_bytes(), new[name].read_bytes(), changed) for name in old
    )


def _differ(old: bytes, new: bytes, changed: Sequence[Lines]) -> bool:
    if len(old) != len(new):
        return True
    places = np.flatnonzero(np.frombuffer(old, np.uint8) != np.frombuffer(new, np.uint8))
    if len(places) > _MOST_MOVED_BYTES:
        return True
    for place in map(int, places):
        numbers = zip(_numbers_at(old, place), _numbers_at(new, place), strict=True)
        if not any(_has_moved(*pair, lines) for pair in numbers for lines in changed):
            return True
    return False


def _numbers_at(code: bytes, place: int) -> Iterator[int]:
    """Read the small constants that a byte can be part of, on x86 and on Arm."""
    for start in (place, place - 1):
        yield int.from_bytes(code[start : start + 4], "little")
    start = place - place % 4
    yield int.from_bytes(code[start : start + 4], "little") >> 5 & 0xFFFF


def _has_moved(before: int, after: int, lines: Lines) -> bool:
    old, new = lines
    if before == after or not (0 < before <= len(old) and 0 < after <= len(new)):
        return False
    return old[before - 1] == new[after - 1] and bool(_USES_ITS_LINE.search(old[before - 1]))
