"""Runs gpu_check.py in a Python that has its packages, making one that fits the driver if needed.

python scripts/gpu_setup.py [--install] [PART ...]

This runs before anything is installed, so it uses only the standard library.
"""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONSTRAINTS = ROOT / "constraints.txt"
# Each torch release is built for one CUDA and pins its libraries, which CuPy then shares.
# 2.10 is the last for CUDA 12. The toolkit's pin spares pip a long search for the matching one.
SETS = {
    "cuda13": [".[dev,cuda13,torch]", "torch==2.13.0"],
    "cuda12": [".[dev,cuda12,torch]", "torch==2.10.0", "cuda-toolkit==12.8.1"],
    "cuda12-no-torch": [".[dev,cuda12]"],
}
_OLDEST_CARD_OF_CUDA_13, _OLDEST_CARD_OF_TORCH = (7, 5), (7, 0)
_CAPABILITY_ATTRIBUTES = 75, 76  # major and minor
_MODULES = {"nvidia-ml-py": "pynvml"}


@dataclass(frozen=True)
class Driver:
    cuda: int  # the newest major version that it runs
    oldest_card: tuple[int, ...]  # its compute capability


def find_driver() -> Driver:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        sys.exit("No NVIDIA driver was found, and gpu-check needs a card. Nothing was downloaded.")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    status = cuda.cuInit(0)
    if status or not ask("cuDeviceGetCount"):
        sys.exit(
            f"The NVIDIA driver offers no card (CUDA status {status}). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES. Nothing was downloaded."
        )
    cards = [ask("cuDeviceGet", number) for number in range(ask("cuDeviceGetCount"))]
    capabilities = [
        tuple(ask("cuDeviceGetAttribute", part, card) for part in _CAPABILITY_ATTRIBUTES)
        for card in cards
    ]
    return Driver(ask("cuDriverGetVersion") // 1000, min(capabilities))


def choose_set(driver: Driver, machine: str) -> str:
    if driver.cuda < 12:
        sys.exit(f"The NVIDIA driver runs CUDA {driver.cuda}. Update it to one for 12 or later.")
    if driver.cuda >= 13 and driver.oldest_card >= _OLDEST_CARD_OF_CUDA_13:
        return "cuda13"
    # On Arm, the torch releases of CUDA 12's time are built for the processor only.
    has_torch = machine == "x86_64" and driver.oldest_card >= _OLDEST_CARD_OF_TORCH
    return "cuda12" if has_torch else "cuda12-no-torch"


def requirements() -> dict[str, str]:
    """What gpu-check imports besides CuPy and torch: each package's oldest good version."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = [*project["dependencies"], "hypothesis", "pytest"]
    return {name: oldest for name, _, oldest in (line.partition(">=") for line in lines)}


def has(package: str) -> bool:
    return importlib.util.find_spec(_MODULES.get(package, package.replace("-", "_"))) is not None


def is_older(package: str, version: str) -> bool:
    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)]

    try:
        return numbers(importlib.metadata.version(package)) < numbers(version)
    except importlib.metadata.PackageNotFoundError:  # importable, but not installed by pip
        return False


def how_to_add(packages: list[str]) -> str:
    pip, names = shlex.join([sys.executable, "-m", "pip"]), shlex.join(packages)
    return (
        f"  {pip} install {names}\n"
        "Without a network, run the first of these on a like machine that has one, and bring the "
        "folder along:\n"
        f"  pip download --dest wheels {names}\n"
        f"  {pip} install --no-index --find-links wheels {names}"
    )


def install(name: str) -> Path:
    """Each set has an environment of its own, because two CuPy builds overwrite each other."""
    folder = ROOT / ".venv" / f"gpu-{name}"
    python, stamp = folder / "bin/python", folder / "installed"
    wanted = repr([SETS[name], CONSTRAINTS.read_bytes(), (ROOT / "pyproject.toml").read_bytes()])
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    size = "gigabytes" if "torch" in SETS[name][0] else "hundred megabytes"
    say(f"Installing {shlex.join(SETS[name])} in {folder}. That downloads some {size}.")
    pip = [str(python), "-m", "pip", "install", "--retries", "1", "--constraint", str(CONSTRAINTS)]
    for command in ([sys.executable, "-m", "venv", str(folder)], [*pip, "--editable", *SETS[name]]):
        if subprocess.run(command, cwd=ROOT).returncode:
            sys.exit(
                "The install failed. To use this Python instead, add what it lacks:\n"
                + how_to_add(_for_this_python(name))
            )
    stamp.write_text(wanted)
    return python


def _for_this_python(name: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    cupy = project["optional-dependencies"][name.partition("-")[0]]
    torch = [] if has("torch") else SETS[name][1:]
    return [*missing(), *([] if has("cupy") else (line.partition(";")[0] for line in cupy)), *torch]


def missing() -> list[str]:
    return [
        f"{package}>={oldest}" if oldest else package
        for package, oldest in requirements().items()
        if not has(package)
    ]


def choose_python(always_install: bool) -> Path:
    lacking = missing()
    if has("cupy") and not lacking and not always_install:
        for package, oldest in requirements().items():
            if is_older(package, oldest):
                say(f"{package} is older than {oldest}, which ggbench asks for. Trying it anyway.")
        if not has("torch"):
            say(f"{sys.executable} lacks torch, so the races against it cannot run.")
        return Path(sys.executable)
    name = choose_set(find_driver(), platform.machine())
    if has("cupy") and not always_install:
        # Somebody has prepared this Python for the card, and it may well have no network.
        sys.exit(
            f"{sys.executable} has CuPy, but lacks {', '.join(lacking)}. Add that:\n"
            f"{how_to_add(lacking)}\n"
            "Or let `make gpu-check INSTALL=yes` download an environment of its own."
        )
    if not always_install:
        say(f"{sys.executable} lacks {', '.join(['cupy', *lacking])}.")
    if name == "cuda12-no-torch":
        say("No torch release fits this card and driver, so the races against it cannot run.")
    return install(name)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main(arguments: list[str]) -> None:
    python = choose_python("--install" in arguments)
    parts = [argument for argument in arguments if argument != "--install"]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [str(python), str(ROOT / "scripts/gpu_check.py"), *parts]
    os.execve(python, command, os.environ | {"PYTHONPATH": search_path})


if __name__ == "__main__":
    main(sys.argv[1:])
