"""One side's source files, and which of them are code."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath

from ggbench.review.record import Side

TESTS_PROGRAM = "test-backend-ops"
TESTS_SOURCE = f"tests/{TESTS_PROGRAM}.cpp"
_GGML_PARTS = "CMakeLists.txt", "cmake/", "include/", "src/"
_LLAMA_PARTS = *_GGML_PARTS, "LICENSE", "licenses/", "common/", "tools/", "vendor/"
_SHADERS = ".metal", ".comp", ".glsl", ".cl", ".wgsl"
_LIKE_C = ".c", ".cc", ".cpp", ".h", ".hpp", ".inc", ".inl", ".m", ".mm", ".cu", ".cuh", *_SHADERS
_STRING = r'"(?:\\.|[^"\\\n])*"' + r"|'(?:\\.|[^'\\\n])'"
_C_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_CMAKE_COMMENT = re.compile(rf"({_STRING})|#[^\n]*")


@dataclass(frozen=True)
class Sources:
    side: Side
    files: dict[str, bytes]  # by their paths in the project
    prefix: str  # of ggml's own paths: `ggml/` in llama.cpp, and nothing in ggml's repository

    @cached_property
    def digest(self) -> str:
        hashes = [(name, hashlib.sha256(self.files[name]).hexdigest()) for name in self.files]
        return hashlib.sha256(repr(sorted(hashes)).encode()).hexdigest()

    def to_build(self, with_llama: bool) -> "Sources":
        """Leave out what is not built, so that an edit to it costs no build."""
        parts = *ggml_parts(self.prefix), TESTS_SOURCE, *(_LLAMA_PARTS if with_llama else ())
        return replace(self, files={n: t for n, t in self.files.items() if n.startswith(parts)})

    def text(self, name: str) -> str:
        """A file's text, which is empty if this side lacks it."""
        return self.files.get(name, b"").decode(errors="replace")

    def code(self, name: str) -> str:
        """A file's text without its comments."""
        if not (is_code(name) or is_script(name)):
            return self.text(name)
        comment = _C_COMMENT if name.endswith(_LIKE_C) else _CMAKE_COMMENT
        return comment.sub(lambda found: found[1] or " ", self.text(name))


def ggml_parts(prefix: str) -> tuple[str, ...]:
    return tuple(prefix + part for part in _GGML_PARTS)


def is_code(name: str) -> bool:
    return name.endswith((*_LIKE_C, ".cmake")) or PurePosixPath(name).name == "CMakeLists.txt"


def is_script(name: str) -> bool:
    return name.endswith((".py", ".sh"))


def is_wanted(name: str, prefix: str) -> bool:
    """Whether a review may build the file, or must say that it has not."""
    return is_code(name) or is_script(name) or name.startswith((*ggml_parts(prefix), *_LLAMA_PARTS))
