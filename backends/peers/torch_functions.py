"""Our ops as plain functions of torch, written so that its compiler makes quick code of them."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from ggbench.backends.devices import Device
from ggbench.backends.lowering import Lowering, lowering_of
from ggbench.backends.peers import torch_lowerings
from ggbench.ops.declaration import Op
from ggbench.ops.definitions import binary, gates, reductions, unary
from ggbench.ops.definitions.casting import Cast
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.definitions.pooling import Pool, Pool1d, Pool2d
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import Array
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import EITHER_ZERO, Tolerance

# From the node and its operands in f32, with four axes each.
Function: TypeAlias = Callable[..., torch.Tensor]
_MOST_WRITTEN_TAPS = 32  # of one row
_GELU = Tolerance(ulps=8, absolute=1e-36, per_input=2**-22)


def _gelu(x: torch.Tensor) -> torch.Tensor:
    """Write the tanh form through exp, which compiles to much quicker code than torch's gelu."""
    return x * torch.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))


def tiled(node: Tensor, x: torch.Tensor) -> torch.Tensor:
    lengths = zip(node.shape[::-1], x.shape, strict=True)
    repeats = [whole // length if length > 1 else 1 for whole, length in lengths]
    return x.repeat(repeats) if max(repeats) > 1 else x


def _elementwise(function: Function, bound: Tolerance | None = None) -> Lowering[Function]:
    return Lowering(lambda node, *operands: function(*operands), bound)


def _soft_max(node: Any, x: torch.Tensor, *masks: torch.Tensor) -> torch.Tensor:
    """Give the rows one axis. With more, the compiler allocates a buffer for all of them."""
    scaled = x if node.op.scale == 1 else x * node.op.scale
    logits = scaled + tiled(node, masks[0]) if masks else scaled
    return torch.softmax(logits.flatten(0, -2), -1).view(logits.shape)


def stored(x: torch.Tensor) -> torch.Tensor:
    """Make the compiler store computed values, instead of computing them at each use."""
    return x.as_strided(x.shape, x.stride())


def _rope(node: Any, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Flip each pair, and join nothing. The compiler would write joined parts to a buffer."""
    op, frequencies = node.op, node.op.frequencies()
    within_pair = -2 if op.mode == "neox" else -1
    signed_frequencies = np.stack([-frequencies, frequencies], within_pair).flatten()
    angles = positions.view(-1, 1, 1) * _constant(signed_frequencies, x)
    head = x[..., : op.n_dims]
    paired = head.unflatten(-1, (2, -1) if op.mode == "neox" else (-1, 2))
    partners = paired.flip(within_pair).flatten(-2)
    turned = head * stored(angles.cos()) + partners * stored(angles.sin())
    return x.slice_scatter(turned, -1, 0, op.n_dims)


def _rope_in_halves(node: Any, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Compute each angle once. A flip is slow unless the halves are whole vectors."""
    op = node.op
    angles = positions.view(-1, 1, 1) * _constant(op.frequencies(), x)
    cosine, sine = stored(angles.cos()), stored(angles.sin())
    within_pair, axes = (-2, (2, -1)) if op.mode == "neox" else (-1, (-1, 2))
    x0, x1 = x[..., : op.n_dims].unflatten(-1, axes).unbind(within_pair)
    turned = torch.stack([x0 * cosine - x1 * sine, x1 * cosine + x0 * sine], within_pair)
    parts = turned.flatten(-2), x[..., op.n_dims :]
    return torch.cat([part.to(getattr(torch, node.dtype.long_name)) for part in parts], -1)


def _embedding(node: Any, t: torch.Tensor) -> torch.Tensor:
    """Write it as one sine, since the compiler would allocate a buffer for joined halves."""
    frequencies, phases = (_constant(each, t) for each in node.op.as_sines())
    sines = (t.view(-1, 1) * frequencies + phases).sin()
    return torch.where(frequencies > 0, sines, 0) if node.op.dim % 2 else sines


def _constant(values: Array, beside: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values.tolist(), dtype=torch.float32, device=beside.device)


def _pool(node: Any, x: torch.Tensor) -> torch.Tensor:
    op = node.op
    kernel, stride, padding = (
        [getattr(op.rows, k), getattr(op.columns, k)] for k in ("kernel", "stride", "padding")
    )
    is_padded_already = x.shape != node.sources[0].shape[::-1]  # by a buffer that we keep
    if is_padded_already:
        padding = [0, 0]
    if x.is_cpu and needs_a_buffer(node):
        x = stored(x)
    if op.mode == "max":
        return functional.max_pool2d(x, kernel, stride, padding)
    if not op.is_1d or not is_padded_already:
        return functional.avg_pool2d(x, kernel, stride, padding, False, not op.is_1d)
    first = torch.arange(node.shape[0], device=x.device) * stride[1] - op.columns.padding
    in_bounds = (first + kernel[1]).clamp(max=node.sources[0].shape[0]) - first.clamp(min=0)
    return functional.avg_pool2d(x, kernel, stride, divisor_override=1) / in_bounds


def _pool_rows_first(node: Any, x: torch.Tensor) -> torch.Tensor:
    """Pool whole rows first, which needs no strided loads and leaves fewer of those."""
    op, rows, columns = node.op, node.op.rows, node.op.columns
    reduce = torch.amax if op.mode == "max" else torch.sum
    x = functional.pad(x, (0, 0, rows.padding, rows.padding), value=op.start)
    x = reduce(x.unfold(-2, rows.kernel, rows.stride), -1)
    x = stored(functional.pad(x, (columns.padding, columns.padding), value=op.start))
    x = reduce(x.unfold(-1, columns.kernel, columns.stride), -1)
    return x if op.mode == "max" else x / (rows.kernel * columns.kernel)


def _pool_by_columns(node: Any, x: torch.Tensor) -> torch.Tensor:
    """Write out each window of a very short row, so that nothing is padded."""
    window, results = node.op.columns, []
    for output in range(node.shape[0]):
        left = output * window.stride - window.padding
        taps = x[..., max(0, left) : left + window.kernel].unbind(-1)
        total = functools.reduce(torch.maximum if node.op.mode == "max" else torch.add, taps)
        results.append(total if node.op.mode == "max" else total / len(taps))
    return torch.stack(results, -1)


def rivals_for(node: Any) -> dict[type[Op], Lowering[Function]]:
    """Give the function that races a node's usual one on the CPU, if it has one."""
    if isinstance(node.op, Pool1d):
        is_short = node.shape[0] * node.op.columns.kernel <= _MOST_WRITTEN_TAPS
        return {Pool1d: Lowering(_pool_by_columns)} if is_short else {}
    return {op: rival for op, rival in _RIVALS.items() if isinstance(node.op, op)}


def needs_a_buffer(pool: Any) -> bool:
    """On the CPU, loads are slow if padding masks them, or if windows repeat 16-bit ones."""
    rows, columns = pool.op.rows, pool.op.columns
    is_repeated = rows.kernel * columns.kernel >= 2 * rows.stride * columns.stride
    is_padded = rows.padding or columns.padding
    return bool(is_padded or (is_repeated and pool.sources[0].dtype.itemsize == 2))


def padded_shape(pool: Any) -> list[int]:
    width, height, *planes = pool.sources[0].shape
    return [*planes[::-1], height + 2 * pool.op.rows.padding, width + 2 * pool.op.columns.padding]


class _CompiledPool(Lowering[Function]):
    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        has_buffer = not device.is_card and (needs_a_buffer(node) or isinstance(node.op, Pool2d))
        return super().scratch_bytes(node, device) + has_buffer * 4 * math.prod(padded_shape(node))

    def refusal(self, node: Tensor, device: Device) -> str | None:
        return lowering_of(torch_lowerings.LOWERINGS, node).refusal(node, device)


LOWERINGS: dict[type[Op], Lowering[Function]] = {
    binary.Add: _elementwise(torch.add),
    binary.Sub: _elementwise(torch.sub),
    binary.Mul: _elementwise(torch.mul),
    binary.Div: _elementwise(torch.div, Tolerance(ulps=2)),
    unary.Neg: _elementwise(torch.neg, EITHER_ZERO),
    unary.Abs: _elementwise(torch.abs),
    unary.Sqr: _elementwise(torch.square),
    unary.Sqrt: _elementwise(torch.sqrt, Tolerance(ulps=2)),
    unary.Exp: _elementwise(torch.exp),
    unary.Log: _elementwise(torch.log),
    unary.Tanh: _elementwise(torch.tanh),
    unary.Relu: _elementwise(torch.relu, EITHER_ZERO),
    unary.Sigmoid: _elementwise(torch.sigmoid),
    unary.Silu: _elementwise(functional.silu),
    unary.Gelu: _elementwise(_gelu, _GELU),
    gates.Swiglu: _elementwise(lambda a, b: functional.silu(a) * b),
    gates.Geglu: _elementwise(lambda a, b: _gelu(a) * b, _GELU),
    Cast: _elementwise(lambda x: x),
    Cont: _elementwise(lambda x: x),
    reductions.RmsNorm: Lowering(lambda n, x: functional.rms_norm(x, n.shape[:1], eps=n.op.eps)),
    reductions.Norm: Lowering(lambda n, x: functional.layer_norm(x, n.shape[:1], eps=n.op.eps)),
    reductions.SoftMax: Lowering(_soft_max, scratch_per_element=4),
    reductions.SumRows: Lowering(lambda _, x: x.sum(-1, keepdim=True)),
    Rope: Lowering(_rope, scratch_per_element=8),
    GetRows: Lowering(lambda _, table, ids: functional.embedding(ids[0, 0, 0], table[0, 0])),
    Pool: _CompiledPool(_pool, Tolerance(ulps=1), scratch_per_element=12),
    TimestepEmbedding: Lowering(_embedding),
}
# On the CPU these are raced against the functions above, since each wins on some shapes.
_RIVALS: dict[type[Op], Lowering[Function]] = {
    Rope: Lowering(_rope_in_halves),
    Pool2d: Lowering(_pool_rows_first),
}
