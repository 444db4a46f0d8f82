"""Tensors and ops with ggml's meaning. The names listed here are public; the modules are not."""

from ggbench.ops.binary import add, div, mul, sub
from ggbench.ops.copying import cont
from ggbench.ops.embedding import timestep_embedding
from ggbench.ops.pooling import pool_1d, pool_2d
from ggbench.ops.tensors import Tensor, permute, tensor, transpose
from ggbench.ops.unary import abs, exp, gelu, log, neg, relu, sigmoid, silu, sqr, sqrt, tanh

__all__ = [
    "Tensor",
    "abs",
    "add",
    "cont",
    "div",
    "exp",
    "gelu",
    "log",
    "mul",
    "neg",
    "permute",
    "pool_1d",
    "pool_2d",
    "relu",
    "sigmoid",
    "silu",
    "sqr",
    "sqrt",
    "sub",
    "tanh",
    "tensor",
    "timestep_embedding",
    "transpose",
]
