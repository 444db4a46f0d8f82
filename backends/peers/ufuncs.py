"""Our ops in the array functions that NumPy and CuPy share."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ggbench.backends.peers.layout import Layout, broadcast_layouts
from ggbench.backends.protocol import Step
from ggbench.ops.graph import op_of
from ggbench.ops.tensors import Tensor

_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}


def ufunc_step(xp: ModuleType, array: Callable[[Layout], Any], node: Tensor) -> Step:
    result, operands = broadcast_layouts(node)
    function = getattr(xp, _BINARY[op_of(node).name])
    call = partial(function, *map(array, operands), array(result))
    if any(source.dtype is not node.dtype for source in node.sources):
        return partial(call, dtype=xp.float32, casting="unsafe")
    return call
