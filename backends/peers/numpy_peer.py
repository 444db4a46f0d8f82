"""NumPy as a peer."""

from importlib.metadata import version

import numpy as np

from ggbench.backends.devices import Device
from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.peers import ufuncs
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.protocol import Program
from ggbench.ops.dtypes import Array
from ggbench.ops.planner import Plan


class NumpyBackend(ufuncs.UfuncBackend):
    title = "NumPy"

    def devices(self) -> list[Device]:
        return [host_device()]

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__, "ml_dtypes": version("ml_dtypes")}

    def threads_used(self, requested: int) -> int:
        return 1

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return NumpyProgram(plan, threads)


class NumpyProgram(HostProgram, ArrayProgram):
    def allocate(self) -> None:
        super().allocate()
        graph = self.plan.graph
        self.run = (
            self.custom(self.array) if self.custom else ufuncs.stock_run(np, self.array, graph)
        )

    def array(self, layout: Layout) -> Array:
        dtype, offset = layout.tensor.dtype.numpy, self.plan.offset(layout.tensor)
        return np.ndarray(layout.shape, dtype, self.buffer, offset, layout.byte_strides)
