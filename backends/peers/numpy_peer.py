"""NumPy as a peer."""

from importlib.metadata import version

import numpy as np

from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.peers import ufuncs
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.protocol import Backend, Device, Program, in_sequence
from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance


class NumpyBackend(Backend):
    def devices(self) -> list[Device]:
        return [host_device()]

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__, "ml_dtypes": version("ml_dtypes")}

    def threads_used(self, requested: int) -> int:
        return 1

    def unsupported(self, graph: Graph, device: Device) -> str | None:
        return ufuncs.unsupported("NumPy", graph)

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        return ufuncs.scratch_bytes(graph)

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return ufuncs.tolerance(node)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return NumpyProgram(plan, threads)


class NumpyProgram(HostProgram, ArrayProgram):
    def allocate(self) -> None:
        super().allocate()
        steps = (ufuncs.ufunc_step(np, self.array, node) for node in self.plan.graph.nodes)
        self.run = self.custom(self.array) if self.custom else in_sequence(list(steps))

    def array(self, layout: Layout) -> Array:
        dtype, offset = layout.tensor.dtype.numpy, self.plan.offset(layout.tensor)
        return np.ndarray(layout.shape, dtype, self.buffer, offset, layout.byte_strides)
