"""Saved runs: one JSON file each, named by the run's id."""

import json
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ggbench.files import create_folder, expand_home, require_writable, write_atomically
from ggbench.ops.errors import InputError
from ggbench.records.run import Run


def new_id() -> str:
    """Make a random id, so that commands run at once or on other machines never share a file."""
    return secrets.token_hex(6)


def is_id(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{12}", text))


def encode(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record), indent=2) + b"\n"


def relabel(path: Path, run: Run, label: str | None) -> None:
    """Change a run's label in a file. All else stays, even the fields of a later release."""
    data = json.loads(path.read_bytes())
    for saved in data.get("runs", [data]):
        if saved["id"] == run.id:
            saved["label"] = label
    require_writable(path)
    write_atomically(path, encode(data))


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def for_saving(cls, folder: Path, unseen_in: Path | None = None) -> "Store":
        """Create the folder if need be. A new one inside `unseen_in` is hidden from git."""
        folder = expand_home(folder)
        hides = unseen_in and not folder.exists() and folder.resolve().is_relative_to(unseen_in)
        create_folder(folder, "Choose another --results-dir, or pass --no-save.")
        if hides:
            write_atomically(folder / ".gitignore", b"*\n")
        return cls(folder)

    def path(self, run: Run) -> Path:
        return self.folder / f"{run.id}.json"

    def save(self, run: Run) -> None:
        write_atomically(self.path(run), encode(run))


@dataclass
class Saving:
    """Saves one run again and again. A full disk must not cost the measurements too."""

    store: Store | None
    path: Path | None = None  # it lacks the last rounds if there is an error
    error: InputError | None = None

    def save(self, run: Run) -> None:
        try:
            if self.store:
                self.store.save(run)
                self.path, self.error = self.store.path(run), None
        except InputError as error:
            self.error = error
