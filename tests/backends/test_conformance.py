"""The cases of `ggbench check`, on every backend that this machine has."""

import pytest

from ggbench.backends import registry
from ggbench.backends.cpu.backend import CpuBackend, CpuProgram
from ggbench.ops.catalog import CHECKED
from ggbench.ops.definitions.pooling import Pool
from tests.helpers import (
    BASELINE_TARGET,
    TINY_CACHES,
    WIDE_TARGET,
    chosen_trials,
    conform,
    conform_on_another_target,
    is_bound_by_memory,
    needs,
    ops_of,
)


class OtherPaths(CpuBackend):
    """No vector extensions, three threads, and the stores of large tensors on small ones."""

    def prepare(self, plan, device, threads):
        return CpuProgram(plan, BASELINE_TARGET, TINY_CACHES)


class WidePaths(CpuBackend):
    def prepare(self, plan, device, threads):
        return CpuProgram(plan, WIDE_TARGET, TINY_CACHES)


def expected_unsupported(name, op):
    """By number and dtype, from the rule that the docs give."""

    def is_unsupported(trial):
        first = (node := trial.graph.nodes[0]).op
        if name == "torch" and isinstance(first, Pool):
            return any(2 * w.padding > w.kernel for w in (first.columns, first.rows))
        if name == "torch" and op == "flash-attn":
            return len({source.dtype for source in node.sources[1:3]}) > 1
        if name == "cuda":
            return not is_bound_by_memory(trial)
        lacking = op in ("rope", "flash-attn") or isinstance(first, Pool)
        return node.dtype.is_quantised or (name in ("numpy", "cupy") and lacking)

    cases = chosen_trials(op, small_only=True, compiles=False)
    return [(trial.number, trial.dtype) for trial in cases if is_unsupported(trial)]


@pytest.mark.parametrize("op", ["cont", "pool2d", "soft-max", "sum-rows"])
def test_the_kernels_for_wider_vectors(op):
    assert conform_on_another_target(WidePaths(), op, 0) == []


@pytest.mark.parametrize("op", ops_of("cpu"))
def test_our_cpu_kernels(op):
    assert conform(CpuBackend(), op, fuses=True) == []


# Some ops of each generator. The Arm tests take every op down the streamed and threaded paths.
@pytest.mark.parametrize(
    "op",
    [
        "add",
        "sqrt",
        "gelu",
        "cast",
        "cont",
        "pool2d",
        "norm",
        "rope",
        "get-rows",
        "mul-mat",
    ],
)
def test_our_cpu_kernels_on_their_other_paths(op):
    assert conform_on_another_target(OtherPaths(), op, half=0) == []


@pytest.mark.parametrize("op", CHECKED)
@pytest.mark.parametrize("name", ["numpy", pytest.param("torch", marks=needs("torch"))])
def test_peers(op, name):
    skipped = conform(
        registry.BACKENDS[name].load(), op, fuses=False, small_only=True, compiles=False
    )
    assert [(t.number, t.dtype) for t in skipped] == expected_unsupported(name, op)


@pytest.mark.gpu
@pytest.mark.parametrize("op", CHECKED)
@pytest.mark.parametrize("name", ["cuda", "cupy", "torch"])
def test_on_a_card(op, name, card):
    entry = registry.BACKENDS[name]
    backend = pytest.importorskip("torch") and entry.load() if name == "torch" else entry.load()
    cards = [device for device in backend.devices() if device.is_card]
    if not cards:
        pytest.skip(f"this {name} is built without CUDA")
    if (name, op) == ("cupy", "mul-mat"):
        pytest.importorskip("cupy_backends.cuda.libs.cublas", exc_type=ImportError)
    skipped = conform(
        backend, op, entry.fuses, device=cards[0], small_only=name != "cuda", compiles=False
    )
    assert [(t.number, t.dtype) for t in skipped if t.is_small] == expected_unsupported(name, op)
