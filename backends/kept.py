"""What is the same in every round, such as machine code, and so is made in the first only.

A worker hands these to the parent with its result, and the case's next worker starts with them.
"""

import hashlib
from collections.abc import Callable

kept: dict[str, bytes] | None = None  # None outside a measurement


def remember(description: str, make: Callable[[], bytes]) -> bytes:
    """Reuse the bytes of an earlier round, or make them. `description` has all they depend on."""
    if kept is None:
        return make()
    if (key := hashlib.sha256(description.encode()).hexdigest()) not in kept:
        kept[key] = make()
    return kept[key]


def once(description: str, check: Callable[[], None]) -> None:
    """Run a check, unless it passed in an earlier round."""

    def passed() -> bytes:
        check()
        return b""

    remember(description, passed)
