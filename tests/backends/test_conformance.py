"""The cases of `ggbench check`, on every backend that this machine has."""

import pytest

from ggbench.backends import registry
from ggbench.backends.cpu.backend import CpuBackend, CpuProgram
from ggbench.ops.catalog import TRIALS
from tests.helpers import BASELINE_TARGET, TINY_CACHES, conform, needs

pytestmark = pytest.mark.parametrize("op", TRIALS)


class OtherPaths(CpuBackend):
    """No vector extensions, three threads, and the stores of large tensors on small ones."""

    def prepare(self, plan, device, threads):
        return CpuProgram(plan, BASELINE_TARGET, TINY_CACHES)


def test_our_cpu_kernels(op):
    assert conform(CpuBackend(), op, fuses=True) == []


def test_our_cpu_kernels_on_their_other_paths(op):
    assert conform(OtherPaths(), op, fuses=True, seed=1, small_only=True) == []


@pytest.mark.parametrize("name", ["numpy", pytest.param("torch", marks=needs("torch"))])
def test_peers(op, name):
    skipped = conform(registry.BACKENDS[name].load(), op, fuses=False, small_only=True)
    assert not skipped or op.startswith("pool")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "cupy", "torch"])
def test_on_a_card(op, name, card):
    entry = registry.BACKENDS[name]
    backend = pytest.importorskip("torch") and entry.load() if name == "torch" else entry.load()
    cards = [device for device in backend.devices() if device.is_card]
    if not cards:
        pytest.skip(f"this {name} is built without CUDA")
    skipped = conform(backend, op, entry.fuses, device=cards[0], small_only=name != "cuda")
    assert not skipped or (name != "cuda" and op.startswith("pool"))
