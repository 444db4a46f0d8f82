"""Imports an archive of `make gpu-check` into results/reference/cards/, and rewrites the page.

    python scripts/gpu_import.py ARCHIVE

Each part in the archive replaces that part of the card's earlier imports. Logs are not kept.
"""

import gzip
import io
import re
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath

import msgspec
from gpu_record import INDEX, Record, Step
from performance_page import ROOT, load_cards, page

from ggbench.records.run import Run
from ggbench.reports.layout import printable
from ggbench.reports.sharing import without_homes

MAX_BYTES = 64 << 20  # unpacked; a whole check takes about one MiB
MAX_MEMBERS = 1000
MAX_CASES = 1000
_AGAIN = "Name an archive that `make gpu-check` left in results/, unchanged."
_PATH_START = r"(?:~?/|~\\|[A-Za-z]:[\\/]|\\\\)"
_LOCAL_PATH = re.compile(
    rf"(?<=['\"]){_PATH_START}[^'\"]+(?=['\"])"  # in quotes, it may hold spaces
    rf"|(?<![\w)\]/.]){_PATH_START}[^\s'\",;)]+"
)


class RefusedError(Exception):
    """Why nothing was imported, and what to do."""


def json_files(archive: Path) -> dict[str, bytes]:
    """The archive is never unpacked to disk, so its names and links can reach nothing."""
    with gzip.open(archive) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MiB")
    files = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as members:
        for count, member in enumerate(members):
            path = PurePosixPath(member.name)
            plain = (member.isfile() and not member.issparse()) or member.isdir()
            if count >= MAX_MEMBERS:
                raise ValueError(f"it holds over {MAX_MEMBERS} files")
            if not plain or member.size < 0 or path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{member.name[:80]!r} is not a plain file inside it")
            wanted = len(path.parts) == 2 and re.fullmatch(r"[a-z0-9-]{1,30}\.json", path.name)
            if wanted and (content := members.extractfile(member)):
                if path.name in files:
                    raise ValueError(f"it holds {path.name} twice")
                files[path.name] = content.read()
    return files


def read_archive(archive: Path) -> Record:
    if not archive.is_file():
        raise RefusedError(f"there is no file {archive}. {_AGAIN}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            files = json_files(archive)
            if INDEX not in files:
                raise ValueError(f"it has no {INDEX}")
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            record = Record.read(Path(folder))
            if sum(len(run.cases) for run in record.runs.values()) > MAX_CASES:
                raise ValueError(f"it holds over {MAX_CASES} cases")
            return record
        except (ValueError, OSError, EOFError, RecursionError, tarfile.TarError, zlib.error) as why:
            # A run's own advice, after its first sentence, is about files on this disk.
            cause = re.sub(rf"{re.escape(folder)}.", "", str(why)).split(". ")[0].rstrip(".")
            raise RefusedError(f"cannot import {archive}: {cause[:200]}. {_AGAIN}") from why


def without_paths(data: object) -> object:
    """JSON data with no home folder or absolute path, whichever machine it comes from."""
    if isinstance(data, list | tuple):
        return [without_paths(item) for item in data]
    if isinstance(data, dict):
        kept = {k: v for k, v in data.items() if k not in ("library_path", "loaded_files")}
        return {without_paths(key): without_paths(value) for key, value in kept.items()}
    return _LOCAL_PATH.sub("PATH", without_homes(data)) if isinstance(data, str) else data


def for_publishing(record: Record) -> Record:
    steps, runs = (without_paths(msgspec.to_builtins(each)) for each in (record.steps, record.runs))
    return Record(msgspec.convert(steps, list[Step]), msgspec.convert(runs, dict[str, Run]))


def folder_name(record: Record) -> str:
    names = [re.sub(r"[^a-z0-9]+", "-", name.lower())[:80].strip("-") for name in record.card_names]
    if not any(names):
        raise RefusedError(
            "the archive holds no figure from a card. Its summary.txt says why; "
            "run `make gpu-check` with a part that measures, such as PART=binary."
        )
    if len(names) > 1:
        raise RefusedError(
            "the archive mixes figures from different cards. "
            "Choose one with CUDA_VISIBLE_DEVICES, and run `make gpu-check` again."
        )
    return names[0]


def merged(old: Record, new: Record) -> Record:
    parts = {step.part for step in new.steps}
    steps = [step for step in old.steps if step.part not in parts] + new.steps
    runs = old.runs | new.runs
    return Record(steps, {step.run_file: runs[step.run_file] for step in steps if step.run_file})


def import_archive(archive: Path, root: Path) -> Path:
    """All is read, and the page made, before anything is written. Gives the card's folder."""
    record = for_publishing(read_archive(archive))
    name, reference = folder_name(record), root / "results/reference"
    try:
        cards = load_cards(reference / "cards")
    except ValueError as error:
        raise RefusedError(f"an earlier import is damaged; remove its folder. {error}") from error
    cards[name] = merged(cards.get(name, Record([], {})), record)
    text, folder = page(cards), reference / "cards" / name
    try:
        with tempfile.TemporaryDirectory(dir=reference, prefix=".") as staging:
            (new := Path(staging, "new")).mkdir()
            cards[name].write(new)
            (root / "docs/performance.md").write_text(text, encoding="utf-8")
            folder.parent.mkdir(exist_ok=True)
            if folder.exists():
                folder.rename(Path(staging, "old"))
            new.rename(folder)
    except OSError as error:
        raise RefusedError(
            f"cannot write {error.filename or root}: {error.strerror}. Mend that, and import again."
        ) from error
    return folder


def main(arguments: list[str], root: Path = ROOT) -> int:
    try:
        if len(arguments) != 1:
            raise RefusedError(
                "name one archive: make gpu-import ARCHIVE=results/gpu-check-....tar.gz"
            )
        folder = import_archive(Path(arguments[0]), root)
    except RefusedError as refusal:
        print(f"error: {printable(str(refusal))}", file=sys.stderr)
        return 2
    print(f"Wrote {folder.relative_to(root)} and docs/performance.md.")
    print("After a first card, update what README.md and docs/backends.md say of hardware.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
