"""CuPy's stock ufuncs as a peer."""

import os
from typing import Any

from ggbench.backends.cuda.runtime import (
    CupyBasedBackend,
    CupyBasedProgram,
    architectures,
    load_cupy,
)
from ggbench.backends.peers import ufuncs
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.protocol import Device, Program, in_sequence
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance


class CupyBackend(CupyBasedBackend):
    def unsupported(self, graph: Graph, device: Device) -> str | None:
        own, known = architectures(load_cupy(), device.ordinal)
        if known and own // 10 > known // 10 and os.environ.get("CUPY_COMPILE_WITH_PTX") != "1":
            return (
                "the card is newer than this CUDA's compiler, so CuPy's own kernels would not "
                "load. Upgrade NVRTC, or set CUPY_COMPILE_WITH_PTX=1."
            )
        return super().unsupported(graph, device) or ufuncs.unsupported("CuPy", graph)

    def special_values_differ(self, graph: Graph, device: Device) -> str | None:
        return "CuPy compiles its kernels to flush subnormals to zero"

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        return ufuncs.scratch_bytes(graph)

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return ufuncs.tolerance(node)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return CupyProgram(plan, device)


class CupyProgram(CupyBasedProgram, ArrayProgram):
    def __init__(self, plan: Plan, device: Device) -> None:
        super().__init__(plan, device)
        self._callers_allocator = self.card.cuda.get_allocator()

    def allocate(self) -> None:
        super().allocate()
        cupy = load_cupy()
        # Temporaries get a pool, as CuPy's users have. It is new, so the meter sees them.
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
        arrays: dict[object, Any] = {}

        def array(layout: Layout) -> Any:
            # In place, CuPy copies an operand first unless it is the very object of the output.
            dtype, offset = layout.tensor.dtype, self.plan.offset(layout.tensor)
            pointer = cupy.cuda.MemoryPointer(self.memory, offset)
            made = cupy.ndarray(layout.shape, dtype.numpy, pointer, layout.byte_strides)
            return arrays.setdefault((offset, dtype, layout.shape, layout.strides), made)

        steps = (ufuncs.ufunc_step(cupy, array, node) for node in self.plan.graph.nodes)
        self.run = self.custom(array) if self.custom else in_sequence(list(steps))

    def release(self) -> None:
        super().release()
        self.card.cuda.set_allocator(self._callers_allocator)
