"""Compiles a graph's kernels for the card at hand, and launches them."""

from functools import partial

import numpy as np

from ggbench.backends.cuda import source
from ggbench.backends.cuda.kernels import generate
from ggbench.backends.cuda.runtime import CupyBasedBackend, CupyBasedProgram
from ggbench.backends.protocol import Device, Program, in_sequence
from ggbench.ops.planner import Plan


class CudaBackend(CupyBasedBackend):
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return CudaProgram(plan, device)


class CudaProgram(CupyBasedProgram):
    def __init__(self, plan: Plan, device: Device) -> None:
        super().__init__(plan, device)
        cuda = self.card.cuda
        self._kernels = generate(plan.graph)
        binary, _ = cuda.compiler.compile_using_nvrtc(
            source.module_text(self._kernels), source.OPTIONS, cache_in_memory=True
        )
        self._module = cuda.Module()
        self._module.load(binary)
        self._functions = [self._module.get_function(kernel.name) for kernel in self._kernels]

    def allocate(self) -> None:
        super().allocate()
        steps = []
        for node, kernel, function in zip(
            self.plan.graph.nodes, self._kernels, self._functions, strict=True
        ):
            addresses = tuple(np.uint64(self.address(tensor)) for tensor in (node, *node.sources))
            steps.append(partial(function, (kernel.blocks,), (source.BLOCK_THREADS,), addresses))
        self.run = in_sequence(steps)

    def listings(self) -> dict[str, str]:
        text = source.module_text(self._kernels)
        return {"cu": text, "ptx": compile_to_ptx(text, self.card.cuda.Device().compute_capability)}


def compile_to_ptx(text: str, architecture: str) -> str:
    """Needs NVRTC, but no driver. `architecture` is a compute capability, such as "86"."""
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(text, "kernels.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*source.OPTIONS, f"-arch=sm_{architecture}"))
        return str(nvrtc.getPTX(program).decode())
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
