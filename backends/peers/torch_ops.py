"""Our ops in torch's stock operators."""

from collections.abc import Callable
from functools import partial

import torch

from ggbench.backends.peers.layout import Layout, broadcast_layouts
from ggbench.backends.protocol import Step
from ggbench.ops.graph import op_of
from ggbench.ops.tensors import Tensor


def torch_step(array: Callable[[Layout], torch.Tensor], node: Tensor) -> Step:
    result, operands = broadcast_layouts(node)
    return partial(getattr(torch, op_of(node).name), *map(array, operands), out=array(result))


def scratch_bytes(node: Tensor, on_card: bool) -> int:
    """With mixed dtypes, torch's CPU kernels work on f32 copies of the narrow tensors."""
    if on_card or all(source.dtype is node.dtype for source in node.sources):
        return 0
    return sum(4 * t.elements for t in (node, *node.sources) if t.dtype.itemsize == 2)
