"""What differs on macOS and Windows, with those systems' answers stood in for."""

import os
import sys

from ggbench.backends import system

M1_MAX = {
    "hw.l1dcachesize": 64 << 10,
    "hw.l2cachesize": 4 << 20,
    "hw.perflevel0.physicalcpu": 8,
    "hw.perflevel0.l1dcachesize": 128 << 10,
    "hw.perflevel0.l2cachesize": 12 << 20,
    "hw.perflevel0.cpusperl2": 4,
}
INTEL_MAC = {"hw.l1dcachesize": 32 << 10, "hw.l2cachesize": 256 << 10, "hw.l3cachesize": 8 << 20}


def caches_of(answers, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system, "_sysctl", lambda name: str(answers.get(name, "")))
    return [(cache.size_bytes >> 10, cache.instances) for cache in system.caches.__wrapped__()]


def test_apple_silicon_is_described_by_its_fast_cores(monkeypatch):
    assert caches_of(M1_MAX, monkeypatch) == [(128, 8), (12 << 10, 2)]
    assert system.physical_cores() == 8


def test_a_mac_with_one_kind_of_core(monkeypatch):
    assert [size for size, _ in caches_of(INTEL_MAC, monkeypatch)] == [32, 256, 8 << 10]


def test_windows_is_told_where_cudas_libraries_lie(monkeypatch, tmp_path):
    toolkit, on_path, unrelated = (tmp_path / name for name in ("cuda/bin/x64", "conda", "tools"))
    for folder in (toolkit, on_path, unrelated):
        folder.mkdir(parents=True)
    (on_path / "cudart64_12.dll").touch()
    added = []
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(os, "add_dll_directory", added.append, raising=False)
    monkeypatch.setattr(system.ctypes, "CDLL", lambda path: list(added))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "cuda"))
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, (unrelated, on_path))))
    assert system.load_library(tmp_path / "ggml.dll") == [toolkit.parent, toolkit, on_path]
