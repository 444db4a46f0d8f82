"""A graph's kernels as source. This needs no card, driver or CuPy."""

from collections.abc import Callable

from ggbench.backends.cuda.elementwise import elementwise_kernel
from ggbench.backends.cuda.embedding import embedding_kernel
from ggbench.backends.cuda.gather import get_rows_kernel
from ggbench.backends.cuda.pooling import pool_kernel
from ggbench.backends.cuda.quantised_products import product_kernel
from ggbench.backends.cuda.quantising import dequantise_kernel, quantise_kernel
from ggbench.backends.cuda.rope import rope_kernel
from ggbench.backends.cuda.rows import row_kernel
from ggbench.backends.cuda.source import KernelSource
from ggbench.backends.cuda.transpose import cont_kernel
from ggbench.backends.lowering import Lowering, ProductLowering, lowering_of
from ggbench.backends.protocol import kernel_name
from ggbench.ops.declaration import Op
from ggbench.ops.definitions.casting import Dequantise, Quantise
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.definitions.products import MulMat
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import Graph
from ggbench.ops.rowwise import RowOp
from ggbench.ops.tensors import Tensor

LOWERINGS: dict[type[Op], Lowering[Callable[[str, Tensor], KernelSource]]] = {
    Elementwise: Lowering(elementwise_kernel),
    RowOp: Lowering(row_kernel),
    MulMat: ProductLowering(product_kernel),
    Quantise: Lowering(quantise_kernel),
    Dequantise: Lowering(dequantise_kernel),
    Rope: Lowering(rope_kernel),
    GetRows: Lowering(get_rows_kernel),
    Cont: Lowering(cont_kernel),
    Pool: Lowering(pool_kernel),
    TimestepEmbedding: Lowering(embedding_kernel),
}


def generate(graph: Graph, prefix: str = "") -> list[KernelSource]:
    """One kernel per node."""
    return [
        lowering_of(LOWERINGS, node).build(prefix + kernel_name(node, number), node)
        for number, node in enumerate(graph.nodes)
    ]
