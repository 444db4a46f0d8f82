"""Resolves every set of packages that we install or suggest, for each system.

python scripts/resolve_installs.py             all of them
python scripts/resolve_installs.py ARGUMENT...  one set, as pip takes it: ".[torch]" torch==2.13.0

uv reads the package index's own metadata and none of pip's settings, so a local wheel, such as a
CPU build of torch, cannot hide a conflict.
"""

import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import textwrap
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SYSTEMS = {
    "Linux x86-64": "x86_64-manylinux_2_28",
    "Linux Arm": "aarch64-manylinux_2_28",
    "macOS": "aarch64-apple-darwin",
    "Windows": "x86_64-pc-windows-msvc",
}
PYTHONS = "3.11", "3.14"
_OLDEST_MACOS = "14.0"


@dataclass(frozen=True)
class InstallSet:
    arguments: tuple[str, ...]  # the project with its extras, then any other requirement
    pinned: bool  # whether constraints.txt applies

    @property
    def extras(self) -> list[str]:
        return re.findall(r"[\w-]+", self.arguments[0])

    def __str__(self) -> str:
        return " ".join([*self.arguments, *["(pinned)"] * self.pinned])


def install_sets() -> list[InstallSet]:
    """Read from where they are written, so that no list here can fall behind."""

    def found(pattern: str, file: str) -> list[list[str]]:
        lines = re.findall(pattern, (ROOT / file).read_text(encoding="utf-8"), re.M)
        return [shlex.split(line, comments=True) for line in lines]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    suggested = [[f".[{extra}]"] for extra in project["optional-dependencies"]]
    suggested += found(r"^pip install (.+)$", "README.md")
    suggested += found(r"^pip install (.+)$", "docs/backends.md")
    # ggml goes with any other extra, so the combinations get it as well.
    suggested = [[a[0].replace(",", ",ggml,", 1), *a[1:]] for a in suggested]
    ours = found(r"PACKAGES := (.+)$", "Makefile")
    ours += runpy.run_path(str(ROOT / "scripts/gpu_check.py"))["SETS"].values()
    sets = [InstallSet(tuple(arguments), False) for arguments in suggested]
    sets += [InstallSet(tuple(arguments), True) for arguments in ours]
    return list(dict.fromkeys(sets))


def conflict(packages: InstallSet, system: str, python: str, cache: str) -> str | None:
    """Why the set does not resolve, or resolves to packages that do not fit each other."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "-", "--quiet"]
    command += ["--no-config", "--python-platform", SYSTEMS[system], "--python-version", python]
    command += ["--python", sys.executable, "--no-python-downloads"]  # it only reads metadata
    command += ["--cache-dir", cache]
    # A missing wheel counts too. Only ggml is meant to be compiled.
    command += ["--only-binary", ":all:", "--no-binary", "ggml-python"]
    command += [f"--extra={extra}" for extra in packages.extras]
    command += ["--constraint=constraints.txt"] * packages.pinned
    done = subprocess.run(
        command,
        input="\n".join(packages.arguments[1:]),
        capture_output=True,
        encoding="utf-8",
        cwd=ROOT,
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": _OLDEST_MACOS},
    )
    if done.returncode:
        return done.stderr or f"uv exited with {done.returncode}"
    return mixed_cuda(done.stdout)


def mixed_cuda(resolved: str) -> str | None:
    """NVIDIA renamed its packages for CUDA 13, so a resolver sees no conflict with those for 12."""
    compilers = re.findall(r"^nvidia-cuda-nvrtc\S*", resolved, re.M)
    return f"It mixes two CUDAs: {' and '.join(compilers)}" if len(compilers) > 1 else None


def conflicts(packages: InstallSet, cache: str) -> dict[str, str]:
    """By system and Python."""
    with ThreadPoolExecutor(4) as pool:
        jobs = {
            f"{system}, Python {python}": pool.submit(conflict, packages, system, python, cache)
            for system, python in itertools.product(SYSTEMS, PYTHONS)
        }
    return {place: text for place, job in jobs.items() if (text := job.result())}


def main(arguments: list[str]) -> int:
    failed = False
    with tempfile.TemporaryDirectory() as cache:
        for packages in [InstallSet(tuple(arguments), True)] if arguments else install_sets():
            found = conflicts(packages, cache)
            print(f"{'FAILED' if found else 'ok'}: {packages}", flush=True)
            for place, text in found.items():
                print(f"  {place}:\n{textwrap.indent(text.strip(), '    ')}")
            failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
