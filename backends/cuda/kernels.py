"""A graph's kernels as source. This needs no card, driver or CuPy."""

from collections.abc import Callable
from typing import TypeAlias

from ggbench.backends.cuda.attention import attention_kernels
from ggbench.backends.cuda.elementwise import elementwise_kernel
from ggbench.backends.cuda.embedding import embedding_kernel
from ggbench.backends.cuda.gather import get_rows_kernel
from ggbench.backends.cuda.pooling import pool_kernel
from ggbench.backends.cuda.quantised_products import product_kernels
from ggbench.backends.cuda.quantising import dequantise_kernel, quantise_kernel
from ggbench.backends.cuda.rope import rope_kernel
from ggbench.backends.cuda.rows import row_kernels
from ggbench.backends.cuda.source import KernelSource
from ggbench.backends.cuda.transpose import cont_kernel
from ggbench.backends.devices import Device
from ggbench.backends.lowering import AttentionLowering, Lowering, ProductLowering, lowering_of
from ggbench.backends.protocol import kernel_name
from ggbench.ops.declaration import Op
from ggbench.ops.definitions.attention import FlashAttn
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

KernelBuilder: TypeAlias = Callable[[str, Tensor, Device], list[KernelSource]]


def _one_kernel(build: Callable[[str, Tensor], KernelSource]) -> Lowering[KernelBuilder]:
    """Lower an op to one kernel, which is the same on any card."""
    return Lowering(lambda name, node, card: [build(name, node)])


LOWERINGS: dict[type[Op], Lowering[KernelBuilder]] = {
    Elementwise: _one_kernel(elementwise_kernel),
    RowOp: Lowering(row_kernels),
    MulMat: ProductLowering(product_kernels),
    FlashAttn: AttentionLowering(attention_kernels),
    Quantise: _one_kernel(quantise_kernel),
    Dequantise: _one_kernel(dequantise_kernel),
    Rope: _one_kernel(rope_kernel),
    GetRows: _one_kernel(get_rows_kernel),
    Cont: _one_kernel(cont_kernel),
    Pool: _one_kernel(pool_kernel),
    TimestepEmbedding: _one_kernel(embedding_kernel),
}


def generate(graph: Graph, card: Device, prefix: str = "") -> dict[Tensor, list[KernelSource]]:
    """Give each node's kernels, in the order that they run."""
    return {
        node: lowering_of(LOWERINGS, node).build(prefix + kernel_name(node, number), node, card)
        for number, node in enumerate(graph.nodes)
    }


def all_kernels(graph: Graph, card: Device, prefix: str = "") -> list[KernelSource]:
    return [kernel for own in generate(graph, card, prefix).values() for kernel in own]


def scratch_bytes(graph: Graph, card: Device) -> int:
    """The nodes run one after another, so they share one scratch."""
    return max((kernel.scratch_bytes for kernel in all_kernels(graph, card)), default=0)
