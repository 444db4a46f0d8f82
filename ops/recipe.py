"""How an op presents itself on the command line."""

from collections.abc import Callable
from dataclasses import dataclass

from ggbench.ops.tensors import Tensor


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    build: Callable[..., Tensor]  # takes the input tensors
    examples: tuple[str, ...]  # options, as typed after the name
    operands: int = 1
    elementwise: bool = False  # so it can run in place
