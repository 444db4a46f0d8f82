"""Input values: for each input one seeded block, repeated to its length."""

from collections.abc import Sequence

import numpy as np

from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor

# Primes, so that no stride, tile or 32-bit wrap lands a wrong index on the right value.
_BLOCK_LENGTHS = (65521, 65519, 65497, 65479, 65449, 65447, 65437, 65423)
# Apart from each other and from zero, so that sums, differences and quotients stay normal.
_MAGNITUDES = ((2.0, 4.0), (0.5, 1.5))


def input_blocks(graph: Graph, seed: int, fill: Sequence[float] | None) -> dict[Tensor, Array]:
    blocks = {}
    for position, tensor in enumerate(graph.inputs):
        length = min(tensor.elements, _BLOCK_LENGTHS[position % len(_BLOCK_LENGTHS)])
        if fill:
            values = np.full(length, fill[position % len(fill)])
        else:
            random = np.random.default_rng([seed, position])
            values = random.uniform(*_MAGNITUDES[position % 2], length)
            values *= random.choice([-1, 1], length)
        blocks[tensor] = tensor.dtype.narrow(values)
    return blocks
