"""The faster of our own copy and the driver's: the yardstick for `--ceiling` on a card."""

from ggbench.backends.cuda.backend import CudaBackend, CudaProgram
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program, Step
from ggbench.backends.racing import fastest
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan


class CudaCopyBackend(CudaBackend):
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return _CudaCopyProgram(plan, device)


class _CudaCopyProgram(CudaProgram):
    def tune(self) -> None:
        (node,), runtime = self.plan.graph.nodes, self.card.runtime
        if op_of(node).mostly_reads:
            self.form = "read kernel"
            return
        addresses = self.address(node), self.address(node.sources[0])
        current_stream = self.card.cuda.get_current_stream

        def copy() -> None:
            kind = runtime.memcpyDeviceToDevice
            runtime.memcpyAsync(*addresses, node.size_bytes, kind, current_stream().ptr)

        runs: dict[str, Step] = {"copy kernel": self.run, "cudaMemcpy": copy}
        self.form = list(runs)[fastest(list(runs.values()), self.synchronize)]
        self.run = runs[self.form]
