"""What a gpu-check found: its steps and their runs. An archive and a card's folder both hold it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from gpu_outcomes import Outcome
from gpu_targets import OURS

from ggbench.records.reading import read_run
from ggbench.records.run import Run
from ggbench.records.store import encode

INDEX = "steps.json"
# These become file names, and may come from anyone's archive.
_Part = Annotated[str, msgspec.Meta(pattern=r"\A[a-z]{1,20}\Z")]
_RunFile = Annotated[str, msgspec.Meta(pattern=r"\A[a-z]{1,20}-[0-9]{1,3}\.json\Z")]


class Step(msgspec.Struct, frozen=True):
    part: _Part
    command: str
    outcome: Outcome
    run_file: _RunFile | None = None


@dataclass(frozen=True)
class Record:
    steps: list[Step]
    runs: dict[str, Run]  # by file name

    @classmethod
    def read(cls, folder: Path) -> "Record":
        """Raises ValueError if a file is missing or damaged, or a run's figures were edited."""
        try:
            steps = msgspec.json.decode((folder / INDEX).read_bytes(), type=list[Step])
        except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"{folder / INDEX} is not a list of steps: {error}") from error
        files = dict.fromkeys(step.run_file for step in steps if step.run_file)
        return cls(steps, {name: read_run(folder / name, _refuse) for name in files})

    def write(self, folder: Path) -> None:
        for name, content in {INDEX: self.steps, **self.runs}.items():
            (folder / name).write_bytes(encode(content))

    @property
    def card_names(self) -> list[str]:
        """The cards on which our kernels were measured."""
        cases = (case for run in self.runs.values() for case in run.cases)
        measured = (case for case in cases if case.backend == OURS and case.status == "ok")
        return sorted({case.device_name for case in measured if case.device_name})


def _refuse(warning: str) -> None:
    raise ValueError(warning)
