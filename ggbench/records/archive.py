"""Finds saved runs by id, label or path."""

import os
import re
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
    "How much the machine's speed may differ between runs. [default: as their yardsticks say]",
    repeats=False,
)
_RUN_KEYS = "run", "label", "id"
_MAX_CANDIDATES = 10


class Archive:
    """The runs in one folder. A damaged file is skipped with a warning, unless it is asked for."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder, self._warn = expand_home(folder), warn
        self._damaged: dict[Path, InputError] = {}
        self._files: dict[str, list[Path]] = {}  # by id. The last is the one that counts

    @cached_property
    def runs(self) -> list[Run]:
        """The runs in the folder, oldest first."""
        found: list[tuple[Run, Path]] = []
        paths = filter(Path.is_file, self.folder.glob("*.[jJ][sS][oO][nN]"))
        # A run's own file comes last, and so wins over an export, which has lost its home folders.
        for path in sorted(paths, key=lambda path: (is_id(path.stem), path)):
            try:
                found += ((run, path) for run in read_runs(path, self._warn))
            except InputError as error:
                self._damaged[path] = error
                self._warn(f"skipped: {error}")
        # A copy of a run, perhaps taken while it ran, is still that one run.
        found.sort(key=lambda each: (each[0].complete, sum(len(c.heats) for c in each[0].cases)))
        for run, path in found:
            self._files.setdefault(run.id, []).append(path)
        return sorted({run.id: run for run, _ in found}.values(), key=lambda run: run.created)

    def labelled(self, label: str) -> list[Run]:
        """The runs with this label, oldest first. `latest` is a label of every run."""
        return [run for run in self.runs if label in (run.label, LATEST)]

    def files_of(self, name: str) -> list[Path]:
        """The file that a named run is read from, and then the folder's other copies of it."""
        path, run = expand_home(Path(name)), self.find(name)
        copies = self._files.get(run.id, [])[::-1] if self.runs else []
        if self._names_a_file(name) or not copies:
            return [path, *(copy for copy in copies if not copy.samefile(path))]
        return copies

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

    def match(
        self, runs: Sequence[str | Run], given: Given, may_be_empty: bool = False
    ) -> Matching:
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
        may_be_empty = may_be_empty and len(found) > 1
        return match_runs(narrowed(found, given), baseline, DRIFT.value(given), may_be_empty)

    def require_no_damage_since(self, names: Sequence[str]) -> None:
        """Raise if a damaged file may be the run that a label or `latest` really means."""
        by_age = (name for name in names if not self._names_a_file(name) and self._by_age(name))
        for name in by_age:
            saved_at = self.files_of(name)[0].stat().st_mtime
            for path, error in self._damaged.items():
                if is_id(path.stem) and path.stat().st_mtime >= saved_at:
                    raise InputError(f"the gate cannot tell which run is {name}: {error}")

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
        """Find runs by path, id, label or id prefix. Only a file may give several."""
        path = expand_home(Path(name))
        if self._names_a_file(name):
            return read_runs(path, self._warn)
        if name == LATEST:
            return self.latest(1)
        matches = (
            [run for run in self.runs if run.id == name]
            or self._by_age(name)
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
        if name and os.path.exists(path):  # noqa: PTH110  # unlike pathlib, it never raises
            return read_runs(path, self._warn)
        for damaged, error in self._damaged.items():
            if name and damaged.stem.startswith(name):
                raise error
        raise InputError(
            f"no run in {self.folder} has the id or label {quoted(name)}, and there is no such "
            "file. `ggbench list` shows the saved runs."
        )

    @staticmethod
    def _names_a_file(name: str) -> bool:
        path = expand_home(Path(name))
        return os.path.isfile(path) and bool(path.suffix or len(path.parts) > 1)  # noqa: PTH113

    def _by_age(self, name: str) -> list[Run]:
        """Find a label's latest run, or for `nightly~2` the second before that."""
        own = self.labelled(name)[-1:]  # a label such as `master~1` may make a name ambiguous
        counted = re.fullmatch(r"(.+)~([0-9]{0,9})", name)
        if not (counted and (runs := self.labelled(counted[1]))):
            return own
        if (back := int(counted[2] or 1)) >= len(runs) and not own:
            raise InputError(
                f"there is no {quoted(name)}, because {quoted(counted[1])} has only "
                f"{plural(len(runs), 'run')}. `ggbench list` shows the saved runs."
            )
        return own + runs[::-1][back : back + 1]
