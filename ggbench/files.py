"""Writing files so that a failure loses nothing."""

import contextlib
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from pathlib import Path

from ggbench.ops.errors import InputError


def expand_home(path: Path) -> Path:
    """Expand a `~`, which shells leave after `=`. Unlike pathlib's method, this never raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ggbench")


def content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a reader sees the old or the new, never a part. Streams are added to."""
    try:
        if (stream := _stream(path)) is not None:
            with open(stream, "wb", closefd=isinstance(stream, Path)) as file:
                file.write(content)
            return
        target = path.resolve()
        temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(path, error) from error


def require_writable(path: Path) -> None:
    """Refuse now a file that could not be written after the measuring."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        if _stream(path) is None:
            if not path.parent.exists():
                raise InputError(
                    f"cannot write {path}: there is no folder {path.parent}. Create it."
                )
            if path.exists():
                path.open("ab").close()  # replacing it would ignore that it is read-only
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise _cannot_write(path, error) from error


def _stream(path: Path) -> int | Path | None:
    """Find the descriptor, pipe or device that the path names. These cannot be replaced."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    named = [int(path.name)] if path.parent.name == "fd" and path.name.isdigit() else []
    for descriptor in (*named, 1, 2):
        with contextlib.suppress(OSError):  # it is closed
            if os.path.samestat(found, os.fstat(descriptor)):
                return descriptor
    return None if stat.S_ISREG(found.st_mode) else path


def create_folder(folder: Path, advice: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. {advice}") from error


def _cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot write {path}: {error.strerror}. Choose another place.")
