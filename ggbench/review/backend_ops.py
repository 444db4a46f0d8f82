"""Runs ggml's own test-backend-ops: it lists its cases, tests them and times them.

`bridge.c` is loaded into it, so that it can use the libraries of both builds at once.
"""

import math
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from ggbench.backends.ggml.copying import copy_renamed
from ggbench.planning.job import CaseError
from ggbench.review.names import spelled
from ggbench.review.sources import TESTS_PROGRAM

BASE, CHANGE = 0, 1
_SILENCE_S = 60
_STOPPED = "it was stopped by"
# A turn passes once the other side's threads rest, and their usual spinning is half of a round.
SHORT_SPINS = {"GOMP_SPINCOUNT": "30000", "KMP_BLOCKTIME": "1"}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RESULT = re.compile(r"(.*)  ([A-Z0-9_]+)\(([^)]*)\): (OK|FAIL|not supported)")
_CAUSE = re.compile(r"error|failed|assert|abort|invalid|:\d+: |what\(\)", re.IGNORECASE)
_STATUSES: dict[str, Literal["passed", "wrong", "unsupported"]] = {
    "OK": "passed",
    "FAIL": "wrong",
    "not supported": "unsupported",
}


class NoBackendOpsError(Exception):
    """The program cannot be used. The message completes a sentence after "because"."""


@dataclass(frozen=True)
class TreeCase:
    name: str  # of its op, in ggml's spelling
    parameters: str

    def __str__(self) -> str:
        return f"{self.name}({self.parameters})"

    @cached_property
    def op(self) -> str:
        return spelled(self.name)

    @cached_property
    def dtypes(self) -> list[str]:
        return [*dict.fromkeys(re.findall(r"type\w*=(\w+)", self.parameters))]

    @cached_property
    def size(self) -> int:
        """A rough measure of its cost, which only orders the cases of one op."""
        return math.prod(max(1, int(n)) for n in re.findall(r"(?<![\w.])\d+", self.parameters))


class TreeResult(NamedTuple):
    status: Literal["passed", "unsupported", "wrong", "failed"]
    reason: str | None = None


class TreeListing(NamedTuple):
    shapes: dict[TreeCase, str]  # of each case's result, in the order in which the cases run
    crash: str | None  # that cut the list short


class TimedRound(NamedTuple):
    calls: int  # in a sample
    samples_s: list[float]


class Timed(NamedTuple):
    shape: list[int]  # of the result
    result_bytes: int
    all_bytes: int
    rounds: dict[int, list[TimedRound]]  # by side


class BackendOps:
    def __init__(self, folders: Sequence[Path], device: str, threads: int, scratch: Path) -> None:
        """`folders` hold the libraries of the base and of the change."""
        self._folders, self._threads, self._scratch = folders, threads, scratch
        self.device = device
        self._device = device.replace("cuda:", "CUDA").replace("cpu", "CPU")
        self._programs = [_find_program(folder) for folder in folders]
        self._bridge = _compile_bridge(scratch)
        self._listed = {side: self._list(side, "test") for side in (BASE, CHANGE)}

    def test_cases(self, side: int) -> list[TreeCase]:
        """List a side's cases in the order in which it runs them."""
        return [*self._listed[side].shapes]

    def faults_in_graphs(self) -> dict[TreeCase, TreeResult]:
        """Find the cases that the change builds wrongly. A comparison runs the base's graphs."""
        (before, old_crash), (after, crash) = self._listed[BASE], self._listed[CHANGE]
        faults = {
            case: TreeResult("wrong", f"its result is {after[case]}, and was {shape}")
            for case, shape in before.items()
            if after.get(case, shape) != shape
        }
        lost = next((case for case in before if case not in after), None)
        if lost and crash and not old_crash:
            faults[lost] = TreeResult("failed", crash)
        return faults

    def performance_cases(self, side: int) -> list[TreeCase]:
        try:
            return [*self._list(side, "perf").shapes]
        except NoBackendOpsError:
            return []

    def why_apart(self) -> str | None:
        """Say why the two builds cannot be loaded together, or give None if they can."""
        old, new = (list(self._lines(side, ["--list-ops"], {})) for side in (BASE, CHANGE))
        if old != new:
            return "the builds have different ops"
        unused = ["support", "-b", "change", "-o", str(self.test_cases(BASE)[0])]
        lines = list(self._lines(BASE, unused, self._with_change(as_device=True)))
        if not any(re.match(r"Backend \d+/\d+: change", line) for line in lines):
            return f"the change does not load beside the base ({_cause(lines)})"
        return None

    def test(
        self, cases: Sequence[TreeCase], side: int, against_base: bool, deadline: float = math.inf
    ) -> dict[TreeCase, TreeResult]:
        """Test a side's device, until the deadline or the first crash.

        The reference is the base's CPU backend if `against_base`, and else the side's own.
        """
        is_bridged = against_base and side == CHANGE
        program = BASE if against_base else side
        wanted = {*cases}
        waiting = dict.fromkeys(case for case in self.test_cases(program) if case in wanted)
        arguments = ["test", "-b", "change" if is_bridged else self._device]
        arguments += ["-o", ",".join(map(str, waiting))]
        results: dict[TreeCase, TreeResult] = {}
        said: list[str] = []
        environment = self._with_change(as_device=True) if is_bridged else {}
        with closing(self._lines(program, arguments, environment)) as lines:
            for line in lines:
                if not (found := _RESULT.match(line)):
                    said.append(line)
                    continue
                case, status = TreeCase(found[2], found[3]), _STATUSES[found[4]]
                if case in waiting or status == "wrong":  # a case may be listed twice
                    results[case] = TreeResult(status, _first_difference(found[1]))
                waiting.pop(case, None)
                said.clear()
                if time.monotonic() > deadline:
                    return results
        if waiting:
            results[next(iter(waiting))] = TreeResult("failed", _cause(said))
        return results

    def time(self, case: TreeCase, sides: Sequence[int], patience_s: int | None = None) -> Timed:
        """Time a case in one process. Two sides take turns there, on the same tensors.

        With `patience_s`, a case that would take much longer than that is refused as too large.
        """
        environment = {"LD_PRELOAD": str(self._bridge)}
        environment |= self._with_change(as_device=False) if len(sides) == 2 else {}
        environment |= {"GGBENCH_PATIENCE": str(patience_s)} if patience_s else {}
        arguments = ["perf", "-b", self._device, "-o", str(case)]
        lines = list(self._lines(sides[0], arguments, environment))
        last = lines[-1] if lines else ""
        if last.endswith("SIGALRM"):
            raise CaseError("too_large", "it is too slow to race")
        if any(_RESULT.match(line) for line in lines):
            raise CaseError("unsupported", f"ggml does not run it on {self.device}")
        if not last.startswith("round "):
            raise CaseError("failed", _cause(lines))
        rounds: dict[int, list[TimedRound]] = {side: [] for side in sides}
        for _, calls, *times in (line.split() for line in lines if line.startswith("round ")):
            for number, side in enumerate(sides):
                samples_s = [*map(float, times[number :: len(sides)])]
                rounds[side].append(TimedRound(int(calls), samples_s))
        result = next(line for line in lines if line.startswith("result "))
        result_bytes, all_bytes, *shape = map(int, result.split()[1:])
        return Timed(shape, result_bytes, all_bytes, rounds)

    def _list(self, side: int, mode: str) -> TreeListing:
        """The program's own listing leaves out its fused cases, and those for performance."""
        environment = {"LD_PRELOAD": str(self._bridge), "GGBENCH_LIST": "1"}
        lines = list(self._lines(side, [mode, "-b", self._device], environment))
        shapes, shape, said = dict[TreeCase, str](), "", list[str]()
        for line in lines:
            if line.startswith("shape "):
                shape = line.removeprefix("shape ")
            elif found := _RESULT.match(line):
                shapes[TreeCase(found[2], found[3])], shape, said = shape, "", []
            else:
                said.append(line)
        has_crashed = bool(said) and said[-1].startswith(_STOPPED)
        if not shapes and not (has_crashed and side == CHANGE):
            raise NoBackendOpsError(f"{TESTS_PROGRAM} lists no cases ({_cause(said)})")
        return TreeListing(shapes, _cause(said) if has_crashed else None)

    def _with_change(self, as_device: bool) -> dict[str, str]:
        folders = self._folders[BASE], self._renamed.parent, self._folders[CHANGE]
        environment = {"GGBENCH_CHANGE": str(self._renamed), "LD_LIBRARY_PATH": _search(*folders)}
        return environment | ({"GGML_BACKEND_PATH": str(self._bridge)} if as_device else {})

    @cached_property
    def _renamed(self) -> Path:
        """Copy the change's libraries under other names, and give the copy of its libggml."""
        (folder := self._scratch / "change").mkdir()
        paths = sorted(self._folders[CHANGE].glob("libggml*.so*"))
        _, stem = copy_renamed([*{path.resolve() for path in paths}], folder)

        def renamed(path: Path) -> Path:
            return folder / path.name.replace("libggml", f"lib{stem}")

        for link in (path for path in paths if not renamed(path).exists()):
            renamed(link).symlink_to(renamed(link.resolve()))
        return next(renamed(path) for path in paths if path.name.startswith("libggml.so"))

    def _lines(
        self,
        side: int,
        arguments: Sequence[str],
        variables: Mapping[str, str],
    ) -> Generator[str, None, None]:
        """Run a side's program and yield what it prints. A last line tells of a crash or a hang."""
        own = {
            "LD_LIBRARY_PATH": _search(self._folders[side]),
            "GGML_NO_BACKTRACE": "1",
            "GGBENCH_DEVICE": self._device,
            "GGBENCH_THREADS": str(self._threads),
            "TEST_ARG_HARDWARE_CONCURRENCY": str(2 * self._threads),  # of which it uses half
            "TEST_ARG_PARALLEL_WORKERS": "1",  # so that the cases keep their order
            "OMP_THREAD_LIMIT": str(self._threads),  # its reference would start four
        }
        with subprocess.Popen(
            [self._programs[side], *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._scratch,  # it loads backends from there
            env={**SHORT_SPINS, **os.environ, **own, **variables},
        ) as process:
            try:
                yield from _output(process)
            finally:
                process.kill()


def _output(process: subprocess.Popen[bytes]) -> Iterator[str]:
    assert process.stdout
    unfinished = b""
    while select.select([process.stdout], [], [], _SILENCE_S)[0]:
        if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
            if (code := process.wait()) < 0:
                yield f"{_STOPPED} {signal.Signals(-code).name}"
            return
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from (_COLOUR.sub("", line.decode(errors="replace")) for line in lines)
    yield f"it gave no answer in {_SILENCE_S} s"


def _cause(lines: Sequence[str]) -> str:
    first = next(filter(_CAUSE.search, lines), lines[-1] if lines else "it printed nothing")
    return re.sub(r"\S*/source/tree/", "", first).strip()[:300]


def _first_difference(text: str) -> str | None:
    """Reword the first of the complaints that stand before a failed case's name."""
    if found := re.match(r"\[\w+] (?:ERR|NMSE) = (\S+) > (\S+)", text):
        return f"its error is {float(found[1]):.2g}, and ggml allows {float(found[2]):.2g}"
    return text.partition(" [")[0].strip()[:200] or None


def _search(*folders: Path) -> str:
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])


def _find_program(folder: Path) -> Path:
    if sys.platform != "linux":
        raise NoBackendOpsError("that needs Linux")
    if not (found := shutil.which(TESTS_PROGRAM, path=f"{folder}{os.pathsep}{folder.parent}/bin")):
        raise NoBackendOpsError(f"a side has no {TESTS_PROGRAM}")
    return Path(found)


def _compile_bridge(scratch: Path) -> Path:
    source, library = Path(__file__).with_name("bridge.c"), scratch / "bridge.so"
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, "-shared", "-fPIC", "-O1", str(source), "-o", str(library), "-ldl"]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise NoBackendOpsError("that needs a C compiler") from None
    return library
