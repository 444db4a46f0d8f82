"""Times each kernel of a graph where it runs: after the kernels that make its inputs."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

from ggbench.backends.protocol import Program
from ggbench.ops.fusion import Fused
from ggbench.ops.graph import op_of
from ggbench.ops.tensors import Tensor
from ggbench.records.case import KernelTime
from ggbench.worker.timing import CLOCK_RESOLUTION_S

_FEWEST_PASSES, _SECONDS = 3, 0.05


def time_kernels(
    copies: Sequence[Program], restore: Callable[[Program], None]
) -> list[KernelTime] | None:
    """Run the copies of a program in turn, kernel by kernel. One opaque call gives None."""
    steps = [copy.steps_by_node() for copy in copies]
    if not steps[0]:
        return None
    times: dict[Tensor, list[float]] = {node: [] for node in copies[0].plan.graph.nodes}
    deadline = time.monotonic() + _SECONDS
    for count, (copy, own) in enumerate(itertools.cycle(zip(copies, steps, strict=True))):
        if count >= _FEWEST_PASSES and time.monotonic() > deadline:
            break
        restore(copy)
        copy.synchronize()
        for node, step in own.items():
            start = time.perf_counter()
            step()
            copy.synchronize()
            times[node].append(max(time.perf_counter() - start, CLOCK_RESOLUTION_S))
    return KernelTime.shares([(_name(n), statistics.median(each)) for n, each in times.items()])


def _name(node: Tensor) -> str:
    members = node.op.members if isinstance(node.op, Fused) else (node,)
    return "+".join(op_of(member).name for member in members)
