"""llama.cpp's own programs: they say a mix's types, the memory on each device, and the speed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ggbench.backends import system
from ggbench.model.record import DeviceMemory
from ggbench.model.stand_in import ModelFile
from ggbench.model.turns import TurnTaker
from ggbench.ops.errors import InputError
from ggbench.units import MIB

BENCH, QUANTIZE, FIT = "llama-bench", "llama-quantize", "llama-fit-params"
HOW_TO_GET = (
    "Install llama.cpp, as with `brew install llama.cpp` or `conda install -c conda-forge "
    "llama.cpp`. Or build it with `cmake -B build && cmake --build build -j --target "
    f"{BENCH} {QUANTIZE} {FIT}`, and pass --ggml-lib mine=build."
)
_ADVICE = "Try a newer llama.cpp, or other options."
_PROGRAM_FOLDERS = ".", "bin", "bin/Release", "build/bin", "../bin"
_LISTED_TYPE = re.compile(r"^ *(\d+) +or +(\w+) *: *(?:alias for (\w+))?", re.M)
_NEW_TYPE = re.compile(r"^\[ *\d+/ *\d+\] +(\S+) .*-> .*\((\w+)\)$", re.M)
_CARD = re.compile(r"^ +(\S+): (.*) \(\d+ MiB, (\d+) MiB free\)$", re.M)
_MEMORY = re.compile(r"^(\S+) (\d+) (\d+) (\d+) *$", re.M)
_COMPUTE_BUFFER = re.compile(r"CPU compute buffer size = *(\d+)")
_FAULT = re.compile(r"error|failed|assert|invalid|what\(\)|^[0-9.]+ E ", re.I)
_LOADING_FAULT, _TRIES_FOR_A_CAUSE = re.compile(r" E llama_"), 8
_NO_FAULT = re.compile(r"[0-9.]+ [DI] |llama_model_loader: |terminate called")


class LlamaError(InputError):
    """One of the programs failed. The message is one line, with the cause."""


class NoLlamaError(InputError):
    """A program is missing."""


@dataclass(frozen=True)
class LlamaCard:
    name: str  # as llama.cpp calls it
    description: str
    free_bytes: int


@dataclass(frozen=True)
class Placement:
    """Everything about how a model is run, except its file."""

    device: str | None  # None leaves that to llama.cpp, and "none" is the processor alone
    threads: int
    kv_dtype: str
    split: tuple[str, ...] = ()  # the arguments with which llama.cpp divides it among devices

    @property
    def arguments(self) -> list[str]:
        device = ["-dev", self.device] if self.device else []
        return [*device, "-ctk", self.kv_dtype, "-ctv", self.kv_dtype, *self.split]


@dataclass(frozen=True, eq=False)
class LlamaCpp:
    """One installation or build."""

    name: str | None
    programs: dict[str, Path]
    timeout_s: float | None = None

    @classmethod
    def find(cls, name: str | None, folder: Path | None, timeout_s: float | None) -> "LlamaCpp":
        """Find the programs in a build, or on the PATH. A build must have its own llama-bench."""
        top = folder.parent if folder and folder.is_file() else folder
        own = os.pathsep.join(str(top / each) for each in _PROGRAM_FOLDERS) if top else None
        if top and not top.is_dir():
            raise InputError(f"there is no folder {top}. Name a llama.cpp build folder.")
        found = {program: shutil.which(program, path=own) for program in (BENCH, QUANTIZE, FIT)}
        found |= {each: found[each] or shutil.which(each) for each in (QUANTIZE, FIT)}
        if missing := [program for program, path in found.items() if not path]:
            where = f"{top} has no" if top else "the PATH has no"
            raise NoLlamaError(
                f"llama.cpp runs the model, and {where} {', '.join(missing)}. {HOW_TO_GET}"
            )
        return cls(name, {key: Path(str(path)).resolve() for key, path in found.items()}, timeout_s)

    @cached_property
    def ggml(self) -> Path | None:
        """The path of this build's ggml library, or None if that is linked statically."""
        folder = self.programs[BENCH].parent
        beside = (folder, folder.parent / "lib", folder.parent / "lib64")
        return next(
            (f for each in beside for f in sorted(each.glob(system.library_pattern("ggml")))), None
        )

    @cached_property
    def mixes(self) -> dict[str, tuple[str, int]]:
        """Map each quantiser type's name, in capitals, to its own name and its number."""
        done = self._run(QUANTIZE, ["--help"], may_fail=True)
        if not (listed := _LISTED_TYPE.findall(done.stdout + done.stderr)):
            raise LlamaError(f"{QUANTIZE} lists no types: {_cause(done)}. Install it again.")
        return {name.upper(): (alias or name, int(code)) for code, name, alias in listed}

    @property
    def cards(self) -> list[LlamaCard]:
        """The devices with memory of their own, which leaves out accelerators such as BLAS."""
        return [device for device in self._devices if device.free_bytes]

    def types_under(self, mix: str, file: ModelFile) -> dict[str, str]:
        """Find the new type of each tensor that the mix converts."""
        done = self._run(QUANTIZE, ["--dry-run", file.path, mix], file)
        return dict(_NEW_TYPE.findall(done.stderr))

    def quantise_embedding(self, kind: str, source: ModelFile, target: ModelFile) -> None:
        arguments = ["--token-embedding-type", kind, source.path, target.path, "Q8_0"]
        self._run(QUANTIZE, arguments, source, target)

    def split(self, file: ModelFile, placement: Placement, context: int) -> tuple[str, ...]:
        """What llama.cpp would keep off its cards so that the rest fits. Empty if all does."""
        try:
            printed = self._fit(file, placement, context, []).stdout
        except LlamaError as error:
            if "failed to fit" not in str(error):
                raise
            return ()
        words = shlex.split(printed.strip().rpartition("\n")[2].replace("\\", "\\\\"))
        chosen = dict(zip(words[::2], words[1::2], strict=False))
        if chosen.get("-ngl") == "-1":
            del chosen["-ngl"]
        return tuple(word for pair in chosen.items() if pair[0] != "-c" for word in pair)

    def memory(self, file: ModelFile, placement: Placement, context: int) -> list[DeviceMemory]:
        """Ask for the memory used on each device, host last. It is rounded down to whole MiB."""
        fit = partial(self._fit, file, placement, context)
        try:
            done = fit(["--fit-print", "on", "--no-repack"])  # it would leave repacked weights out
        except LlamaError:
            # It aborts before its log is written. Without that flag, most runs name the cause.
            for _ in range(_TRIES_FOR_A_CAUSE):
                if _LOADING_FAULT.search((failed := fit([], may_fail=True)).stderr):
                    raise LlamaError(
                        f"{self._title('llama.cpp')} refuses it: {_cause(failed)}. {_ADVICE}"
                    ) from None
            raise
        if not (rows := _MEMORY.findall(done.stdout)):
            raise LlamaError(f"{FIT} printed no memory. Use a newer llama.cpp.")
        *cards, host = [
            DeviceMemory(
                device=name,
                weight_bytes=int(weights) * MIB,
                kv_bytes=int(cache) * MIB,
                compute_bytes=int(compute) * MIB,
            )
            for name, weights, cache, compute in rows
        ]
        if not cards and len(self._devices) > len(self.cards):
            # It counts the processor's buffer again for BLAS, which shares it. Its log does not.
            log = fit(["--verbose", "--fit-target", "0"], may_fail=True).stderr
            if found := _COMPUTE_BUFFER.search(log):
                host.compute_bytes = int(found[1]) * MIB
        return [*cards, host]

    def bench(
        self,
        file: ModelFile,
        placement: Placement,
        test: Sequence[str],
        depths: Sequence[int],
        repetitions: int,
        turns: TurnTaker | None = None,
    ) -> list[dict[str, Any]]:
        """Run llama-bench, and return its record of each test at each depth in turn."""
        # Its lists are separated by commas, so those within one value are spelled otherwise.
        separators = {"-ts": "/", "-ot": ";"}
        arguments = placement.arguments
        arguments = [
            word.replace(",", separators.get(before, ","))
            for before, word in zip(["", *arguments], arguments, strict=False)
        ]
        arguments += ["-fa", "auto" if self._has_automatic_attention else "1"]
        arguments += ["-t", str(placement.threads), "-d", ",".join(map(str, depths))]
        arguments += ["-m", file.path, *test, "-r", str(repetitions), "-o", "jsonl"]
        lines = self._run(BENCH, arguments, file, turns=turns).stdout.split("\n")
        # It does not escape the file's name, nor the patterns of a split.
        found = (re.sub(r'"(model_filename|tensor_buft_overrides)": ".*?", ', "", x) for x in lines)
        records = {n: json.loads(x, strict=False) for n, x in enumerate(found) if x.startswith("{")}
        if turns:  # its clock also ran while it was stopped
            for line, record in records.items():
                running_s = turns.running_s(line, sum(record["samples_ns"]) / 1e9)
                record["samples_ns"] = [1e9 * running_s / repetitions]
        return [*records.values()]

    @cached_property
    def _devices(self) -> list[LlamaCard]:
        listed = _CARD.findall(self._run(BENCH, ["--list-devices"]).stdout)
        return [LlamaCard(name, text, int(free) * MIB) for name, text, free in listed]

    @cached_property
    def _has_automatic_attention(self) -> bool:
        """Whether llama-bench can choose flash attention by itself.

        Older releases leave it off in llama-bench, though on in their server.
        """
        return (
            "<on|off|auto>" in self._run(BENCH, ["--help"]).stdout.partition("--flash-attn")[2][:20]
        )

    def _fit(
        self,
        file: ModelFile,
        placement: Placement,
        context: int,
        more: list[str],
        may_fail: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        attention = "auto" if self._has_automatic_attention else "on"
        arguments = ["-m", file.path, "-c", str(context), "-fa", attention, *placement.arguments]
        return self._run(FIT, [*arguments, *more], file, may_fail=may_fail)

    def _title(self, what: str) -> str:
        return f"{what} ({self.name})" if self.name else what

    def _run(
        self,
        program: str,
        arguments: Sequence[str],
        *files: ModelFile,
        may_fail: bool = False,
        turns: TurnTaker | None = None,
    ) -> subprocess.CompletedProcess[str]:
        path = self.programs[program]
        # LLAMA_ARG_ variables would change what some of the programs do, and not the others.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
        environment["GGML_NO_BACKTRACE"] = "1"
        if any(path.parent.glob(system.library_pattern("ggml"))):
            # A build that was moved still names its old folder, where another may lie by now.
            search = [str(path.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(search)
        for each in files:
            each.file.seek(0)  # on macOS the program shares this position
        at_once = partial(subprocess.run, capture_output=True, encoding="utf-8", errors="replace")
        run: Callable[..., subprocess.CompletedProcess[str]] = turns.run if turns else at_once
        try:
            done = run(
                [path, *arguments],
                cwd=files[0].folder if files else None,
                env=environment,
                pass_fds=[each.file.fileno() for each in files if each.folder is None],
                preexec_fn=system.die_with_parent if sys.platform == "linux" else None,
                stdin=subprocess.DEVNULL,
                timeout=self.timeout_s,
            )
        except subprocess.TimeoutExpired:
            raise LlamaError(
                f"{program} took over {self.timeout_s:g} s. Raise --timeout."
            ) from None
        except OSError as error:
            raise LlamaError(f"{path} does not start: {error.strerror}. Build it again.") from error
        if done.returncode and not may_fail:
            raise LlamaError(f"{self._title(program)} stopped: {_cause(done)}.")
        return done


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    """The first fault that it printed, since the later ones only follow from that."""
    lines = [line.strip() for line in done.stderr.splitlines() if not _NO_FAULT.match(line)]
    if line := next((line for line in lines if _FAULT.search(line)), None):
        line = re.sub(r"\x1b\[[0-9;]*m|^[0-9.]+ [EW] ", "", line)
        line = re.sub(r"^llama_\w+: (error loading model: )?", "", line)
        return re.sub(r"'?/dev/fd/\d+'?", "the model", line).rstrip(".")[:300]
    if done.returncode == -9:
        return "it was killed, probably for lack of memory"
    return f"it ended with code {done.returncode}"
