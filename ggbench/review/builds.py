"""Builds ggml's shared libraries and the tree's programs, and keeps them in a cache.

All sources with the same arguments are built in one tree, so a change compiles only what it
touches, and at the same paths as its base. Each result is copied out under its content's hash.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import filelock

from ggbench.backends import limits, system
from ggbench.backends.cpu.target import Target
from ggbench.files import create_folder
from ggbench.listener import Listener
from ggbench.ops.errors import InputError
from ggbench.review.sources import TESTS_PROGRAM, Sources

MOST_TREES, MOST_BUILDS = 3, 8
_COMPILED = "compiled.json"
_COMPILERS = {"CC": "cc", "CXX": "c++", "CUDACXX": "nvcc"}
_VARIABLES = *_COMPILERS, "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS", "CMAKE_GENERATOR"
_SET_IN_GIT_HOOKS = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"
_PROGRESS = re.compile(r"\[ *(\d+)(?:/(\d+)|%)\]")
_ERROR = re.compile(r"\berror\b[^:]{0,12}:|undefined reference|^CMake Error", re.IGNORECASE)
# Around ggml, and with the defaults that llama.cpp gives it. A patch moves all the code after it,
# and a loop that then straddles two cache lines can take half as long again: hence the alignment.
_PROJECT = b"""cmake_minimum_required(VERSION 3.14)
project(review C CXX)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(GGML_LLAMAFILE_DEFAULT ON)
set(GGML_CUDA_GRAPHS_DEFAULT ON)
if(NOT MSVC)
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-falign-functions=64>")
endif()
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_link_options(LINKER:--build-id=none) # it would differ even if only line numbers do
endif()
add_subdirectory(tree/${REVIEW_GGML} ggml)
add_custom_target(review)
add_dependencies(review ggml ${REVIEW_PROGRAMS})
if(EXISTS ${CMAKE_SOURCE_DIR}/tree/tests/test-backend-ops.cpp AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    find_package(Threads REQUIRED)
    add_executable(test-backend-ops tree/tests/test-backend-ops.cpp)
    target_compile_features(test-backend-ops PRIVATE cxx_std_17)
    target_compile_options(test-backend-ops PRIVATE -O1) # more takes minutes, and it is not timed
    target_link_libraries(test-backend-ops PRIVATE ggml Threads::Threads)
    add_dependencies(review test-backend-ops)
endif()
if(REVIEW_PROGRAMS)
    option(LLAMA_BUILD_COMMON "" ON)
    option(LLAMA_BUILD_TOOLS "" ON)
    option(LLAMA_OPENSSL "" OFF)
    option(LLAMA_CURL "" OFF)
    add_subdirectory(tree llama)
    foreach(untimed llama-common common cpp-httplib)
        if(TARGET ${untimed} AND NOT MSVC)
            target_compile_options(${untimed} PRIVATE -O0)
        endif()
    endforeach()
endif()
"""


class BuildCache:
    def __init__(
        self,
        folder: Path,
        arguments: Sequence[str],
        listener: Listener,
        programs: Sequence[str] = (),
    ) -> None:
        """`programs` are those of llama.cpp that are built too."""
        if not shutil.which("cmake"):
            raise InputError("cmake is not installed. Install it, as with: pip install cmake")
        create_folder(folder, "Choose another --build-cache.")
        self._folder, self._arguments, self._listener = folder.resolve(), arguments, listener
        self._programs = programs

    def build(self, sources: Sources) -> Path:
        """The folder that holds its libraries and programs."""
        sources = sources.to_build(with_llama=bool(self._programs))
        built = self._folder / "builds" / _short_hash(self._setting, sources.digest)
        lock = filelock.FileLock(self._folder / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            self._listener.note("Waiting for another review's build.")
            lock.acquire()
        try:
            if not (is_kept := built.is_dir()):
                self._listener.note(f"Building {sources.side.title}.")
                self._make(sources, self._folder / "trees" / self._setting, built)
            os.utime(built)
            _keep_latest(built.parent, MOST_BUILDS)
        finally:
            lock.release()
        if is_kept:
            self._listener.note(f"Already built: {sources.side.title}.")
        return built

    @cached_property
    def _setting(self) -> str:
        """Hash everything but the sources that decides the machine code.

        That includes the processor, because ggml builds for the one that it finds.
        """
        programs = (shutil.which(os.environ.get(key, usual)) for key, usual in _COMPILERS.items())
        installed = [(path, Path(path).stat().st_mtime_ns) for path in programs if path]
        variables = [os.environ.get(name) for name in _VARIABLES]
        return _short_hash(self._options, _PROJECT, installed, variables, Target.host())

    @cached_property
    def _options(self) -> list[str]:
        chosen = "CMAKE_GENERATOR" in os.environ or any(a.startswith("-G") for a in self._arguments)
        generator = ["-GNinja"] if shutil.which("ninja") and not chosen else []
        return [
            *generator,
            "-DCMAKE_BUILD_TYPE=Release",
            *self._arguments,
            "-DBUILD_SHARED_LIBS=ON",
            f"-DREVIEW_PROGRAMS={';'.join(self._programs)}",
        ]

    def _make(self, sources: Sources, tree: Path, built: Path) -> None:
        source, build, log = tree / "source", tree / "build", tree / "build.log"
        files = {f"tree/{name}": content for name, content in sources.files.items()}
        _synchronise(source, files | {"CMakeLists.txt": _PROJECT})
        os.utime(tree)
        _keep_latest(tree.parent, MOST_TREES)
        # Else the last sources' option defaults and libraries would outlive them.
        for stale in (log, build / "CMakeCache.txt", *self._products(build)):
            stale.unlink(missing_ok=True)
        options = *self._options, f"-DREVIEW_GGML={sources.prefix}"
        self._cmake([*options, "-S", source, "-B", build], sources, log)
        parallel = "--parallel", str(limits.usable_cpus())
        self._cmake(
            ["--build", build, "--config", "Release", "--target", "review", *parallel], sources, log
        )
        unfinished = tree / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        (unfinished / "bin").mkdir(parents=True)
        for product in self._products(build):
            shutil.copy(product, unfinished / "bin", follow_symlinks=False)
        if (commands := build / "compile_commands.json").is_file():
            compiled = (Path(each["file"]) for each in json.loads(commands.read_bytes()))
            own = [path for path in compiled if path.is_relative_to(source / "tree")]
            names = [path.relative_to(source / "tree").as_posix() for path in own]
            (unfinished / _COMPILED).write_text(json.dumps(names))
        shutil.copy(build / "CMakeCache.txt", unfinished)  # for the record's build type
        built.parent.mkdir(exist_ok=True)
        unfinished.rename(built)

    def _products(self, build: Path) -> list[Path]:
        libraries = map(system.library_pattern, ("ggml*", "llama*"))
        programs = (
            name + ending for name in (TESTS_PROGRAM, *self._programs) for ending in ("", ".exe")
        )
        return [path for name in (*libraries, *programs) for path in build.glob(f"bin/**/{name}")]

    def _cmake(self, arguments: Sequence[str | Path], sources: Sources, log: Path) -> None:
        # ggml asks git for its commit, and must not hear of a repository around the cache.
        environment = {k: v for k, v in os.environ.items() if k not in _SET_IN_GIT_HOOKS}
        environment["GIT_CEILING_DIRECTORIES"] = str(log.parent)
        with (
            log.open("a", encoding="utf-8") as file,
            subprocess.Popen(
                ["cmake", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                encoding="utf-8",
                errors="replace",
            ) as process,
        ):
            for line in process.stdout or ():
                file.write(line)
                if done := _PROGRESS.match(line):
                    share = int(done[1]) / max(1, int(done[2] or 100))
                    self._listener.progress(share, f"building {sources.side.name}")
        if process.returncode:
            raise InputError(
                f"{sources.side.title} does not build:\n{_first_error(log)}\nThe whole log is {log}"
            )


def compiled_files(built: Path) -> list[str] | None:
    """The sources that a build compiled, or None if its generator does not tell."""
    path = built / _COMPILED
    return json.loads(path.read_bytes()) if path.is_file() else None


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _synchronise(folder: Path, files: dict[str, bytes]) -> None:
    """Make the folder hold just these files. Unchanged ones keep their date, to spare compiling."""
    wanted = {folder / name: content for name, content in files.items()}
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_file() and path not in wanted:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    for path, content in wanted.items():
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _keep_latest(folder: Path, count: int) -> None:
    ours = [path for path in folder.iterdir() if re.fullmatch("[0-9a-f]{16}", path.name)]
    for path in sorted(ours, key=lambda path: path.stat().st_mtime_ns)[:-count]:
        shutil.rmtree(path)


def _first_error(log: Path) -> str:
    """Quote the first error in a build log, with paths relative to the checkout.

    It takes three lines, because CMake's own errors go on below their first.
    """
    text = log.read_text(encoding="utf-8").replace(
        f"{(log.parent / 'source/tree').as_posix()}/", ""
    )
    lines = [line for line in text.splitlines() if line.strip()]
    first = next((n for n, line in enumerate(lines) if _ERROR.search(line)), max(0, len(lines) - 3))
    return "\n".join(f"  {line[:300]}" for line in lines[first : first + 3])
