"""Finds libggml below a folder. This loads nothing."""

import hashlib
import importlib.util
import re
from pathlib import Path

from ggbench.backends import system
from ggbench.backends.protocol import UnavailableError
from ggbench.backends.registry import install_command
from ggbench.ops.errors import InputError

BUILD_TYPE = "ggml build type"  # its key among a case's versions
_MAX_FOLDERS = 20_000


def find_library(given: Path) -> Path:
    """The one libggml at or below `given`, as an absolute path."""
    given = given.absolute()
    if given.is_file():
        return given
    if not given.is_dir():
        raise InputError(f"there is no folder {given}. Name a ggml or llama.cpp build folder.")
    found = libraries_below(given, "ggml")
    if not found:
        raise InputError(
            f"there is no {system.library_pattern('ggml')} below {given}. "
            "Build ggml with -DBUILD_SHARED_LIBS=ON, and name the build folder."
        )
    # Links and installed copies of one build are no ambiguity.
    builds = {_build_contents(path): path for path in reversed(found)}
    if len(builds) > 1:
        folders = ", ".join(sorted(str(path.parent) for path in builds.values()))
        raise InputError(f"{given} holds several builds of ggml: {folders}. Name one of them.")
    return found[0]


def default_library() -> Path:
    """The one that the `ggml` extra installs. Its Python package is never imported."""
    package = importlib.util.find_spec("ggml")
    for folder in (package.submodule_search_locations or []) if package else []:
        if found := libraries_below(Path(folder), "ggml"):
            return found[0]
    raise UnavailableError(
        f"no ggml library is installed. {install_command('ggml')}, or pass --ggml-lib NAME=DIR."
    )


def build_type(library: Path) -> str | None:
    """Find the build type, which is known only in a CMake build tree.

    Visual Studio's and Xcode's trees name a folder after it.
    """
    for folder in library.parents[:4]:
        if (cache := folder / "CMakeCache.txt").is_file():
            text = cache.read_text(errors="replace")
            if re.search(
                rf"^CMAKE_CONFIGURATION_TYPES:.*\b{re.escape(library.parent.name)}\b", text, re.M
            ):
                return library.parent.name
            found = re.search(r"^CMAKE_BUILD_TYPE:\w+=(\w+)", text, re.M)
            return found[1] if found else None
    return None


def libraries_below(root: Path, name: str) -> list[Path]:
    """Find libraries, nearest first and at most one in each folder. `name` may hold wildcards."""
    found, folders = [], [root]
    for number, folder in enumerate(folders):
        if number == _MAX_FOLDERS:
            raise InputError(f"{root} has over {_MAX_FOLDERS:,} folders. Name the build's own.")
        found += sorted(filter(Path.is_file, folder.glob(system.library_pattern(name))))[:1]
        children = sorted(folder.glob("[!.]*/"))
        folders += [child for child in children if child.is_dir() and not child.is_symlink()]
    return found


def _build_contents(library: Path) -> frozenset[bytes]:
    """Hash all of a build's libraries. libggml alone is often the same when kernels differ."""
    parts = library.parent.glob(system.library_pattern("ggml*"))
    return frozenset(hashlib.sha256(part.read_bytes()).digest() for part in parts if part.is_file())
