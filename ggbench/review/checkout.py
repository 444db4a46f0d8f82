"""Reads the sources out of a git checkout, and changes nothing in it."""

import io
import os
import shutil
import subprocess
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ggbench.ops.errors import InputError, quoted
from ggbench.review.record import Side
from ggbench.review.sources import Sources, is_wanted

_HEADER = "include/ggml.h"
_SHALLOW = "This clone is shallow: fetch its history with `git fetch --unshallow`."


@dataclass(frozen=True)
class Checkout:
    top: Path
    ggml: Path  # the top itself, or a folder such as llama.cpp's ggml/

    @classmethod
    def around(cls, folder: Path) -> "Checkout":
        if not shutil.which("git"):
            raise InputError("git is not installed. Install it, or name builds with --ggml-lib.")
        if not (folder := folder.resolve()).is_dir():
            raise InputError(f"there is no folder {folder}. Check the path after --repo.")
        advice = "Run this in a ggml or llama.cpp checkout, or name one with --repo."
        try:
            top = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").rstrip(b"\r\n")))
        except InputError as error:
            raise InputError(f"{folder} cannot be read as a checkout: {error} {advice}") from None
        for above in (each for each in (folder, *folder.parents) if each.is_relative_to(top)):
            for ggml in (each for each in (above, above / "ggml") if (each / _HEADER).is_file()):
                if ggml != top and (ggml / ".git").exists():
                    raise InputError(f"{ggml} has revisions of its own. Name it with --repo.")
                return cls(top, ggml)
        raise InputError(f"{top} is not ggml: it has no {_HEADER}, nor ggml/{_HEADER}. {advice}")

    def at(self, revision: str, name: str) -> Sources:
        return self._sources(Side(name=name, revision=revision, commit=self._commit(revision)))

    def where_they_parted(self, base: str, change: str | None, name: str) -> Sources:
        """Read the last commit of `base` that `change` has. None stands for the working tree."""
        tip, heads = self._commit(base), [self._commit("HEAD" if change is None else change)]
        if change is None:
            with suppress(InputError):  # the working tree already holds a merge that is under way
                heads.append(self._commit("MERGE_HEAD"))
        try:
            commit = _git(self.top, "merge-base", tip, *heads).decode().strip()
        except InputError:
            both = f"{quoted(base)} and {quoted(change or 'HEAD')}"
            if self._is_shallow:
                raise InputError(f"cannot tell where {both} parted. {_SHALLOW}") from None
            raise InputError(
                f"{both} have no common ancestor. Name a base that the change started from, or "
                "build both and name them with --ggml-lib."
            ) from None
        if change is not None and commit == heads[0] != tip:
            raise InputError(
                f"{quoted(change)} is already part of {quoted(base)}, so it has no change of its "
                "own. Name the earlier revision first."
            )
        side = Side(name=name, revision=base, commit=commit, is_merge_base=commit != tip)
        return self._sources(side)

    def working_tree(self, name: str) -> Sources:
        """Read the sources with uncommitted edits, and new files that git does not ignore."""
        listed = _git(self._root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        paths = {path: self._root / path for path in self._wanted(listed)}
        files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
        commit = self._commit("HEAD")
        is_edited = any(files.get(name) != text for name, text in self._files(commit).items())
        has_new_files = not self._listed(commit).issuperset(files)
        side = Side(name=name, commit=commit, edited=is_edited or has_new_files)
        return Sources(side, files, self._prefix)

    def _sources(self, side: Side) -> Sources:
        files = self._files(str(side.commit))
        if self._prefix + _HEADER not in files:
            raise InputError(
                f"{side.title} has no {(self.ggml / _HEADER).relative_to(self.top)}. "
                "Choose a later revision."
            )
        return Sources(side, files, self._prefix)

    def _files(self, commit: str) -> dict[str, bytes]:
        wanted, files = self._listed(commit), {}
        if parts := {f":(literal){name.partition('/')[0]}" for name in wanted}:
            data = io.BytesIO(_git(self._root, "archive", "--format=tar", commit, "--", *parts))
            with tarfile.open(fileobj=data) as archive:
                for member in (member for member in archive if member.name in wanted):
                    is_inside = ".." not in PurePosixPath(member.name).parts
                    with suppress(KeyError):  # a link to what is not built
                        if is_inside and (file := archive.extractfile(member)):
                            files[member.name] = file.read()
        return files

    def _listed(self, commit: str) -> set[str]:
        return self._wanted(_git(self._root, "ls-tree", "-r", "-z", "--name-only", commit))

    def _wanted(self, listing: bytes) -> set[str]:
        names = (os.fsdecode(name) for name in listing.split(b"\0") if name)
        return {name for name in names if is_wanted(name, self._prefix)}

    @property
    def _root(self) -> Path:
        """The folder of the project that holds ggml, or ggml's own."""
        return self.top if self.ggml == self.top else self.ggml.parent

    @property
    def _prefix(self) -> str:
        return "" if self.ggml == self.top else f"{self.ggml.name}/"

    @property
    def _is_shallow(self) -> bool:
        return _git(self.top, "rev-parse", "--is-shallow-repository").strip() == b"true"

    def _commit(self, revision: str) -> str:
        def named(text: str) -> str:
            found = _git(self.top, "rev-parse", "--verify", "--quiet", "--end-of-options", text)
            return found.decode().strip()

        try:
            return named(f"{named(revision)}^{{commit}}")
        except InputError:
            branches = _git(
                self.top, "branch", "--format=%(refname:short)", "--sort=-committerdate"
            )
            known = ", ".join(branches.decode(errors="replace").splitlines()[:5]) or "none"
            shallow = f" {_SHALLOW}" if self._is_shallow else ""
            raise InputError(
                f"{self.top} has no revision {quoted(revision)}. Name one commit, tag or branch; "
                f"the latest branches are: {known}.{shallow}"
            ) from None


def _git(folder: Path, *arguments: str) -> bytes:
    # With its optional locks, even `status` would rewrite the index.
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise InputError(f"git says: {said.removeprefix('fatal: ').rstrip('.')}.")
    return done.stdout
