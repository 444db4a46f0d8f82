"""Our ops in torch's stock operators, each into a preallocated output where torch offers that."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch

from ggbench.backends.devices import Device
from ggbench.backends.lowering import Lowering
from ggbench.backends.peers import torch_products, torch_rows
from ggbench.backends.peers.layout import Layout, broadcast_layouts
from ggbench.backends.protocol import Step, in_sequence
from ggbench.ops.declaration import Op
from ggbench.ops.definitions import binary, unary
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.definitions.casting import Cast
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.definitions.gates import Gated, Geglu, Swiglu
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.definitions.products import MulMat
from ggbench.ops.definitions.reductions import Norm, RmsNorm, SoftMax, SumRows
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import DType
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import EITHER_ZERO, ROUNDING, Tolerance

_MAX_REPEATED_ROW, _MAX_REPEATS = 63, 512
_aten = torch.ops.aten
_gelu = partial(torch.nn.functional.gelu, approximate="tanh")
# Gives the stock ways to compute a node. The fastest of them is kept.
Forms: TypeAlias = Callable[[Callable[[Layout], torch.Tensor], Tensor], list[Step]]


class TorchLowering(Lowering[Forms]):
    def final_dtype(self, node: Tensor) -> DType:
        """The dtype in which torch leaves a result that nothing reads, to spare a conversion."""
        return node.dtype


class _TorchElementwise(TorchLowering):
    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        if device.is_card or all(source.dtype is node.dtype for source in node.sources):
            return 0
        # With mixed dtypes, torch's CPU kernels work on f32 copies of the narrow tensors.
        return sum(4 * t.elements for t in (node, *node.sources) if t.dtype.itemsize == 2)


class _TorchPool(TorchLowering):
    def refusal(self, node: Tensor, device: Device) -> str | None:
        assert isinstance(node.op, Pool)
        if any(window.padding > window.kernel // 2 for window in (node.op.columns, node.op.rows)):
            return "torch's padding is at most half the kernel"
        return None

    def final_dtype(self, node: Tensor) -> DType:
        return node.sources[0].dtype

    def tolerance(self, node: Tensor, device: Device) -> Tolerance:
        # One ulp admits -inf where ggml's max stops at -FLT_MAX.
        return Tolerance(ulps=1, precision=self.final_dtype(node))

    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        assert isinstance(node.op, Pool)
        indices = 8 * node.elements if node.op.mode == "max" else 0
        return indices + sum(x.size_bytes for x in node.sources if not x.is_contiguous)


class _TorchGate(TorchLowering):
    """Runs a gate as two operators, so the activation is rounded in between."""

    def tolerance(self, node: Tensor, device: Device) -> Tolerance:
        assert isinstance(node.op, Gated)
        own = LOWERINGS[node.op.activation].bound or node.op.tolerance or Tolerance()
        return replace(own, precision=node.sources[0].dtype)


class _TorchRmsNorm(TorchLowering):
    def special_values_differ(self, node: Tensor, device: Device) -> str | None:
        return (
            "on a card, torch's rms-norm gives NaN beside an infinity" if device.is_card else None
        )


class _TorchSoftMax(TorchLowering):
    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        adding_the_mask = LOWERINGS[binary.Add].scratch_bytes(node, device)
        return max(super().scratch_bytes(node, device), adding_the_mask)

    def tolerance(self, node: Tensor, device: Device) -> Tolerance:
        assert isinstance(node.op, SoftMax)
        rounds_logits = node.op.scale != 1 or len(node.sources) > 1
        return replace(node.op.tolerance, precision=node.dtype if rounds_logits else None)


class _TorchSum(TorchLowering):
    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        widens = node.elements == 1 and node.dtype is not DType.F32 and not device.is_card
        return 4 * node.sources[0].elements if widens else 0


class _TorchProduct(TorchLowering):
    def tolerance(self, node: Tensor, device: Device) -> Tolerance:
        dtype = node.sources[0].dtype
        # On a card, parts of a sum may be added in that dtype.
        return Tolerance(per_input=2 * ROUNDING[dtype] if device.is_card else 0, precision=dtype)

    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        weights, x = node.sources
        spread = weights.size_bytes * (node.elements * x.shape[0] // x.shape[1] // weights.elements)
        is_plain = weights.is_contiguous and spread == weights.size_bytes
        return x.size_bytes + 2 * node.size_bytes + (0 if is_plain else spread)


class _TorchAttention(TorchLowering):
    def refusal(self, node: Tensor, device: Device) -> str | None:
        _, k, v, *_ = node.sources
        return None if k.dtype is v.dtype else "torch's keys and values have one dtype"

    def tolerance(self, node: Tensor, device: Device) -> Tolerance:
        """The shares are rounded to the cache's dtype, and so is the result."""
        return Tolerance(per_input=2 * ROUNDING[node.sources[2].dtype])

    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        q, k, _, *masks = node.sources
        return 4 * q.size_bytes + sum(2 * m.size_bytes * q.shape[2] // k.shape[2] for m in masks)


def _operator(function: Callable[..., object], bound: Tolerance | None = None) -> TorchLowering:
    def forms(array: Callable[[Layout], torch.Tensor], node: Tensor) -> list[Step]:
        result, operands = broadcast_layouts(node)
        stock = partial(function, *map(array, operands), out=array(result))
        return [stock, *_with_a_repeated_row(function, array, node)]

    return _TorchElementwise(forms, bound)


def _with_a_repeated_row(
    function: Callable[..., object], array: Callable[[Layout], torch.Tensor], node: Tensor
) -> list[Step]:
    """Join short rows, and repeat the row that is broadcast. torch vectorises within a row."""
    x, row, length = node.sources[0], node.sources[-1], node.shape[0]
    is_short_row = 1 < length <= _MAX_REPEATED_ROW and row.shape == (length, 1, 1, 1)
    if not (is_short_row and x.shape == node.shape and x.is_contiguous):
        return []
    repeats = max(n for n in range(1, _MAX_REPEATS + 1) if node.elements // length % n == 0)
    out, a = (array(Layout.of(each)).view(-1, repeats * length) for each in (node, x))
    b = array(Layout.of(row))[0, 0]
    if repeats == 1 or b.is_cuda:
        return []
    repeated = b.new_empty(repeats, length)
    steps = partial(repeated.copy_, b), partial(function, a, repeated.view(-1), out=out)
    return [in_sequence(steps)]


def _copy(array: Callable[[Layout], torch.Tensor], node: Tensor) -> list[Step]:
    result, (source,) = broadcast_layouts(node)
    out, x = array(result), array(source)
    forms: list[Step] = [partial(out.copy_, x)]
    if out.dim() == 2:  # that form is a blocked one on one thread, and this a parallel one
        forms.append(partial(out[None].copy_, x[None]))
    return forms


def _pool(array: Callable[[Layout], torch.Tensor], node: Tensor) -> list[Step]:
    assert isinstance(node.op, Pool)
    return _pool_forms(node.op, array(Layout.of(node)), array(Layout.of(node.sources[0])))


def _pool_forms(op: Pool, out: torch.Tensor, x: torch.Tensor) -> list[Step]:
    if out.dtype != x.dtype:
        narrow = torch.empty_like(out, dtype=x.dtype)
        convert = partial(out.copy_, narrow)
        return [in_sequence([form, convert]) for form in _pool_forms(op, narrow, x)]
    if op.is_1d and x.is_contiguous():  # rows as channels, which is what torch's threads share
        x, out = (tensor.view(1, -1, 1, tensor.shape[-1]) for tensor in (x, out))
    elif not x.is_contiguous():  # or torch may take the strides for channels-last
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


def _embedding(array: Callable[[Layout], torch.Tensor], node: Tensor) -> list[Step]:
    op, out, t = node.op, array(Layout.of(node))[0, 0], array(Layout.of(node.sources[0]))
    assert isinstance(op, TimestepEmbedding)
    cosines, sines = out[:, : op.half], out[:, op.half : 2 * op.half]
    frequencies = torch.from_numpy(op.frequencies().astype("float32")).to(out.device)
    angles = torch.empty(cosines.shape, device=out.device)
    padding: list[Step] = [out[:, -1].zero_] if op.dim % 2 else []
    strided: list[Step] = [
        partial(torch.mul, t.reshape(-1, 1), frequencies, out=angles),
        partial(torch.cos, angles, out=cosines),
        partial(torch.sin, angles, out=sines),
    ]
    rates, phases = (torch.from_numpy(x.astype("float32")).to(out.device) for x in op.as_sines())
    one_sine: list[Step] = [
        partial(torch.addcmul, phases, t.reshape(-1, 1), rates, out=out),
        out.sin_,
    ]
    return [in_sequence(steps + padding) for steps in (strided, one_sine)]


LOWERINGS: dict[type[Op], TorchLowering] = {
    binary.Add: _operator(torch.add),
    binary.Sub: _operator(torch.sub),
    binary.Mul: _operator(torch.mul),
    binary.Div: _operator(torch.div),
    unary.Neg: _operator(torch.neg),
    unary.Abs: _operator(torch.abs),
    unary.Sqr: _operator(torch.square),
    unary.Sqrt: _operator(torch.sqrt, Tolerance(ulps=1)),
    unary.Exp: _operator(torch.exp),
    unary.Log: _operator(torch.log),
    unary.Tanh: _operator(torch.tanh),
    unary.Relu: _operator(partial(torch.clamp_min, min=0), EITHER_ZERO),
    unary.Sigmoid: _operator(torch.sigmoid),
    unary.Silu: _operator(_aten.silu.out),
    unary.Gelu: _operator(_gelu, Tolerance(ulps=4, absolute=1e-36, per_input=2**-22)),
    Swiglu: _TorchGate(partial(torch_rows.gate, _aten.silu.out), scratch_per_element=4),
    Geglu: _TorchGate(partial(torch_rows.gate, _gelu), scratch_per_element=4),
    RmsNorm: _TorchRmsNorm(torch_rows.rms_norm, scratch_per_element=12),
    Norm: TorchLowering(torch_rows.norm, scratch_per_element=8),
    SoftMax: _TorchSoftMax(torch_rows.soft_max, scratch_per_element=4),
    SumRows: _TorchSum(torch_rows.sum_rows),
    Rope: TorchLowering(torch_rows.rope, scratch_per_element=8),
    GetRows: TorchLowering(torch_rows.get_rows, scratch_per_element=2),
    MulMat: _TorchProduct(torch_products.mul_mat),
    FlashAttn: _TorchAttention(torch_products.flash_attn),
    Cast: TorchLowering(_copy),
    Cont: TorchLowering(_copy),
    Pool: _TorchPool(_pool),
    TimestepEmbedding: TorchLowering(_embedding, scratch_per_element=2),
}
