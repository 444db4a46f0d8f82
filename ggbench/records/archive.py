"""Finds saved runs by id, label or path."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from ggbench.backends.system import expand_home
from ggbench.ops.errors import InputError, quoted
from ggbench.records.reading import read_run
from ggbench.records.run import Run
from ggbench.units import plural

LATEST = "latest"
_MAX_CANDIDATES = 10


class Archive:
    """The runs in one folder. A damaged file is skipped with a warning, unless it is asked for."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder, self._warn = expand_home(folder), warn
        self._damaged: dict[str, InputError] = {}

    @cached_property
    def runs(self) -> list[Run]:
        """Oldest first."""
        found = []
        for path in sorted(filter(Path.is_file, self.folder.glob("*.[jJ][sS][oO][nN]"))):
            try:
                found.append(read_run(path, self._warn))
            except InputError as error:
                self._damaged[path.stem] = error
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

    def find(self, name: str) -> Run:
        """By path, `latest`, id, label or the start of an id, in that order."""
        path = expand_home(Path(name))
        if os.path.isfile(path) and (path.suffix or len(path.parts) > 1):  # noqa: PTH113
            return read_run(path, self._warn)
        if name == LATEST:
            return self.latest(1)[0]
        matches = (
            [run for run in self.runs if run.id == name]
            or [run for run in self.runs if run.label == name]
            or [run for run in self.runs if name and run.id.startswith(name.removesuffix(".json"))]
        )
        if len(matches) == 1:
            return matches[0]
        if matches:
            lines = [
                f"  {run.id}  {run.created:%Y-%m-%d %H:%M}  {run.label or ''}" for run in matches
            ]
            head = f"{quoted(name)} matches {len(matches)} runs. Name one by its id:"
            raise InputError("\n".join([head, *lines[-_MAX_CANDIDATES:]]))
        if os.path.exists(path):  # noqa: PTH110  # unlike pathlib, these two never raise
            return read_run(path, self._warn)
        for stem, error in self._damaged.items():
            if name and stem.startswith(name):
                raise error
        raise InputError(
            f"no run in {self.folder} has the id or label {quoted(name)}, and there is no such "
            "file. `ggbench list` shows the saved runs."
        )
