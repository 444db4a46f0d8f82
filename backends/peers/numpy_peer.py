"""NumPy as a peer."""

from importlib.metadata import version

import numpy as np

from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.peers.layout import Layout
from ggbench.backends.peers.ufuncs import ufunc_step
from ggbench.backends.protocol import Backend, Device, Program, in_sequence
from ggbench.ops.dtypes import Array
from ggbench.ops.planner import Plan


class NumpyBackend(Backend):
    def devices(self) -> list[Device]:
        return [host_device()]

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__, "ml_dtypes": version("ml_dtypes")}

    def threads_used(self, requested: int) -> int:
        return 1

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return NumpyProgram(plan, threads)


class NumpyProgram(HostProgram):
    def allocate(self) -> None:
        super().allocate()
        self.run = in_sequence([ufunc_step(np, self.array, n) for n in self.plan.graph.nodes])

    def array(self, layout: Layout) -> Array:
        dtype, offset = layout.tensor.dtype.numpy, self.plan.offset(layout.tensor)
        return np.ndarray(layout.shape, dtype, self.buffer, offset, layout.byte_strides)
