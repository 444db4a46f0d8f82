"""Reads ggml's sources out of a git checkout, and changes nothing in it."""

import hashlib
import io
import os
import shutil
import subprocess
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from ggbench.ops.errors import InputError, quoted
from ggbench.review.record import Side

_HEADER = "include/ggml.h"
_BUILT_FROM = "CMakeLists.txt", "cmake", "include", "src"  # so other edits cost no build
_SHALLOW = "This clone is shallow: fetch its history with `git fetch --unshallow`."


@dataclass(frozen=True)
class Sources:
    side: Side
    files: dict[str, bytes]  # by their paths in ggml's folder

    @cached_property
    def digest(self) -> str:
        hashes = [(name, hashlib.sha256(self.files[name]).hexdigest()) for name in self.files]
        return hashlib.sha256(repr(sorted(hashes)).encode()).hexdigest()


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

    def _sources(self, side: Side) -> Sources:
        commit = str(side.commit)
        listed = _git(self.ggml, "ls-tree", "-z", "--name-only", commit, "--", *_BUILT_FROM)
        files = {}
        if parts := _names(listed):
            data = io.BytesIO(_git(self.ggml, "archive", "--format=tar", commit, "--", *parts))
            with tarfile.open(fileobj=data) as archive:
                for member in archive:
                    is_inside = ".." not in PurePosixPath(member.name).parts
                    with suppress(KeyError):  # a link to what is not built
                        if is_inside and (file := archive.extractfile(member)):
                            files[member.name] = file.read()
        if _HEADER not in files:
            raise InputError(
                f"{side.title} has no {(self.ggml / _HEADER).relative_to(self.top)}. "
                "Choose a later revision."
            )
        return Sources(side, files)

    def working_tree(self, name: str) -> Sources:
        """Read the sources with uncommitted edits, and new files that git does not ignore."""
        options = "-z", "--cached", "--others", "--exclude-standard"
        paths = _names(_git(self.ggml, "ls-files", *options, "--", *_BUILT_FROM))
        files = {p: (self.ggml / p).read_bytes() for p in paths if (self.ggml / p).is_file()}
        edited = bool(_git(self.ggml, "status", "--porcelain", "-unormal", "--", *_BUILT_FROM))
        return Sources(Side(name=name, commit=self._commit("HEAD"), edited=edited), files)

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


def _names(listing: bytes) -> list[str]:
    return [os.fsdecode(name) for name in listing.split(b"\0") if name]
