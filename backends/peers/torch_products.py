"""Matrix products and attention in torch. Both compute in the dtype of the weights or the cache."""

from functools import partial

import torch
from torch.nn import functional

from ggbench.backends.peers.layout import Layout, product_layouts
from ggbench.backends.peers.torch_rows import Arrays
from ggbench.backends.protocol import Step, in_sequence
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.tensors import Tensor


def mul_mat(array: Arrays, node: Tensor) -> list[Step]:
    out, weights, x = map(array, product_layouts(node))
    before: list[Step] = []
    after: list[Step] = []
    if weights.dtype is not torch.float32:
        narrow_x, narrow_out = (torch.empty_like(each, dtype=weights.dtype) for each in (x, out))
        before, after = [partial(narrow_x.copy_, x)], [partial(out.copy_, narrow_out)]
        x, out = narrow_x, narrow_out
    forms: list[Step] = [partial(torch.matmul, x, weights.mT, out=out)]
    if out.dim() == 2 and len(out) == 1:
        forms.append(partial(torch.mv, weights, x[0], out=out[0]))
    else:
        forms.append(lambda: out.mT.copy_(weights @ x.mT))
    return [in_sequence([*before, form, *after]) for form in forms]


def flash_attn(array: Arrays, node: Tensor) -> list[Step]:
    op = node.op
    assert isinstance(op, FlashAttn)
    out, q, k, v, *masks = (array(Layout.of(each)) for each in (node, *node.sources))
    group = q.shape[1] // k.shape[1]

    def attend(queries: torch.Tensor, repeats: int) -> torch.Tensor:
        mask = masks[0].to(k.dtype) if masks else None
        if mask is not None and repeats > 1:
            mask = mask.repeat(1, 1, repeats, 1)
        return functional.scaled_dot_product_attention(
            queries.to(k.dtype), k, v, mask, scale=op.scale, enable_gqa=group > repeats
        )

    def as_more_queries() -> None:
        """Fold the heads that share a cache into more queries, so that they read it once."""
        folded = q.reshape(1, k.shape[1], -1, q.shape[-1])
        out.copy_(attend(folded, group).reshape(q.shape).transpose(1, 2))

    forms: list[Step] = [lambda: out.copy_(attend(q, 1).transpose(1, 2))]
    return [*forms, as_more_queries] if group > 1 else forms
