"""Imports an archive of `make gpu-check` into the reference runs.

python scripts/gpu_import.py ARCHIVE
"""

import argparse
import json
import re
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

from gpu_check import PARTS, ROOT, card_names, card_runs, stop

_PATH_START = r"(?:~?/|~\\|[A-Za-z]:[\\/]|\\\\)"
_LOCAL_PATH = re.compile(
    rf"(?<=['\"]){_PATH_START}[^'\"]+(?=['\"])"  # in quotes, it may hold spaces
    rf"|(?<![\w)\]/.]){_PATH_START}[^\s'\",;)]+"
)
MOST_ARCHIVE_BYTES = 64 << 20  # unpacked; a whole check takes about one MiB


def without_paths(data: object) -> object:
    """JSON data with no home folder or absolute path, whichever machine it comes from."""
    if isinstance(data, list):
        return [*map(without_paths, data)]
    if isinstance(data, dict):
        kept = (key for key in data if key not in ("library_path", "loaded_files"))
        return {without_paths(key): without_paths(data[key]) for key in kept}
    return _LOCAL_PATH.sub("PATH", data) if isinstance(data, str) else data


def import_archive(archive: Path, cards: Path) -> Path:
    """Each part replaces that card's earlier one. Logs are not kept. Gives the card's folder."""
    wanted = {f"{part}.{extension}" for part in PARTS for extension in ("json", "txt")}
    again = "Name an archive that `make gpu-check` left in results/, unchanged."
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # Nothing is unpacked under its own path, so its names and links can reach nothing.
            with tarfile.open(archive) as members:
                for member in members:
                    if member.offset_data + member.size > MOST_ARCHIVE_BYTES:
                        raise ValueError("it unpacks to over 64 MiB")
                    if (name := Path(member.name).name) in wanted and member.isfile():
                        text = members.extractfile(member).read().decode()
                        if name.endswith(".json"):
                            text = json.dumps(without_paths(json.loads(text)))
                        else:
                            text = _LOCAL_PATH.sub("PATH", text)
                        Path(scratch, name).write_text(text, encoding="utf-8")
            names = card_names(card_runs(Path(scratch)))
        except (ValueError, OSError, EOFError, RecursionError, tarfile.TarError, zlib.error) as why:
            stop(f"cannot import {archive}: {str(why).splitlines()[0][:200]!r}. {again}")
        if len(names) != 1:
            stop(
                f"{archive} has figures of {len(names)} cards. Set CUDA_VISIBLE_DEVICES to one, "
                "and run `make gpu-check` with a part that measures, such as PART=binary."
            )
        folder = cards / (re.sub(r"[^a-z0-9]+", "-", names[0].lower())[:80].strip("-") or "card")
        return shutil.copytree(scratch, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    folder = import_archive(parser.parse_args().archive, ROOT / "results/reference/cards")
    print(f"Wrote {folder}. Update what README.md and docs/backends.md say of hardware.")


if __name__ == "__main__":
    main()
