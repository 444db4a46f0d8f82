import os
from pathlib import Path

import pytest

from ggbench.model import own_ops


@pytest.fixture(autouse=True)
def _own_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(own_ops, "_READ_SHAPE", (4096, 64))


@pytest.fixture
def llama(monkeypatch):
    """Puts a real llama.cpp on the PATH, and gives the folder of its programs."""
    if not (folder := os.environ.get("GGBENCH_TEST_VULKAN_GGML")):
        pytest.skip("needs GGBENCH_TEST_VULKAN_GGML, a llama.cpp with its programs")
    monkeypatch.setenv("PATH", f"{folder}/bin", prepend=os.pathsep)
    return Path(folder, "bin")
