"""The error for input that the user can mend."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and a next step, and is shown without a traceback."""


def unknown(kind: str, given: str, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, offering the nearest."""
    names = list(choices)
    nearest = difflib.get_close_matches(given[:100].lower(), names, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"unknown {kind} {quoted(given)}.{guess} Choose from: {', '.join(names)}.")


def quoted(text: str) -> str:
    """The user's text for a message: short, and with control characters spelled out."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
