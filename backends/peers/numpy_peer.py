"""NumPy as a peer."""

from contextlib import ExitStack
from importlib.metadata import version

import numpy as np
from threadpoolctl import threadpool_limits

from ggbench.backends.devices import Device
from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.peers import ufuncs
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.protocol import Program
from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan


class NumpyBackend(ufuncs.UfuncBackend):
    title = "NumPy"

    def devices(self) -> list[Device]:
        return [host_device()]

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__, "ml_dtypes": version("ml_dtypes")}

    def threads_used(self, graph: Graph, requested: int) -> int:
        return requested if _uses_blas(graph) else 1

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return NumpyProgram(plan, threads)


def _uses_blas(graph: Graph) -> bool:
    return any(op_of(node).multiplies for node in graph.nodes)


class NumpyProgram(HostProgram, ArrayProgram):
    def __init__(self, plan: Plan, threads: int) -> None:
        super().__init__(plan, threads)
        self._settings = ExitStack()
        if _uses_blas(plan.graph):
            self._settings.enter_context(threadpool_limits(threads, "blas"))

    def close(self) -> None:
        super().close()
        self._settings.close()

    def allocate(self) -> None:
        super().allocate()
        graph, array = self.plan.graph, self.array
        self.run_in_steps(
            [self.custom(array)] if self.custom else ufuncs.stock_steps(np, array, graph)
        )

    def array(self, layout: Layout) -> Array:
        offset = self.plan.offset(layout.tensor)
        return np.ndarray(layout.shape, layout.numpy, self.buffer, offset, layout.byte_strides)
