"""Our ops in torch's stock operators, each into a preallocated output where torch offers that."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ggbench.backends.peers.layout import Layout, broadcast_layouts
from ggbench.backends.protocol import Step, in_sequence
from ggbench.ops.copying import Cont
from ggbench.ops.dtypes import DType
from ggbench.ops.embedding import TimestepEmbedding
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.pooling import Pool
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance

_aten = torch.ops.aten
_RENAMED = {
    "sqr": torch.square,
    "relu": partial(torch.clamp_min, min=0),
    "silu": _aten.silu.out,
    "gelu": partial(torch.nn.functional.gelu, approximate="tanh"),
}


def unsupported(node: Tensor) -> str | None:
    if isinstance(op := node.op, Pool) and any(
        window.padding > window.kernel // 2 for window in (op.columns, op.rows)
    ):
        return "torch's padding is at most half the kernel"
    return None


def narrow_results(graph: Graph) -> dict[Tensor, DType]:
    """torch pools in its input's dtype. A final result is left so, not slowed by a conversion."""
    read = {source.storage for node in graph.nodes for source in node.sources}
    pools = (node for node in graph.nodes if isinstance(node.op, Pool) and node not in read)
    return {
        node: node.sources[0].dtype for node in pools if node.sources[0].dtype is not node.dtype
    }


def tolerance(node: Tensor) -> Tolerance | None:
    if isinstance(node.op, Pool):  # one ulp admits -inf where ggml's max stops at -FLT_MAX
        return Tolerance(ulps=1, precision=node.sources[0].dtype)
    return {
        "relu": Tolerance(),  # the sign of a zero is not checked
        "sqrt": Tolerance(ulps=1),
        "gelu": Tolerance(ulps=4, absolute=1e-36, per_input=2**-22),
    }.get(op_of(node).name)


def scratch_bytes(node: Tensor, on_card: bool) -> int:
    if isinstance(node.op, Pool):  # max's indices, and a contiguous copy of a view
        (x,) = node.sources
        return 8 * node.elements * (node.op.mode == "max") + x.size_bytes * (not x.is_contiguous)
    if isinstance(node.op, TimestepEmbedding):
        return node.size_bytes // 2
    if on_card or all(source.dtype is node.dtype for source in node.sources):
        return 0
    # With mixed dtypes, torch's CPU kernels work on f32 copies of the narrow tensors.
    return sum(4 * t.elements for t in (node, *node.sources) if t.dtype.itemsize == 2)


def torch_forms(
    array: Callable[[Layout], torch.Tensor], node: Tensor, stored_as: DType
) -> list[Step]:
    """The stock ways to compute `node`. The caller times them and keeps the fastest."""
    op, whole = op_of(node), Layout.of(node)
    if isinstance(op, Pool):
        out = array(replace(whole, stored_as=stored_as))
        return _pool_forms(op, out, array(Layout.of(node.sources[0])))
    if isinstance(op, TimestepEmbedding):
        return _embedding_forms(op, array(whole)[0, 0], array(Layout.of(node.sources[0])))
    result, layouts = broadcast_layouts(node)
    out, operands = array(result), [array(layout) for layout in layouts]
    if isinstance(op, Cont):
        # With two axes torch takes a blocked path on one thread, with more a parallel one.
        forms = [partial(out.copy_, operands[0]), partial(out[None].copy_, operands[0][None])]
        return [*forms] if out.dim() == 2 else [forms[0]]
    return [partial(_RENAMED.get(op.name) or getattr(torch, op.name), *operands, out=out)]


def _pool_forms(op: Pool, out: torch.Tensor, x: torch.Tensor) -> list[Step]:
    if out.dtype != x.dtype:
        narrow = torch.empty_like(out, dtype=x.dtype)
        convert = partial(out.copy_, narrow)
        return [in_sequence([form, convert]) for form in _pool_forms(op, narrow, x)]
    if op.is_1d and x.is_contiguous():  # rows as channels, which is what torch's threads share
        x, out = (tensor.view(1, -1, 1, tensor.shape[-1]) for tensor in (x, out))
    elif not x.is_contiguous():  # lest torch take the strides for channels-last
        packed = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        return [
            in_sequence([partial(packed.copy_, x), form]) for form in _pool_forms(op, out, packed)
        ]
    window = [
        [getattr(op.rows, k), getattr(op.columns, k)] for k in ("kernel", "stride", "padding")
    ]
    if op.mode == "avg":
        return [partial(_aten.avg_pool2d.out, x, *window, False, not op.is_1d, out=out)]
    indices = torch.empty(out.shape, dtype=torch.int64, device=out.device)
    forms: list[Step] = [
        partial(_aten.max_pool2d_with_indices.out, x, *window, out=out, indices=indices)
    ]
    if op.is_1d:  # this one keeps no indices, but has no `out`
        along_rows = partial(torch.max_pool1d, x[:, :, 0], *(pair[1] for pair in window))
        forms.append(lambda: out[:, :, 0].copy_(along_rows()))
    return forms


def _embedding_forms(op: TimestepEmbedding, out: torch.Tensor, t: torch.Tensor) -> list[Step]:
    cosines, sines = out[:, : op.half], out[:, op.half : 2 * op.half]
    frequencies = torch.from_numpy(op.frequencies().astype("float32")).to(out.device)
    angles = torch.empty(cosines.shape, device=out.device)
    multiply = partial(torch.mul, t.reshape(-1, 1), frequencies, out=angles)
    padding: list[Step] = [out[:, -1].zero_] * (op.dim % 2)
    strided: list[Step] = [
        multiply,
        partial(torch.cos, angles, out=cosines),
        partial(torch.sin, angles, out=sines),
    ]
    packed: list[Step] = [multiply, angles.cos_, partial(cosines.copy_, angles)]
    packed += [multiply, angles.sin_, partial(sines.copy_, angles)]
    return [in_sequence(steps + padding) for steps in (strided, packed)]
