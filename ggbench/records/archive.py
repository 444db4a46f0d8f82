"""Finds saved runs by id, label or path."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

from ggbench.files import expand_home
from ggbench.ops.errors import InputError, quoted
from ggbench.ops.options import Given, Option, one
from ggbench.ops.spelling import parse_percent
from ggbench.records.compare import Matching, match_runs
from ggbench.records.narrowing import narrowed
from ggbench.records.reading import only_run, read_runs
from ggbench.records.run import Run
from ggbench.records.settings import read_baseline
from ggbench.records.store import is_id
from ggbench.units import plural

LATEST = "latest"
DRIFT = Option(
    "drift",
    one("PERCENT", parse_percent),
    "How much a machine's speed may differ between runs.",
    "10%",
    repeats=False,
)
_RUN_KEYS = "run", "label", "id"
_MAX_CANDIDATES = 10


class Archive:
    """The runs in one folder. A damaged file is skipped with a warning, unless it is asked for."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder, self._warn = expand_home(folder), warn
        self._damaged: dict[Path, InputError] = {}

        self._saved_at: dict[str, float] = {}

    @cached_property
    def runs(self) -> list[Run]:
        """The runs in the folder, oldest first."""
        found = []
        paths = filter(Path.is_file, self.folder.glob("*.[jJ][sS][oO][nN]"))
        # A run's own file comes last, and so wins over an export, which has lost its home folders.
        for path in sorted(paths, key=lambda path: (is_id(path.stem), path)):
            try:
                found += (runs := read_runs(path, self._warn))
                self._saved_at |= {run.id: path.stat().st_mtime for run in runs}
            except InputError as error:
                self._damaged[path] = error
                self._warn(f"skipped: {error}")
        # A copy of a run, perhaps taken while it ran, is still that one run.
        found.sort(key=lambda run: (run.complete, sum(len(case.heats) for case in run.cases)))
        return sorted({run.id: run for run in found}.values(), key=lambda run: run.created)

    def latest(self, count: int) -> list[Run]:
        if len(self.runs) < count:
            raise InputError(
                f"{self.folder} holds {plural(len(self.runs), 'saved run')}, and this needs "
                f"{count}. Measure first, as with `ggbench add`, or pass --results-dir."
            )
        return self.runs[-count:]

    def chosen(self, names: Sequence[str], everything: bool) -> list[Run]:
        """Find the named runs, or all of them. The default is the latest run."""
        if names and everything:
            raise InputError("--all already takes every run. Name runs or pass --all, not both.")
        if everything:
            return self.runs or self.latest(1)
        found = (run for name in names or [LATEST] for run in self.find_all(name))
        return list({run.id: run for run in found}.values())

    def match(self, runs: Sequence[str | Run], given: Given, for_a_gate: bool = False) -> Matching:
        """Pair up the cases of these runs, by default the two latest.

        `given` has the baseline, the drift and the filters.
        """
        baseline = read_baseline(given, also=_RUN_KEYS)
        named = (self.find_all(run) if isinstance(run, str) else [run] for run in runs)
        found = [*chain.from_iterable(named)] or self.latest(2)
        for name in [baseline.pop(key) for key in _RUN_KEYS if key in baseline]:
            labelled = [run for run in found if run.label == name]
            first = labelled[0] if len(labelled) == 1 else self.find(name)
            found = [first, *(run for run in found if run.id != first.id)]
        if len(found) == 1 and len(found[0].cases) < 2:
            raise InputError("that run has one case, so it needs another. Name a second run.")
        # With nothing in common, a gate still has the missing cases to name.
        may_be_empty = for_a_gate and len(found) > 1
        return match_runs(narrowed(found, given), baseline, DRIFT.value(given) or 0, may_be_empty)

    def require_no_damage_since(self, run: Run) -> None:
        """Raise if a damaged file is at least as new as `run`: it may be the real `latest`."""
        for path, error in self._damaged.items():
            if is_id(path.stem) and path.stat().st_mtime >= self._saved_at.get(run.id, 0):
                raise InputError(f"the gate cannot tell which run is the latest: {error}")

    def protect(self, path: Path | None, named: Sequence[str] = ()) -> None:
        """Refuse to write over a saved run: one in this folder, named by its id, or `named`."""
        if path is None or not os.path.isfile(path):  # noqa: PTH113
            return
        try:
            runs, target = read_runs(path, lambda _: None), path.resolve()
        except InputError:
            return
        in_folder = target.parent == self.folder.resolve()
        is_source = any(os.path.exists(name) and path.samefile(name) for name in named)  # noqa: PTH110
        for run in runs:
            # What an earlier `-o` left beside the saved run itself may go.
            only_copy = in_folder and not (target.parent / f"{run.id}.json").exists()
            if target.stem == run.id or only_copy or is_source:
                raise InputError(
                    f"{path} is the saved run {run.id}, which would be lost. Name another file."
                )

    def find(self, name: str) -> Run:
        return only_run(self.find_all(name), name)

    def find_all(self, name: str) -> list[Run]:
        """Find runs by path, `latest`, id, label or id prefix. Only a file may give several."""
        path = expand_home(Path(name))
        if os.path.isfile(path) and (path.suffix or len(path.parts) > 1):  # noqa: PTH113
            return read_runs(path, self._warn)
        if name == LATEST:
            return self.latest(1)
        matches = (
            [run for run in self.runs if run.id == name]
            or [run for run in self.runs if run.label == name]
            or [run for run in self.runs if name and run.id.startswith(name.removesuffix(".json"))]
        )
        if len(matches) == 1:
            return matches
        if matches:
            lines = [
                f"  {run.id}  {run.created:%Y-%m-%d %H:%M}  {run.label or ''}" for run in matches
            ]
            head = f"{quoted(name)} matches {len(matches)} runs. Name one by its id:"
            raise InputError("\n".join([head, *lines[-_MAX_CANDIDATES:]]))
        if os.path.exists(path):  # noqa: PTH110  # unlike pathlib, these two never raise
            return read_runs(path, self._warn)
        for damaged, error in self._damaged.items():
            if name and damaged.stem.startswith(name):
                raise error
        raise InputError(
            f"no run in {self.folder} has the id or label {quoted(name)}, and there is no such "
            "file. `ggbench list` shows the saved runs."
        )
