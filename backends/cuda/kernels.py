"""A graph's kernels as source. This needs no card, driver or CuPy."""

from collections.abc import Callable

from ggbench.backends.cuda.elementwise import elementwise_kernel
from ggbench.backends.cuda.embedding import embedding_kernel
from ggbench.backends.cuda.pooling import pool_kernel
from ggbench.backends.cuda.source import KernelSource
from ggbench.backends.cuda.transpose import cont_kernel
from ggbench.backends.protocol import kernel_name
from ggbench.ops.copying import Cont
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.embedding import TimestepEmbedding
from ggbench.ops.fusion import Fused
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.pooling import Pool
from ggbench.ops.tensors import Op, Tensor

_GENERATORS: dict[type[Op], Callable[[str, Tensor], KernelSource]] = {
    Elementwise: elementwise_kernel,
    Fused: elementwise_kernel,
    Cont: cont_kernel,
    Pool: pool_kernel,
    TimestepEmbedding: embedding_kernel,
}


def generate(graph: Graph, prefix: str = "") -> list[KernelSource]:
    """One kernel per node."""
    return [
        _GENERATORS[type(op_of(node))](prefix + kernel_name(node, number), node)
        for number, node in enumerate(graph.nodes)
    ]
