"""Our kernels with each tensor in an allocation of its own, for compute-sanitizer to watch.

A program's tensors share one allocation, where a read that strays into a neighbour is legal.
`make gpu-check` runs `test_on_a_card` under memcheck and racecheck.
"""

import json
import os
import subprocess
import sys

import pytest

from ggbench import ops
from ggbench.backends.cuda.backend import CudaBackend, CudaProgram
from ggbench.backends.cuda.runtime import CupyBasedProgram
from ggbench.ops.graph import Graph
from ggbench.ops.planner import ALIGNMENT
from ggbench.worker.trial import run_trial
from tests.helpers import conform, job_of, ops_of
from tests.standin.cards import cards  # noqa: F401


class OwnMemory(CupyBasedProgram):
    guards = {}  # noqa: RUF012

    def allocate(self):
        self.memory = {}
        for tensor in self.plan.graph.inputs + self.plan.graph.nodes:
            donor = next((s for s in tensor.sources if self.plan.overwrites(tensor, s)), None)
            self.memory[tensor] = (
                self.memory[donor.storage] if donor else self.card.allocate(tensor.size_bytes)
            )

    def address(self, tensor):
        return self.memory[tensor.storage].ptr


class OwnAllocationsProgram(CudaProgram, OwnMemory):
    """CudaProgram's launches, over OwnMemory's allocations."""

    def scratch_address(self):
        if "scratch" not in self.memory:
            self.memory["scratch"] = self.card.allocate(self.extra_bytes - ALIGNMENT)
        return self.memory["scratch"].ptr


class OwnAllocationsBackend(CudaBackend):
    def prepare(self, plan, device, threads):
        return OwnAllocationsProgram(plan, device)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ops_of("cuda"))
def test_on_a_card(op, card):
    backend = OwnAllocationsBackend()
    assert conform(backend, op, fuses=True, device=card, small_only=True) == []


def print_allocations():
    """Verify a chain with a transpose, and show the sizes that it asks of the card."""
    a, b = ops.tensor("f32", (33, 17)), ops.tensor("f16", (33,))
    graph = Graph.of(ops.neg(ops.cont(ops.transpose(ops.add(a, b)))))
    backend, sizes = OwnAllocationsBackend(), {}
    for name, inplace in (("out of place", False), ("in place", True)):
        job = job_of(graph.outputs, backend.devices()[0], fuses=False, inplace=inplace)
        run_trial(backend, job, "ordinary", 0)
        program = backend.prepare(job.plan, job.device, 1)
        program.allocate()
        blocks = {program.address(tensor): block for tensor, block in program.memory.items()}
        sizes[name] = sorted(block.size for block in blocks.values())
    print(json.dumps(sizes))


@pytest.mark.usefixtures("cards")
def test_each_tensor_gets_exactly_its_size_unless_it_is_computed_in_place():
    script = "import tests.backends.cuda.test_own_allocations as t; t.print_allocations()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    matrix, row = 33 * 17 * 4, 33 * 2
    # The negation always overwrites the transpose, and in place the sum overwrites `a`.
    assert json.loads(done.stdout) == {
        "out of place": [row, matrix, matrix, matrix],
        "in place": [row, matrix, matrix],
    }
