"""The `cards` fixture: two stand-in cards for every process that a test starts."""

import os
import subprocess

import pytest

from tests.standin.emulator import HERE
from tests.standin.toolchain import NO_COMPILER, compiler_works

MIB = 1 << 20


class Cards:
    def __init__(self, root):
        self.root = root
        for number in (0, 1):
            (root / str(number) / "used").mkdir(parents=True)
            self.set(
                number, total=4096 * MIB, temperature=50 + number, clock=1000, bus=256, throttle=1
            )

    def set(self, number, **facts):
        for name, value in facts.items():
            (self.root / str(number) / name).write_text(str(value))

    def occupy(self, number):
        (self.root / str(number) / "used" / str(os.getpid())).write_text(str(500 * MIB))

    @property
    def events(self):
        return (self.root / "events").read_text().splitlines()


@pytest.fixture
def cards(tmp_path, monkeypatch):
    pytest.importorskip("cupy_backends", reason="CuPy is not installed")
    if not compiler_works():
        pytest.skip(NO_COMPILER)
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", HERE / "nvml.c", "-o", library], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_CARDS", str(tmp_path / "cards"))
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.syspath_prepend(HERE / "site")
    return Cards(tmp_path / "cards")
