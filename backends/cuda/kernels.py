"""A graph's kernels as source. This needs no card, driver or CuPy."""

from collections.abc import Callable

from ggbench.backends.cuda.elementwise import elementwise_kernel
from ggbench.backends.cuda.source import KernelSource
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.tensors import Op, Tensor

_GENERATORS: dict[type[Op], Callable[[str, Tensor], KernelSource]] = {
    Elementwise: elementwise_kernel,
}


def generate(graph: Graph, prefix: str = "") -> list[KernelSource]:
    """One kernel per node."""
    return [
        _GENERATORS[type(op_of(node))](f"{prefix}{op_of(node).name}_{number}", node)
        for number, node in enumerate(graph.nodes)
    ]
