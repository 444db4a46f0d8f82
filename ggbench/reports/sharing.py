"""Keeps user names out of what is shared."""

import re
from pathlib import Path

_ANY_HOME = r"/(?:home|Users)/[^/\s'\"]+|/root|[A-Za-z]:\\Users\\[^\\'\"]+"


def without_homes(text: str) -> str:
    """Replace every home folder with `~`, not only ours: a run may come from another machine."""
    if "/" not in text and "\\" not in text:
        return text
    own = str(Path.home()).rstrip("/\\")
    homes = f"{re.escape(own)}|{_ANY_HOME}" if own else _ANY_HOME
    return re.sub(rf"(?<![\w.~])(?:{homes})(?![\w-])", "~", text)


def data_without_homes(data: object) -> object:
    """Apply `without_homes` to every string in JSON data."""
    if isinstance(data, list | tuple):
        return [data_without_homes(item) for item in data]
    if isinstance(data, dict):
        return {key: data_without_homes(value) for key, value in data.items()}
    return without_homes(data) if isinstance(data, str) else data
