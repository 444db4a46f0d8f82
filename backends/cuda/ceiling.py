"""The faster of our own copy and the driver's: the yardstick for `--ceiling` on a card."""

from ggbench.backends.cuda.backend import CudaBackend, CudaProgram
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program, Step
from ggbench.backends.racing import FastestForm
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan


class CudaCopyBackend(CudaBackend):
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return _CudaCopyProgram(plan, device)


class _CudaCopyProgram(CudaProgram, FastestForm):
    def forms(self) -> dict[str, Step]:
        (node,), (kernel,), runtime = self.plan.graph.nodes, self.steps, self.card.runtime
        if op_of(node).mostly_reads:
            return {"read kernel": kernel}
        addresses = self.address(node), self.address(node.sources[0])
        current_stream = self.card.cuda.get_current_stream

        def copy() -> None:
            kind = runtime.memcpyDeviceToDevice
            runtime.memcpyAsync(*addresses, node.size_bytes, kind, current_stream().ptr)

        return {"copy kernel": kernel, "cudaMemcpy": copy}
