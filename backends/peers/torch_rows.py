"""A transformer's ops in torch's eager operators. Each function gives the stock forms of one."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch.nn import functional

from ggbench.backends.peers.layout import Layout, broadcast_layouts, row_layouts
from ggbench.backends.protocol import Step, in_sequence
from ggbench.ops.definitions.reductions import Norm, RmsNorm, SoftMax
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.tensors import Tensor

Arrays: TypeAlias = Callable[[Layout], torch.Tensor]
_BLOCK_ELEMENTS = 1 << 19


def _whole_or_in_blocks(compute: Callable[..., None], *arrays: torch.Tensor) -> list[Step]:
    """Offer a call on all the arrays, and on the CPU also one for each block of their first axis.

    A block's temporaries stay in the cache, and need no fresh pages.
    """
    whole: Step = partial(compute, *arrays)
    first = arrays[0]
    if first.is_cuda or first.numel() <= _BLOCK_ELEMENTS:
        return [whole]
    length = max(1, len(first) * _BLOCK_ELEMENTS // first.numel())
    blocks = zip(*(each.split(length) for each in arrays), strict=True)
    return [whole, in_sequence([partial(compute, *block) for block in blocks])]


def _by_rows(compute: Callable[..., None], out: torch.Tensor, x: torch.Tensor) -> list[Step]:
    if not x.is_contiguous():
        return [partial(compute, out, x)]
    return _whole_or_in_blocks(compute, out.flatten(0, -2), x.flatten(0, -2))


def rms_norm(array: Arrays, node: Tensor) -> list[Step]:
    """torch's operator has no `out`. The form in two passes spares that copy."""
    op = node.op
    assert isinstance(op, RmsNorm)
    (out, x), length = map(array, row_layouts(node)), node.shape[0]

    def stock(out: torch.Tensor, x: torch.Tensor) -> None:
        out.copy_(functional.rms_norm(x, [length], eps=op.eps))

    def in_two_passes(out: torch.Tensor, x: torch.Tensor) -> None:
        # With mixed dtypes, each operator on the CPU would make a copy of its own.
        source = x if x.is_cuda else x.float()
        size = torch.linalg.vector_norm(source, dim=-1, keepdim=True, dtype=torch.float32)
        factor = size.square_().div_(length).add_(op.eps).rsqrt_()
        if source is x:
            torch.mul(x, factor, out=out)
        else:
            out.copy_(source.mul_(factor))

    return [*_by_rows(stock, out, x), *_by_rows(in_two_passes, out, x)]


def norm(array: Arrays, node: Tensor) -> list[Step]:
    op = node.op
    assert isinstance(op, Norm)
    (out, x), length = map(array, row_layouts(node)), node.shape[0]

    def stock(out: torch.Tensor, x: torch.Tensor) -> None:
        out.copy_(functional.layer_norm(x, [length], eps=op.eps))

    def in_its_output() -> None:
        torch.sub(x, x.mean(dim=-1, keepdim=True), out=out)
        size = torch.linalg.vector_norm(out, dim=-1, keepdim=True)
        out.mul_(size.square_().div_(length).add_(op.eps).rsqrt_())

    forms = _by_rows(stock, out, x)
    return [*forms, in_its_output] if x.dtype is torch.float32 else forms


def soft_max(array: Arrays, node: Tensor) -> list[Step]:
    op = node.op
    assert isinstance(op, SoftMax)
    out, x, *masks = map(array, row_layouts(node))
    steps: list[Step] = []
    if masks:
        steps.append(partial(torch.add, masks[0], x, alpha=op.scale, out=out))
    elif op.scale != 1:
        steps.append(partial(torch.mul, x, op.scale, out=out))
    normalise = partial(torch._softmax, out if steps else x, -1, False, out=out)
    return [in_sequence([*steps, normalise])]


def sum_rows(array: Arrays, node: Tensor) -> list[Step]:
    out, x = map(array, row_layouts(node))
    if node.elements == 1:  # threads share a lone row, and round their parts to the sum's dtype
        return [lambda: out.copy_(x.sum(dtype=torch.float32))]
    return [partial(torch.sum, x, -1, keepdim=True, out=out)]


def gate(activation: Callable[..., object], array: Arrays, node: Tensor) -> list[Step]:
    result, operands = broadcast_layouts(node)
    out, (a, b) = array(result), map(array, operands)
    reuses = (a.shape, a.dtype) == (out.shape, out.dtype) and b.data_ptr() != out.data_ptr()
    active = out if reuses else torch.empty(a.shape, dtype=a.dtype, device=a.device)
    steps = partial(activation, a, out=active), partial(torch.mul, active, b, out=out)
    return [in_sequence(steps)]


def get_rows(array: Arrays, node: Tensor) -> list[Step]:
    out, table, ids = (array(Layout.of(each))[0, 0] for each in (node, *node.sources))
    if table.dtype is out.dtype:
        return [partial(torch.index_select, table, 0, ids[0], out=out)]
    narrow = torch.empty_like(out, dtype=table.dtype)
    fetch = partial(torch.index_select, table, 0, ids[0], out=narrow)
    return [in_sequence([fetch, partial(out.copy_, narrow)])]


def rope(array: Arrays, node: Tensor) -> list[Step]:
    """Write rope, which torch lacks, as models do: in products and sums, or a complex product."""
    op = node.op
    assert isinstance(op, Rope)
    out, x, positions = (array(Layout.of(each)) for each in (node, *node.sources))
    frequencies = torch.from_numpy(op.frequencies().astype("float32")).to(x.device)
    is_wide, head = x.dtype is torch.float32, (..., slice(op.n_dims))

    def real(target: torch.Tensor, source: torch.Tensor, angles: torch.Tensor) -> None:
        (x0, x1), (y0, y1) = _pairs(op, source), _pairs(op, target)
        cosine, sine = angles.cos(), angles.sin()
        torch.mul(x0, cosine, out=y0).addcmul_(x1, sine, value=-1)
        torch.mul(x1, cosine, out=y1).addcmul_(x0, sine)

    def as_complex(target: torch.Tensor, source: torch.Tensor, angles: torch.Tensor) -> None:
        source, target = (torch.view_as_complex(t.unflatten(-1, (-1, 2))) for t in (source, target))
        torch.mul(source, torch.complex(angles.cos(), angles.sin()), out=target)

    def turn(
        form: Callable[..., None], out: torch.Tensor, x: torch.Tensor, positions: torch.Tensor
    ) -> None:
        if is_wide:
            form(out, x, positions * frequencies)
        else:
            wide = torch.empty_like(out, dtype=torch.float32)
            form(wide, x.float(), positions * frequencies)
            out.copy_(wide)

    by_token = out[head].transpose(0, 1), x[head].transpose(0, 1), positions.view(-1, 1, 1, 1)
    rest = (..., slice(op.n_dims, None))
    after: list[Step] = [partial(out[rest].copy_, x[rest])] if op.n_dims < node.shape[0] else []
    is_complex = op.mode == "normal" and x.is_contiguous() and node.shape[0] % 2 == 0
    return [
        in_sequence([step, *after])
        for form in ([real, as_complex] if is_complex else [real])
        for step in _whole_or_in_blocks(partial(turn, form), *by_token)
    ]


def _pairs(op: Rope, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Split x into the first elements of rope's pairs and the second elements."""
    if op.mode == "neox":
        return x[..., : op.half], x[..., op.half : op.n_dims]
    return x[..., 0 : op.n_dims : 2], x[..., 1 : op.n_dims : 2]
