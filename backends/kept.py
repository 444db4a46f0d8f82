"""What is the same in every round, such as machine code, and so is made in the first only.

A worker hands these to the parent with its result, and the case's next worker starts with them.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

Value = TypeVar("Value")
_OF_THE_GRAPH = "graph "
kept: dict[str, bytes] | None = None  # None outside a measurement


def remember(description: str, make: Callable[[], bytes], kind: str = "") -> bytes:
    """Reuse the bytes of an earlier round, or make them. `description` has all they depend on."""
    if kept is None:
        return make()
    if (key := kind + hashlib.sha256(description.encode()).hexdigest()) not in kept:
        kept[key] = make()
    return kept[key]


def of_the_graph(description: str, make: Callable[[], Value], tensors: Sequence[object]) -> Value:
    """Remember what does not depend on the backend. The value may refer to these tensors."""
    if kept is None:
        return make()

    def pickled() -> bytes:
        _Pickler(file := io.BytesIO(), tensors).dump(make())
        return file.getvalue()

    value: Value = _Unpickler(remember(description, pickled, _OF_THE_GRAPH), tensors).load()
    return value


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: Sequence[object]) -> None:
        super().__init__(file)
        self._places = {id(tensor): place for place, tensor in enumerate(tensors)}

    def persistent_id(self, each: object) -> int | None:
        return self._places.get(id(each))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, place: int) -> object:
        return self._tensors[place]


def once(description: str, check: Callable[[], None]) -> None:
    """Run a check of results, unless it passed in an earlier round."""

    def passed() -> bytes:
        check()
        return b""

    remember(description, passed, _OF_THE_GRAPH)


def about_the_graph(of_another: dict[str, bytes]) -> dict[str, bytes]:
    """Take from what one case keeps all that holds for another case of the same graph."""
    return {key: value for key, value in of_another.items() if key.startswith(_OF_THE_GRAPH)}
