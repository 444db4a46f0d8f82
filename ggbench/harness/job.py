"""What a worker is asked to run."""

from dataclasses import dataclass

from ggbench.backends.protocol import Backend, Device
from ggbench.ops.fusion import fuse
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan, plan_memory
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance


@dataclass(frozen=True, eq=False)
class Job:
    graph: Graph  # unfused: a fused formula can be too deep to pickle
    fusion: bool
    inplace: bool
    device: Device
    threads: int

    def plan(self) -> Plan:
        return make_plan(self.graph, self.fusion, self.inplace)

    def tolerances(self, backend: Backend) -> dict[Tensor, Tolerance]:
        own = ((node, backend.tolerance(node, self.device)) for node in self.graph.nodes)
        return {node: tolerance for node, tolerance in own if tolerance}


def make_plan(graph: Graph, fusion: bool, inplace: bool) -> Plan:
    return plan_memory(fuse(graph) if fusion else graph, inplace)
