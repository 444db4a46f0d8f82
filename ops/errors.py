"""The error for input that the user can mend."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message names the cause and a next step, and is shown without a traceback."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option  # the one to change, so that a suite can name its key


@contextmanager
def blaming(option: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.option = error.option or option
        raise


def unknown(kind: str, given: str, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, offering the nearest."""
    names = list(choices)
    nearest = difflib.get_close_matches(given[:100].lower(), names, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"unknown {kind} {quoted(given)}.{guess} Choose from: {', '.join(names)}.")


def quoted(text: str) -> str:
    """The user's text for a message: short, and with control characters spelled out."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
