"""The header of a GGUF file: reading one, which is not trusted, and writing one.

The `gguf` package reads only whole files, and takes many seconds over a large vocabulary.
"""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO, Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ggbench.ops.errors import InputError, quoted
from ggbench.ops.tensors import MAX_ELEMENTS

MAX_TENSORS, MAX_KEYS, MAX_HEADER_BYTES = 1 << 16, 1 << 14, 1 << 28
MAX_ITEMS = 1 << 22  # strings and arrays within arrays, in the whole header
MAX_TEXT_BYTES, MAX_DEPTH = 1 << 26, 4
_DECODED_BYTES = _DECODED_NUMBERS = 1024  # vocabularies and templates are only copied
_FIRST_READ_BYTES = 1 << 20
_VERSIONS = 2, 3
_UINT32, _FLOAT32, _STRING, _ARRAY = 4, 6, 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LONGEST_BLOCK = 256


class StoredType(NamedTuple):
    name: str
    code: int
    elements: int  # that take `size_bytes`
    size_bytes: int

    @classmethod
    def named(cls, name: str) -> "StoredType | None":
        kind = GGMLQuantizationType.__members__.get(name.upper())
        return None if kind is None else cls(name.lower(), int(kind), *GGML_QUANT_SIZES[kind])


F32, F16 = StoredType("f32", 0, 1, 4), StoredType("f16", 1, 1, 2)


class StoredTensor(NamedTuple):
    kind: StoredType
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * self.kind.size_bytes // self.kind.elements


class KeyValue(NamedTuple):
    """A key's value, which is None if it is long, and its bytes in the file."""

    value: Any
    encoded: bytes

    @classmethod
    def of(cls, value: int | float | str) -> "KeyValue":
        if isinstance(value, str):
            return cls(value, struct.pack("<I", _STRING) + _encoded_text(value))
        kind = _UINT32 if isinstance(value, int) else _FLOAT32
        return cls(value, struct.pack(f"<I{_NUMBERS[kind]}", kind, value))

    def picking(self, places: list[int]) -> "KeyValue":
        """Copy this array of numbers, keeping only the items at those places."""
        kind = struct.unpack_from("<I", self.encoded, 4)[0]
        items = tuple(self.value[place] for place in places)
        layout = f"<IIQ{len(items)}{_NUMBERS[kind]}"
        return type(self)(items, struct.pack(layout, _ARRAY, kind, len(items), *items))


@dataclass(frozen=True, eq=False)
class Header:
    entries: Mapping[str, KeyValue]
    tensors: Mapping[str, StoredTensor]

    def value(self, key: str) -> Any:
        """Look up a key, or give None. A leading dot stands for the architecture's prefix."""
        entry = self.entries.get(self.architecture + key if key.startswith(".") else key)
        return entry.value if entry else None

    def number(self, key: str) -> int:
        """Look up a whole number, or the largest if each layer has one. A missing key gives 0."""
        value = self.value(key)
        values = value if isinstance(value, tuple) else [value]
        return max((each for each in values if type(each) is int and each > 0), default=0)

    @property
    def architecture(self) -> str:
        return str(self.value("general.architecture") or "unknown")

    @property
    def alignment(self) -> int:
        return self.number("general.alignment") or 32

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors.values())

    @property
    def file_bytes(self) -> int:
        return len(self.encoded()) + sum(self.padded(t.size_bytes) for t in self.tensors.values())

    def padded(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % self.alignment

    def with_types(self, kinds: Mapping[str, StoredType]) -> "Header":
        tensors = {n: t._replace(kind=kinds.get(n, t.kind)) for n, t in self.tensors.items()}
        return replace(self, tensors=tensors)

    def encoded(self) -> bytes:
        """Encode everything that precedes the weights in a single GGUF file."""
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.tensors), len(self.entries))]
        parts += [_encoded_text(key) + entry.encoded for key, entry in self.entries.items()]
        offset = 0
        for name, (kind, shape) in self.tensors.items():
            place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind.code, offset)
            parts.append(_encoded_text(name) + place)
            offset += self.padded(self.tensors[name].size_bytes)
        data = b"".join(parts)
        return data.ljust(self.padded(len(data)), b"\0")


def layer_of(tensor_name: str) -> tuple[int | None, str]:
    """Split a tensor's name into its layer's number, if any, and its name within the layer."""
    found = re.fullmatch(r"blk\.([0-9]{1,9})\.(.*)", tensor_name)
    return (int(found[1]), found[2]) if found else (None, tensor_name)


def read_header(file: IO[bytes], title: str) -> tuple[Header, int]:
    """Read the header, and little more. Also give the size that the whole file must have."""
    data = file.read(_FIRST_READ_BYTES)
    if not data.startswith(b"GGUF"):
        raise InputError(f"{title} {_what_else(data)}")
    while True:
        try:
            return _Parser(title, data).parse()
        except struct.error:
            if len(data) >= MAX_HEADER_BYTES:
                raise InputError(f"{title} has a header of over 256 MiB. Name another.") from None
            if not (more := file.read(len(data))):
                raise InputError(
                    f"{title} is cut short within its header. Fetch more of it; 20 MB is usually "
                    "enough."
                ) from None
            data += more


def _what_else(start: bytes) -> str:
    convert = "Convert the model with llama.cpp's convert_hf_to_gguf.py, or fetch a GGUF of it."
    if not start:
        return "is empty. Fetch it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or name it as hf://..."
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "is a web page, not the model. Fetch the file from its download link."
    if start[8:10] == b'{"':
        return f"is a safetensors file. {convert}"
    if start.startswith(b"PK"):
        return f"is a zip archive, as PyTorch saves them. {convert}"
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return "has the format that came before GGUF. Fetch a GGUF of the model."
    if start.lstrip().startswith(b"{"):
        return "is JSON, not a model. Name the model's .gguf file."
    return "is no GGUF file: it does not start with GGUF. Name one."


def _encoded_text(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


class _Parser:
    """Parses a GGUF header from bytes. Reading past their end raises struct.error."""

    def __init__(self, title: str, data: bytes) -> None:
        self._title, self._data, self._at, self._items = title, data, 4, 0

    def parse(self) -> tuple[Header, int]:
        if (version := self._number("I")) not in _VERSIONS:
            what = "is big-endian" if version and not version % 65536 else f"has version {version}"
            raise InputError(
                f"{self._title} {what}, and ggbench reads little-endian GGUF of version "
                f"{' or '.join(map(str, _VERSIONS))}. Convert the model again, or upgrade ggbench."
            )
        tensor_count, key_count = self._count("tensors", MAX_TENSORS), self._count("keys", MAX_KEYS)
        entries = {self._name(): self._entry() for _ in range(key_count)}
        places: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(tensor_count):
            if (name := self._name()) in places:
                raise self._damaged(f"it has the tensor {quoted(name)} twice")
            shape = self._numbers("Q", self._count("axes of a tensor", 4, "I"))
            if not shape or not 0 < math.prod(shape) <= MAX_ELEMENTS:
                raise self._damaged(f"{quoted(name)} cannot have the shape {shape}")
            places[name] = shape, self._number("I"), self._number("Q")
        kinds = self._types(list(places.values()))
        tensors = {
            name: StoredTensor(kinds[code], shape) for name, (shape, code, _) in places.items()
        }
        header = Header(entries, tensors)
        if header.alignment > _FIRST_READ_BYTES:
            raise self._damaged(f"it aligns tensors to {header.alignment:,} bytes")
        ends = (places[name][2] + tensor.size_bytes for name, tensor in tensors.items())
        return header, header.padded(self._at) + max(ends, default=0)

    def _types(self, places: list[tuple[tuple[int, ...], int, int]]) -> dict[int, StoredType]:
        """Map type codes to types. One newer than the `gguf` package is sized from the offsets."""
        kinds = {
            int(kind): StoredType(kind.name.lower(), int(kind), *sizes)
            for kind, sizes in GGML_QUANT_SIZES.items()
        }
        largest_first = sorted(pairwise(places), key=lambda pair: -math.prod(pair[0][0]))
        for (shape, code, offset), (_, _, next_offset) in largest_first:
            size_bytes = (next_offset - offset) * _LONGEST_BLOCK // math.prod(shape)
            if code not in kinds and size_bytes > 0:
                kinds[code] = StoredType(f"type {code}", code, _LONGEST_BLOCK, size_bytes)
        for code in {code for _, code, _ in places} - kinds.keys():
            raise InputError(
                f"{self._title} has the tensor type {code}, which is unknown here. "
                "Try: pip install --upgrade gguf"
            )
        return kinds

    def _entry(self) -> KeyValue:
        start = self._at
        value = self._value(self._number("I"))
        return KeyValue(value, self._data[start : self._at])

    def _value(self, kind: int, depth: int = 0) -> Any:
        """Read one value. A long one is skipped, and gives None."""
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            length = self._count("bytes in a text", MAX_TEXT_BYTES)
            return self._text(length) if length <= _DECODED_BYTES else self._skip(length)
        if kind != _ARRAY:
            raise self._damaged(f"a value has the unknown type {kind}")
        if depth == MAX_DEPTH:
            raise self._damaged(f"its arrays nest over {MAX_DEPTH} deep")
        kind, count = self._number("I"), self._count("values in an array", MAX_TEXT_BYTES)
        if code := _NUMBERS.get(kind):
            if count <= _DECODED_NUMBERS:
                return self._numbers(code, count)
            return self._skip(count * struct.calcsize(code))
        self._items += count if kind == _STRING else 16 * count
        if self._items > MAX_ITEMS:
            raise self._damaged(f"its arrays hold over {MAX_ITEMS:,} items")
        if kind == _STRING:
            return self._skip_texts(count)
        for _ in range(count):
            self._value(kind, depth + 1)
        return None

    def _skip_texts(self, count: int) -> Any:
        """Skip an array of texts. A vocabulary has so many that this takes most of the time."""
        data, at, length_at = self._data, self._at, struct.Struct("<Q").unpack_from
        for _ in range(count):
            if (length := length_at(data, at)[0]) > MAX_TEXT_BYTES:
                raise self._damaged(f"it claims {length:,} bytes in a text")
            at += 8 + length
        return self._skip(at - self._at)

    def _name(self) -> str:
        return self._text(self._count("bytes in a name", _DECODED_BYTES))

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
        return InputError(f"{self._title} has a damaged header: {cause}. Fetch it again.")
