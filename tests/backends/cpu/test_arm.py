"""The NEON kernels, run under an emulator against the reference."""

import shutil
import sys

import pytest

from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from tests.helpers import TINY_CACHES, conform, conform_on_another_target, ops_of
from tests.standin.arm import TOOLS, ArmBackend

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not all(map(shutil.which, TOOLS)),
    reason="needs Linux with qemu-user and binutils-aarch64-linux-gnu",
)

TRIPLE = "aarch64-unknown-linux-gnu"
# With f16 arithmetic, which LLVM may use in place of a conversion to f32 and back.
RECENT = ArmBackend(
    Target(TRIPLE, "neoverse-n1", "+neon,+fullfp16,+dotprod"),
    Tuning(1, 64 << 10, 32 << 20),
    "neoverse-n1",
)
OLDEST = ArmBackend(Target(TRIPLE, "generic", "+neon"), TINY_CACHES, "cortex-a53")


@pytest.mark.parametrize("op", ops_of("cpu"))
def test_conformance_when_streamed_and_split_between_threads(op):
    assert conform_on_another_target(OLDEST, op, half=1) == []


# Compiling is the cost here, so the element-wise generator is tried on some of its ops only.
@pytest.mark.parametrize(
    "op", ["add", "div", "sqrt", "gelu", "pool2d", "norm", "rope", "timestep-embedding", "mul-mat"]
)
def test_conformance_within_the_cache(op):
    assert conform_on_another_target(RECENT, op, half=0) == []


@pytest.mark.parametrize(
    ("correct", "faulty"), [("\tfadd\tv", "\tfsub\tv"), ("\tfcvtl2\t", "\t// fcvtl2\t")]
)
def test_a_wrong_instruction_would_be_noticed(monkeypatch, correct, faulty):
    assembly = Target.assembly
    monkeypatch.setattr(Target, "assembly", lambda *a: assembly(*a).replace(correct, faulty))
    with pytest.raises(pytest.fail.Exception, match="the reference gives"):
        conform(OLDEST, "add", fuses=True, small_only=True)
