"""Compiles a graph's kernels for the card at hand, and launches them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ggbench.backends.blocks import FORMATS
from ggbench.backends.cuda import source
from ggbench.backends.cuda.kernels import LOWERINGS, generate, scratch_bytes
from ggbench.backends.cuda.runtime import (
    CupyBasedBackend,
    CupyBasedProgram,
    architectures,
    load_cupy,
)
from ggbench.backends.devices import Device
from ggbench.backends.kept import remember
from ggbench.backends.protocol import Program, Step, in_sequence
from ggbench.ops.graph import Graph
from ggbench.ops.planner import ALIGNMENT, Plan
from ggbench.ops.tensors import Tensor


class CudaBackend(CupyBasedBackend):
    title, lowerings, quantised = "cuda", LOWERINGS, tuple(FORMATS)
    rounds_every_step = True

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        return scratch_bytes(graph, device)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return CudaProgram(plan, device)


class CudaProgram(CupyBasedProgram):
    def __init__(
        self, plan: Plan, device: Device, extra_kernels: Sequence[source.KernelSource] = ()
    ) -> None:
        super().__init__(plan, device)
        cuda = self.card.cuda
        self._kernels = generate(plan.graph, device)
        kernels = [kernel for own in self._kernels.values() for kernel in own]
        kernels += extra_kernels
        self._text = source.module_text(kernels)
        if needed := max((kernel.scratch_bytes for kernel in kernels), default=0):
            self.extra_bytes = ALIGNMENT + needed
        own, self._known = architectures(load_cupy(), device.ordinal)
        self._module = cuda.Module()
        # Machine code would not load on a card newer than NVRTC, but its driver compiles PTX.
        compile_it = partial(_compile, self._text, self._known, machine_code=own == self._known)
        self._module.load(remember(f"{own} {self._text}", compile_it))
        self._functions = {each.name: self._module.get_function(each.name) for each in kernels}

    def allocate(self) -> None:
        super().allocate()
        launches = ([self._launch(node, k) for k in own] for node, own in self._kernels.items())
        self.run_in_steps([*map(in_sequence, launches)])

    def scratch_address(self) -> int:
        return int(self.memory.ptr) + -(-self.plan.size_bytes // ALIGNMENT) * ALIGNMENT

    def _launch(self, node: Tensor, kernel: source.KernelSource) -> Step:
        addresses = [self.address(tensor) for tensor in (node, *node.sources)]
        if kernel.scratch_bytes:
            addresses.append(self.scratch_address())
        function, arguments = self._functions[kernel.name], tuple(map(np.uint64, addresses))
        return partial(function, kernel.grid, (kernel.threads,), arguments, kernel.shared_bytes)

    def listings(self) -> dict[str, str]:
        return {"cu": self._text, "ptx": compile_to_ptx(self._text, str(self._known))}


def compile_to_ptx(text: str, architecture: str) -> str:
    """Compile with NVRTC, which needs no driver. `architecture` is a capability, such as "86"."""
    return _compile(text, architecture, machine_code=False).decode()


def _compile(text: str, architecture: object, machine_code: bool) -> bytes:
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(text, "kernels.cu", (), ())
    try:
        target = f"-arch={'sm' if machine_code else 'compute'}_{architecture}"
        nvrtc.compileProgram(program, (*source.OPTIONS, target))
        compiled: bytes = (nvrtc.getCUBIN if machine_code else nvrtc.getPTX)(program)
        return compiled
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
