"""PyTorch as a peer."""

from functools import partial

import torch

from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.peers.layout import Layout, Step, broadcast_layouts, in_sequence
from ggbench.backends.protocol import Backend, Device, Program
from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor


class TorchBackend(Backend):
    def devices(self) -> list[Device]:
        return [host_device()]

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        """With mixed dtypes torch works on f32 copies of the narrow tensors."""
        mixed = [n for n in graph.nodes if any(s.dtype is not n.dtype for s in n.sources)]
        narrow = [[t for t in (n, *n.sources) if t.dtype.itemsize == 2] for n in mixed]
        return max((sum(4 * t.elements for t in tensors) for tensors in narrow), default=0)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        torch.set_num_threads(threads)
        return TorchProgram(plan, threads)


class TorchProgram(HostProgram):
    def allocate(self) -> None:
        super().allocate()
        self.run = in_sequence([self._step(node) for node in self.plan.graph.nodes])

    def touch(self, memory: Array) -> None:
        torch.from_numpy(memory).fill_(1)

    def array(self, layout: Layout) -> torch.Tensor:
        memory = torch.from_numpy(self.flat(layout.tensor).view("u1"))
        flat = memory.view(getattr(torch, layout.tensor.dtype.long_name))
        return flat.as_strided(layout.shape, layout.strides)

    def _step(self, node: Tensor) -> Step:
        result, operands = broadcast_layouts(node)
        function = getattr(torch, op_of(node).name)
        return partial(function, *map(self.array, operands), out=self.array(result))
