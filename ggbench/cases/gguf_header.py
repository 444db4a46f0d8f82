"""Reads the header of a GGUF file, and no weight. Nothing in it is trusted."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ggbench.ops.errors import InputError, quoted
from ggbench.ops.tensors import MAX_ELEMENTS

MAX_TENSORS, MAX_KEYS, MAX_FILES = 1 << 16, 1 << 14, 1 << 10
MAX_ITEMS = 1 << 22  # strings and arrays within arrays, in the whole header
MAX_TEXT_BYTES, MAX_DEPTH = 1 << 26, 4
_KEPT_BYTES, _KEPT_NUMBERS = 1024, 1024  # vocabularies and templates are passed over
_VERSIONS = 2, 3
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf)")


class StoredTensor(NamedTuple):
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # of four axes

    @property
    def size_bytes(self) -> int:
        elements, size_bytes = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // elements * size_bytes


@dataclass(frozen=True)
class ModelHeader:
    name: str
    keys: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @property
    def architecture(self) -> str:
        return str(self.keys.get("general.architecture", "unknown"))

    def value(self, key: str) -> Any:
        """The architecture's, or None."""
        return self.keys.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> int:
        """The architecture's whole number, or the largest of its layers'. 0 if it has none."""
        value = self.value(key)
        values = value if isinstance(value, tuple) else [value]
        return max((each for each in values if type(each) is int and each > 0), default=0)


def read_header(path: Path) -> ModelHeader:
    """Of a split model, any one file leads to the others."""
    keys, tensors = _read_file(path)
    if type(count := keys.get("split.count")) is int and count > 1:
        keys, tensors = {}, {}
        for part in _parts(path, count):
            own_keys, own_tensors = _read_file(part)
            keys, tensors = own_keys | keys, tensors | own_tensors
            if len(tensors) > MAX_TENSORS:
                raise InputError(f"{path} has over {MAX_TENSORS:,} tensors. Name another model.")
    if not tensors:
        raise InputError(f"{path} has no tensors, as in a vocabulary file. Name a model's file.")
    name, file_name = keys.get("general.name"), path.name.encode(errors="replace").decode()
    return ModelHeader(name if isinstance(name, str) and name.strip() else file_name, keys, tensors)


def _parts(path: Path, count: int) -> list[Path]:
    if count > MAX_FILES or not (found := _SPLIT.search(path.name)) or int(found[1]) != count:
        raise InputError(
            f"{path} is one of {count:,} files, but its name does not lead to the others. Name "
            f"them as in model-00001-of-{min(count, MAX_FILES):05}.gguf."
        )
    names = (_SPLIT.sub(f"-{n:05}-of-{count:05}", path.name) for n in range(1, count + 1))
    parts = [path.with_name(name) for name in names]
    for missing in (part for part in parts if not part.is_file()):
        raise InputError(
            f"{path} is one of {count} files, and {missing.name} is not beside it. Fetch at least "
            "the first megabytes of each."
        )
    return parts


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        if not path.is_file():
            raise InputError(f"{path} is no file. Name a model's .gguf file.")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path} is no GGUF file: it does not start with GGUF. Name one.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).parse()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except struct.error:
        raise InputError(
            f"{path} is cut short within its header. Fetch more of it; 20 MB is usually enough."
        ) from None


class _Parser:
    """Reading past the end raises struct.error."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at, self._items = path, data, 4, 0

    def parse(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        if (version := self._number("I")) not in _VERSIONS:
            what = "is big-endian" if version and not version % 65536 else f"has version {version}"
            raise InputError(
                f"{self._path} {what}, and ggbench reads little-endian GGUF of version "
                f"{' or '.join(map(str, _VERSIONS))}. Convert the model again, or upgrade ggbench."
            )
        tensor_count, key_count = self._count("tensors", MAX_TENSORS), self._count("keys", MAX_KEYS)
        keys = {self._name(): self._value(self._number("I")) for _ in range(key_count)}
        tensors: dict[str, StoredTensor] = {}
        for _ in range(tensor_count):
            if (name := self._name()) in tensors:
                raise self._damaged(f"it has the tensor {quoted(name)} twice")
            tensors[name] = self._tensor(name)
        return keys, tensors

    def _tensor(self, name: str) -> StoredTensor:
        axes = self._count("axes of a tensor", 4, "I")
        shape, code = (*self._numbers("Q", axes), 1, 1, 1, 1)[:4], self._number("I")
        self._number("Q")  # where its weights lie
        if code not in GGML_QUANT_SIZES:
            raise InputError(
                f"{self._path} gives {quoted(name)} the type number {code}, which is unknown "
                "here. Try: pip install --upgrade gguf"
            )
        kind = GGMLQuantizationType(code)
        if not 0 < math.prod(shape) <= MAX_ELEMENTS or shape[0] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"{quoted(name)} cannot be {kind.name} of shape {shape}")
        return StoredTensor(kind, shape)

    def _value(self, kind: int, depth: int = 0) -> Any:
        """None for what is long."""
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            length = self._count("bytes in a text", MAX_TEXT_BYTES)
            return self._text(length) if length <= _KEPT_BYTES else self._skip(length)
        if kind != _ARRAY:
            raise self._damaged(f"a value has the unknown type {kind}")
        if depth == MAX_DEPTH:
            raise self._damaged(f"its arrays nest over {MAX_DEPTH} deep")
        kind, count = self._number("I"), self._count("values in an array", MAX_TEXT_BYTES)
        if code := _NUMBERS.get(kind):
            is_short = count <= _KEPT_NUMBERS
            return (
                self._numbers(code, count)
                if is_short
                else self._skip(count * struct.calcsize(code))
            )
        self._items += count if kind == _STRING else 16 * count
        if self._items > MAX_ITEMS:
            raise self._damaged(f"its arrays hold over {MAX_ITEMS:,} items")
        if kind == _STRING:
            return self._skip_texts(count)
        for _ in range(count):
            self._value(kind, depth + 1)
        return None

    def _skip_texts(self, count: int) -> Any:
        """A vocabulary has hundreds of thousands, so this loop is most of the time."""
        data, at, length_at = self._data, self._at, struct.Struct("<Q").unpack_from
        for _ in range(count):
            if (length := length_at(data, at)[0]) > MAX_TEXT_BYTES:
                raise self._damaged(f"it claims {length:,} bytes in a text")
            at += 8 + length
        return self._skip(at - self._at)

    def _name(self) -> str:
        return self._text(self._count("bytes in a name", _KEPT_BYTES))

    def _text(self, length: int) -> str:
        return bytes(self._number(f"{length}s")).decode(errors="replace")

    def _skip(self, size_bytes: int) -> Any:
        self._at += size_bytes
        self._numbers("x", 0)  # fails past the end

    def _count(self, what: str, limit: int, code: str = "Q") -> int:
        if (count := int(self._number(code))) > limit:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, "")[0]

    def _numbers(self, code: str, count: int | str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout := f"<{count}{code}", self._data, self._at)
        self._at += struct.calcsize(layout)
        return values

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._path} has a damaged header: {cause}. Fetch it again.")
