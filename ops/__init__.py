"""Tensors and ops with ggml's meaning. The names listed here are public; the modules are not."""

from ggbench.ops.elementwise import add, div, mul, sub
from ggbench.ops.tensors import Tensor, permute, tensor, transpose

__all__ = ["Tensor", "add", "div", "mul", "permute", "sub", "tensor", "transpose"]
