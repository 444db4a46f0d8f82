"""Tensors and ops with ggml's meaning. The names listed here are public; the modules are not."""

from functools import partial

from ggbench.ops.definitions.attention import flash_attn
from ggbench.ops.definitions.binary import add, div, mul, sub
from ggbench.ops.definitions.casting import cast
from ggbench.ops.definitions.copying import cont
from ggbench.ops.definitions.embedding import timestep_embedding
from ggbench.ops.definitions.gates import geglu, swiglu
from ggbench.ops.definitions.pooling import pool_1d, pool_2d
from ggbench.ops.definitions.products import mul_mat
from ggbench.ops.definitions.reductions import norm, rms_norm, soft_max, sum_rows
from ggbench.ops.definitions.rope import rope
from ggbench.ops.definitions.rows import get_rows
from ggbench.ops.definitions.unary import (
    abs,
    exp,
    gelu,
    log,
    neg,
    relu,
    sigmoid,
    silu,
    sqr,
    sqrt,
    tanh,
)
from ggbench.ops.expression import python_operator
from ggbench.ops.tensors import OPERATORS, Tensor, permute, tensor, transpose

OPERATORS |= {name: partial(python_operator, name) for name in ("add", "sub", "mul", "div", "neg")}

__all__ = [
    "Tensor",
    "abs",
    "add",
    "cast",
    "cont",
    "div",
    "exp",
    "flash_attn",
    "geglu",
    "gelu",
    "get_rows",
    "log",
    "mul",
    "mul_mat",
    "neg",
    "norm",
    "permute",
    "pool_1d",
    "pool_2d",
    "relu",
    "rms_norm",
    "rope",
    "sigmoid",
    "silu",
    "soft_max",
    "sqr",
    "sqrt",
    "sub",
    "sum_rows",
    "swiglu",
    "tanh",
    "tensor",
    "timestep_embedding",
    "transpose",
]
