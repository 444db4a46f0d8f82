"""CuPy's stock ufuncs as a peer."""

from typing import Any

from ggbench.backends.cuda.runtime import CupyBasedBackend, CupyBasedProgram, load_cupy
from ggbench.backends.peers.layout import Layout
from ggbench.backends.peers.ufuncs import ufunc_step
from ggbench.backends.protocol import Device, Program, in_sequence
from ggbench.ops.planner import Plan


class CupyBackend(CupyBasedBackend):
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return CupyProgram(plan, device)


class CupyProgram(CupyBasedProgram):
    def allocate(self) -> None:
        super().allocate()
        cupy = load_cupy()
        arrays: dict[object, Any] = {}

        def array(layout: Layout) -> Any:
            # In place, CuPy copies an operand first unless it is the very object of the output.
            dtype, offset = layout.tensor.dtype, self.plan.offset(layout.tensor)
            pointer = cupy.cuda.MemoryPointer(self.memory, offset)
            made = cupy.ndarray(layout.shape, dtype.numpy, pointer, layout.byte_strides)
            return arrays.setdefault((offset, dtype, layout.shape, layout.strides), made)

        steps = [ufunc_step(cupy, array, node) for node in self.plan.graph.nodes]
        self.run = in_sequence(steps)
