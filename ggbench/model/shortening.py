"""Makes a model with fewer layers, from whose time the whole model's follows.

Time is a fixed part plus a part for each layer. Layers may differ, so those that a longer stand-in
adds to the shortest one must be like the model's own in their tensors, types and cache.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ggbench.model.header import Header, KeyValue, StoredTensor, StoredType, layer_of
from ggbench.units import MIB

_LONGEST_PERIOD = 16
_MOST_FAILURES = 4
_ALIKE_WITHIN = 0.25


@dataclass(frozen=True)
class Ladder:
    """The lengths that a stand-in may have: `first` layers, plus any number of whole periods."""

    first: int
    period: int


class Layers:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._tensors: dict[int | None, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in header.tensors.items():
            number, own_name = layer_of(name)
            self._tensors[number][own_name] = tensor
        self._all = header.number(".block_count")
        self._kinds = [
            frozenset((name, tensor.shape) for name, tensor in self._tensors[number].items())
            for number in range(min(self._all, len(header.tensors)))
        ]
        # Layers at the end that draft further tokens are not run, but a file must have them.
        self.count = len(self._kinds) - header.number(".nextn_predict_layers")

    def shortened(self, count: int, first: int = 0) -> Header:
        """Make the header of this model with only `count` layers.

        A mix gives some layers finer types. So all but the last `first` get an even sample of
        the model's types, and those get the commonest, as they do in the shortest stand-in.
        """
        if count >= self.count:
            return self._header
        kept = [*range(count), *range(self.count, self._all)]
        tensors = dict(self._tensors[None])
        for new_number, number in enumerate(kept):
            for name, tensor in self._tensors[number].items():
                kind = (
                    self._sampled_type(name, number, count - first)
                    if number < count
                    else tensor.kind
                )
                tensors[f"blk.{new_number}.{name}"] = tensor._replace(kind=kind)
        entries = dict(self._header.entries)
        for key, entry in entries.items():
            is_own = key.startswith(f"{self._header.architecture}.")
            if is_own and isinstance(entry.value, tuple) and len(entry.value) == self._all:
                entries[key] = entry.picking(kept)
        entries[f"{self._header.architecture}.block_count"] = KeyValue.of(len(kept))
        return replace(self._header, entries=entries, tensors=tensors)

    def find_ladder(self, cache_bytes: Callable[[int], int | None]) -> Ladder | None:
        """`cache_bytes` gives llama.cpp's cache for a number of layers, or None if it refuses them.

        The cache is what shows a pattern that the tensors do not, such as sliding windows.
        """
        whole, failures = cache_bytes(self.count), 0
        for first, period in self._candidates():
            short, long = cache_bytes(first), cache_bytes(first + period)
            if whole is None or short is None or long is None:
                if (failures := failures + 1) == _MOST_FAILURES:
                    return None
            elif is_alike((long - short) / period, (whole - short) / (self.count - first), MIB):
                return Ladder(first, period)
        return None

    def _candidates(self) -> Iterator[tuple[int, int]]:
        # llama.cpp aborts on a hybrid model that lacks one of its sorts of layer.
        sorts = [frozenset(name for name, _ in kind) for kind in self._kinds[: self.count]]
        fewest = max((sorts.index(s) + 1 for s, n in Counter(sorts).items() if n > 1), default=1)
        for total in range(3, min(self.count, 2 * _LONGEST_PERIOD)):
            for first in range(fewest, total - 1):
                added, rest = (
                    Counter(self._kinds[first:total]),
                    Counter(self._kinds[first : self.count]),
                )
                period = total - first
                # In a prompt the last layer does less, so both stand-ins must end alike.
                if self._kinds[first - 1] == self._kinds[total - 1] and all(
                    is_alike(added[kind] / period, count / (self.count - first))
                    for kind, count in rest.items()
                ):
                    yield first, period

    def _sampled_type(self, name: str, number: int, sampled: int) -> StoredType:
        shape = self._tensors[number][name].shape
        alike = [
            (layer, tensor.kind)
            for layer in range(self.count)
            if (tensor := self._tensors[layer].get(name)) and tensor.shape == shape
        ]
        kinds = sorted(kind for _, kind in alike)
        if number >= sampled:
            return Counter(kinds).most_common(1)[0][0]
        places = [layer for layer, _ in alike if layer < sampled]
        return kinds[int((places.index(number) + 0.5) / len(places) * len(kinds))]


def is_alike(part: float, whole: float, rounding: float = 0) -> bool:
    return abs(part - whole) <= _ALIKE_WITHIN * whole + rounding
