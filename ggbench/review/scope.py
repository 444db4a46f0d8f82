"""Works out what a change touches, and which of that this review cannot exercise."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ggbench.review.builds import compiled_files
from ggbench.review.machine_code import libraries_differ
from ggbench.review.reach import Reach, find_reach
from ggbench.review.record import Gap
from ggbench.review.sources import TESTS_SOURCE, Sources, ggml_parts, is_code, is_script

_NEEDS_A_MODEL = "Only llama.cpp's programs run that. Add --model llama-3.2-1b."
_NO_OP_USES_IT = "No op uses that. Add --model llama-3.2-1b if llama.cpp does."
_NOT_COMPILED = "This build leaves that out. Use a machine or a --cmake-arg that compiles it."
_NOT_REVIEWED = "A review runs only ggml and llama.cpp's own library. Test that in another way."
_OTHER_MODEL = "That serves another architecture. Give --model a model of that one."
_LLAMA_LIBRARY = "src/", "include/", "cmake/", "CMakeLists.txt"
# A backend's folder, with the other libraries and devices that its code serves.
_ALSO_SERVES = {"cuda": ("hip", "musa", "rocm"), "hip": ("rocm",), "metal": ("mtl",)}


@dataclass(frozen=True)
class Scope:
    ggml_differs: bool
    llama_differs: bool  # and a model runs it
    tests_differ: bool = False
    reach: Reach = field(default_factory=Reach)
    gaps: Sequence[Gap] = ()


def scope_of_builds(folders: Sequence[Path], has_model: bool) -> Scope:
    """Without the sources, any op may have changed."""
    ggml, llama = (libraries_differ(folders, stem, []) for stem in ("ggml", "llama"))
    gaps = [Gap(names=["libllama"], why=_NEEDS_A_MODEL)] if llama and not has_model else []
    return Scope(ggml, llama and has_model, reach=Reach(is_general=ggml), gaps=gaps)


class Edits:
    """The files whose code the change has edited, and where that code runs."""

    def __init__(
        self,
        sides: Sequence[Sources],
        folders: Sequence[Path],
        device: str,
        architecture: str | None,
    ) -> None:
        """`folders` hold the two sides' libraries. `architecture` is the model's, if one is run."""
        self._old, self._new = sides
        self._folders, self._device, self._architecture = folders, device.lower(), architecture
        self._names = sorted(self._old.files.keys() | self._new.files.keys())
        self._prefix = self._new.prefix
        self._backends = {
            found[1] for name in self._names if (found := re.search(r"src/ggml-(\w+)/", name))
        }
        lists = [compiled_files(folder.parent) for folder in folders]
        self._compiled = {name for each in lists for name in each or ()}

    def scope(self) -> Scope:
        changed = [n for n in self._names if self._old.files.get(n) != self._new.files.get(n)]
        edited = [name for name in changed if self._is_edited(name)]
        idle = {name: why for name in edited if (why := self._why_idle(name))}
        live = [name for name in edited if name not in idle and name != TESTS_SOURCE]
        lines = [(self._old.text(n).split("\n"), self._new.text(n).split("\n")) for n in changed]

        in_ggml = [name for name in live if self._is_ggmls(name)]
        in_llama = [name for name in live if name not in in_ggml]
        ggml_differs = bool(in_ggml) and libraries_differ(self._folders, "ggml", lines)
        llama_differs = bool(in_llama) and libraries_differ(self._folders, "llama", lines)
        without_effect = ([] if ggml_differs else in_ggml) + ([] if llama_differs else in_llama)
        idle |= {name: _NOT_COMPILED for name in without_effect if self._has_edited_branch(name)}

        reach = Reach()
        if ggml_differs:
            running = (n for n in self._names if self._is_ggmls(n) and not self._why_idle(n))
            code = {name for name in running if is_code(name)} | {*in_ggml}
            reach = find_reach(self._old, self._new, in_ggml, code)
        by_reason = defaultdict(list)
        for name, why in idle.items():
            by_reason[why].append(name)
        gaps = [Gap(names=names, why=why) for why, names in by_reason.items()]
        if reach.unused and self._architecture is None:
            gaps.append(Gap(names=[*reach.unused], why=_NO_OP_USES_IT))
        return Scope(ggml_differs, llama_differs, TESTS_SOURCE in edited, reach, gaps)

    def _is_edited(self, name: str) -> bool:
        """Whether more than its comments and spacing have changed."""
        may_make_code = self._is_ggmls(name) and not name.endswith(".md")
        if not (is_code(name) or is_script(name) or may_make_code):
            return False
        return self._old.code(name).split() != self._new.code(name).split()

    def _is_ggmls(self, name: str) -> bool:
        return name.startswith(ggml_parts(self._prefix))

    def _why_idle(self, name: str) -> str | None:
        """Say why this review does not run a file's code, or give None if it does."""
        if self._is_ggmls(name):
            return self._why_idle_in_ggml(name)
        if name == TESTS_SOURCE:
            return None
        if not (self._prefix and name.startswith(_LLAMA_LIBRARY)):
            return _NOT_REVIEWED
        if self._architecture is None:
            return _NEEDS_A_MODEL
        path = PurePosixPath(name)
        is_one_models = path.match("src/models/*.cpp") and not path.stem.endswith("-base")
        is_ours = path.stem.replace("_", "-") == self._architecture.replace("_", "-")
        return _OTHER_MODEL if is_one_models and not is_ours else None

    def _why_idle_in_ggml(self, name: str) -> str | None:
        found = re.match(r"(?:src|include)/ggml-(\w+)(?:/|\.h$)", name.removeprefix(self._prefix))
        if not (found and (backend := found[1]) in self._backends):
            return None
        kinds = backend, *_ALSO_SERVES.get(backend, ())
        if not any(any(self._folders[1].glob(f"*ggml-{kind}*")) for kind in kinds):
            return f"This build lacks that backend. Add --cmake-arg -DGGML_{backend.upper()}=ON."
        if not self._device.startswith(kinds):
            choice = backend if backend in ("cpu", "cuda") else f"with a device of {backend}"
            return f"The review ran on {self._device}. Add --device {choice}."
        return _NOT_COMPILED if backend == "cpu" and self._is_left_out(name) else None

    def _is_left_out(self, name: str) -> bool:
        """Whether a file is for another kind of processor. A header goes with its folder."""
        path = PurePosixPath(name)
        if not self._compiled or path.parent.name == "include":
            return False
        if path.suffix in (".c", ".cpp"):
            return name not in self._compiled
        return not any(PurePosixPath(each).parent == path.parent for each in self._compiled)

    def _has_edited_branch(self, name: str) -> bool:
        is_cmake = name.endswith((".cmake", "CMakeLists.txt"))
        return is_cmake or _under_if(self._old.code(name)) != _under_if(self._new.code(name))


def _under_if(code: str) -> list[str]:
    """The words that stand between an #if and its #endif."""
    words, depth = [], 0
    for line in code.splitlines():
        directive = line.replace(" ", "")
        depth += directive.startswith("#if") - directive.startswith("#endif")
        words += line.split() if depth > 0 else []
    return words
