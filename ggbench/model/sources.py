"""Finds a model's header: in a file, in its parts, on the Hugging Face hub, or by name."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeAlias

from ggbench.backends.registry import install_command
from ggbench.files import expand_home
from ggbench.model.header import MAX_TENSORS, Header, KeyValue, StoredTensor, read_header
from ggbench.model.known import KNOWN_MODELS
from ggbench.ops.errors import InputError, unknown

MAX_FILES = 1 << 10
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf[^/\\]*$)")
_HUB_PAGE = re.compile(
    r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+).*"
)
Opener: TypeAlias = Callable[[str], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class Model:
    name: str
    header: Header
    has_own_types: bool = True  # a model that we know by name has none
    files: tuple[Path, ...] = ()  # on this machine
    is_whole: bool = False  # whether they hold all its weights

    @property
    def whole_file(self) -> Path | None:
        """The file to give llama.cpp, if the model is whole. Of several, it takes the first."""
        return self.files[0] if self.is_whole else None

    def protect(self, *written: Path | None) -> None:
        for path in (path for path in written if path and path.is_file()):
            if any(map(path.samefile, self.files)):
                raise InputError(f"{path} is the model, which would be lost. Name another file.")


def find_model(text: str) -> Model:
    if page := _HUB_PAGE.fullmatch(text):
        text = f"hf://{page[1]}@{page[2]}/{page[3]}"
    if text.startswith("hf://"):
        return _from_files(text, _open_on_hub)
    path, name = expand_home(Path(text)), text.lower().replace("_", "-")
    if name in KNOWN_MODELS and not path.is_file():
        return Model(name, KNOWN_MODELS[name].header(), has_own_types=False)
    if not path.exists() and path.name == text and path.suffix.lower() != ".gguf":
        raise InputError(f"{unknown('model', text, KNOWN_MODELS)} Or name a GGUF file.")
    return _from_files(str(path), _open_here)


def _from_files(location: str, open_file: Opener) -> Model:
    """Read a model from its files. If it is split, any one file leads to the others."""
    is_whole = open_file is _open_here

    def read(part: str) -> Header:
        nonlocal is_whole
        with open_file(part) as file:
            header, size_bytes = read_header(file, part)
            is_whole = is_whole and file.seek(0, io.SEEK_END) >= size_bytes
        return header

    header, parts = read(location), [location]
    if (count := header.number("split.count")) > 1:
        parts = _parts(location, count)
        header = _joined([header if part == location else read(part) for part in parts], location)
    if not header.tensors:
        raise InputError(
            f"{location} has no tensors, as in a vocabulary file. Name a model's file."
        )
    if (kind := header.value("general.type")) in ("adapter", "mmproj", "imatrix"):
        what = {"adapter": "a LoRA adapter", "mmproj": "a projector for images or sound"}
        raise InputError(
            f"{location} is {what.get(kind, 'an importance matrix')}. Name the model's own file."
        )
    name = header.value("general.name")
    if not (isinstance(name, str) and name.strip()):
        name = Path(location).name.encode(errors="replace").decode()
    files = tuple(Path(part).absolute() for part in parts if open_file is _open_here)
    return Model(name, header, files=files, is_whole=is_whole)


def _parts(location: str, count: int) -> list[str]:
    if count > MAX_FILES or not (found := _SPLIT.search(location)) or int(found[1]) != count:
        raise InputError(
            f"{location} is one of {count:,} files, but its name does not lead to the others. Name "
            f"them as in model-00001-of-{min(count, MAX_FILES):05}.gguf."
        )
    return [_SPLIT.sub(f"-{n:05}-of-{count:05}", location) for n in range(1, count + 1)]


def _joined(parts: list[Header], location: str) -> Header:
    entries: dict[str, KeyValue] = {}
    tensors: dict[str, StoredTensor] = {}
    for part in parts:
        entries = {**part.entries, **entries}
        tensors |= part.tensors
    if len(tensors) > MAX_TENSORS:
        raise InputError(f"{location} has over {MAX_TENSORS:,} tensors. Name another model.")
    return Header({key: e for key, e in entries.items() if not key.startswith("split.")}, tensors)


@contextmanager
def _open_here(location: str) -> Iterator[IO[bytes]]:
    path = Path(location)
    try:
        if not path.is_file():
            advice = "Name a model's .gguf file."
            if _SPLIT.search(location):
                advice = "A split model needs at least the first megabytes of each of its files."
            raise InputError(f"{path} is no file. {advice}")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


@contextmanager
def _open_on_hub(location: str) -> Iterator[IO[bytes]]:
    if location.rstrip("/").count("/") < 4:
        raise InputError(f"{location} names no file. Write hf://ORG/REPO/FILE.gguf.")
    try:
        from huggingface_hub import HfFileSystem
    except ImportError:
        raise InputError(
            f"hf:// needs the package huggingface_hub. {install_command('hub')}"
        ) from None
    try:
        # Each read is then one request for just those bytes.
        with HfFileSystem().open(location, "rb", cache_type="none") as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # the network's errors share no class
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"cannot fetch {location}: {cause}. Check the name, and for a gated or private model "
            "run `hf auth login`."
        ) from error
