"""flash-attn: attention over a cache of keys and values, as one op."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ggbench.ops.declaration import Op, Operand, Trial, ValueRange
from ggbench.ops.definitions.products import BATCH, exact_activations
from ggbench.ops.definitions.reductions import NO_MASK, causal_mask, mask_dtype, real_number
from ggbench.ops.dtypes import FLOATS, Array, DType, any_of
from ggbench.ops.errors import InputError
from ggbench.ops.options import COUNTS, REALS, WORDS, Option, at_least_one
from ggbench.ops.tensors import (
    Params,
    Shape,
    Tensor,
    format_shape,
    permute,
    require_tensors,
    tensor,
)

if TYPE_CHECKING:
    import numpy as np

    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Patch, Reference

# Those that llama.cpp offers for its cache.
_CACHE_DTYPES = *FLOATS, DType.Q8_0, DType.Q4_0, DType.Q4_1, DType.Q5_0, DType.Q5_1, DType.IQ4_NL
_LENGTHS = (
    Option("head_size", COUNTS, "The elements of one head.", "128"),
    Option("heads", COUNTS, "The heads of the queries.", "32"),
    Option("kv_heads", COUNTS, "The heads of the cache, which the others share.", "8"),
    Option("context", COUNTS, "The tokens in the cache.", "4096"),
    BATCH,
)
_MASK = Option("mask", WORDS, "f16 for a causal mask, or none.", "f16")


@dataclass(eq=False)
class FlashAttn(Op):
    name, summary = "flash-attn", "Attention over a cache, whose dtype is --dtype or KEYS:VALUES."
    aliases = ("flash-attn-ext",)
    examples = (
        "--head-size 128 --heads 32 --kv-heads 8 --context 4096 --batch 1 --dtype f16,q8_0",
        "--context 512 --batch 512 --backend ggml,torch",
    )
    # The logits spread by 2 or 3, so a few keys stand out and their values do not average away.
    operands = (
        Operand(
            "q",
            (DType.F32,),
            None,
            draw=lambda node: exact_activations(1 / 16, node.sources[1].dtype),
            changes="signs",
        ),
        Operand("k", _CACHE_DTYPES, draw=lambda _: ValueRange(0, 1.5, True), changes="signs"),
        Operand("v", _CACHE_DTYPES, draw=lambda _: ValueRange(0.125, 4, True), changes="signs"),
        Operand("mask", (DType.F16,), draw=causal_mask, is_data=False, changes="mask"),
    )
    parameters = (Option("scale", REALS, "Multiplies the logits. [default: 1/sqrt(head size)]"),)
    default_dtype = "f16"
    verified_by = "row"
    mostly_reads = multiplies = True

    scale: float

    def __post_init__(self) -> None:
        self.scale = real_number("scale", self.scale, -1e30)

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        q, k, v, *masks = sources
        size, queries, heads, _ = q.shape
        if k.shape != v.shape or (k.shape[0], k.shape[3], q.shape[3]) != (size, 1, 1):
            shapes = ", ".join(format_shape(each.shape) for each in (q, k, v))
            raise InputError(
                "flash-attn takes q as [head size, queries, heads], and both k and v as "
                f"[head size, context, kv heads], not {shapes}. Change their shapes."
            )
        if heads % k.shape[2]:
            raise InputError(
                f"{heads} heads cannot share {k.shape[2]} heads of the cache evenly. Choose "
                "--kv-heads that divide --heads.",
                "kv_heads",
            )
        for mask in (mask for mask in masks if mask.shape != (k.shape[1], queries, 1, 1)):
            raise InputError(
                f"the mask must be [context, queries], which is {k.shape[1]}x{queries}, not "
                f"{format_shape(mask.shape)}. Change its shape."
            )
        return DType.F32, (size, heads, queries)

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        from ggbench.ops.product_bounds import expect_attention

        return expect_attention(node, self.scale, indexes, reference)

    def challenge(
        self, node: Tensor, index: int, reference: Reference, chance: np.random.Generator
    ) -> list[Patch]:
        """Turn the query towards one token, which among thousands would count for nothing.

        It gets a new key and value, and the mask lowers it. Another token gets the same key, and
        the mask hides that one. Faults gather at the ends of a cache, so those are tried most.
        """
        import numpy as np

        from ggbench.ops.bounds import wide
        from ggbench.ops.reference import Patch

        if any(s.storage.op or s.strides[0] != 1 for s in node.sources):
            return []
        q, k, v, *masks = node.sources
        (size, heads, queries, _), (_, context, kv_heads, _) = node.shape, k.shape
        query, head = divmod(index // size, heads)
        first_token = head // (heads // kv_heads) * context

        def row(of: Tensor, number: int) -> Patch:
            start = int(of.offsets(np.array([number * of.shape[0]]), of.shape)[0])
            block = of.dtype.block_elements
            offsets = start // block + np.arange(of.shape[0] // block)
            return Patch(of.storage, start // block, reference.stored(of.storage, offsets).value)

        def shuffled(of: Tensor, token: int) -> Patch:
            held = row(of, first_token + token)
            return held._replace(values=reference.any_blocks(of.storage, len(held.values), chance))

        token = int(chance.choice([context - 1, context - 1, 0, int(chance.integers(context))]))
        key, old_query = shuffled(k, token), row(q, head * queries + query)
        turned = np.copysign(wide(old_query.values), self.scale * wide(key.values).ravel())
        patches = [key, shuffled(v, token), old_query._replace(values=q.dtype.encoded(turned))]
        for mask in masks if context > 1 else ():
            rival = (token + int(chance.integers(1, context))) % context
            biases = row(mask, query)
            biases.values[[token, rival]] = -1.5, -np.inf
            patches += [biases, row(k, first_token + rival)._replace(values=key.values)]
        return patches

    def reduced_length(self, node: Tensor) -> int:
        return node.sources[1].shape[1] * node.shape[0]

    def reads_per_result(self, node: Tensor) -> int:
        return node.sources[1].shape[1]

    def flops(self, node: Tensor) -> int:
        """Count the flops of the two products, less the pairs that a causal mask hides."""
        (size, heads, queries, _), context = node.shape, node.sources[1].shape[1]
        hidden = math.comb(min(queries, context), 2) if node.sources[3:] else 0
        return 4 * size * heads * (queries * context - hidden)

    def dtypes(self, node: Tensor) -> list[DType]:
        return [source.dtype for source in node.sources[1:3]]

    @classmethod
    def main_dtypes(cls) -> tuple[DType, ...]:
        return _CACHE_DTYPES

    @classmethod
    def dtype_count(cls) -> int:
        return 2

    def operand_params(self, node: Tensor) -> Params:
        (size, heads, queries, _), (_, context, kv_heads, _) = node.shape, node.sources[1].shape
        lengths = zip(_LENGTHS, (size, heads, kv_heads, context, queries), strict=True)
        params: Params = {option.name: length for option, length in lengths}
        views = {k: v for k, v in super().operand_params(node).items() if k.endswith("permute")}
        return params | ({} if node.sources[3:] else {_MASK.name: NO_MASK}) | views

    @classmethod
    def options(cls) -> list[Option[Any]]:
        return [*_LENGTHS, _MASK, *cls.parameters]

    @classmethod
    def from_options(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> Tensor:
        size, heads, kv_heads, context, queries = (at_least_one(o, options) for o in _LENGTHS)
        for other in (dtype for dtype in dtypes if dtype not in _CACHE_DTYPES):
            raise InputError(
                f"the cache is {any_of(_CACHE_DTYPES)}, not {other}. Change it.", "dtype"
            )
        k, v = (tensor(dtype, (size, context, kv_heads)) for dtype in dtypes)
        dtype = mask_dtype(options[_MASK.name], [DType.F16])
        mask = tensor(dtype, (context, queries)) if dtype else None
        return flash_attn(tensor(DType.F32, (size, queries, heads)), k, v, mask, options["scale"])

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return []

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        def of(*lengths: int, values: DType = dtype, **others: Any) -> Tensor:
            options: dict[str, Any] = {"mask": "f16", "scale": None} | others
            options |= zip((option.name for option in _LENGTHS), lengths, strict=True)
            return cls.from_options((1, 1, 1, 1), [dtype, values], **options)

        odd = chance.randrange(33, 199, 2)
        yield Trial("one token", of(128, 8, 2, 256, 1))
        yield Trial("one token, a long cache", of(64, 6, 2, 1024 + odd, 1))
        yield Trial("a cache of one", of(64, 2, 1, 1, 1))
        yield Trial("a few tokens", of(96, 3, 3, odd, chance.randint(2, 7)))
        yield Trial("a prompt", of(64, 4, 2, 256, 131))
        yield Trial("a prompt and nothing before it", of(128, 2, 1, odd, odd))
        yield Trial("no mask, and another scale", of(64, 4, 1, odd, 3, mask=NO_MASK, scale=0.07))
        other = DType.Q8_0 if dtype is DType.F16 else DType.F16
        yield Trial(f"values in {other}", of(64, 4, 2, 256, 2, values=other))
        yield Trial("rounded queries", of(64, 4, 2, 256, 5), values="uneven")
        yield Trial("zeros", of(64, 4, 2, 256, 5), values=dict.fromkeys("qkv", "zeros"))
        yield Trial("small values", of(64, 4, 2, 256, 1), values={"v": "small"})
        # One query and many are usually different kernels.
        for queries in (1, 65):
            yield Trial("logits in the hundreds", of(64, 4, 2, 256, queries, scale=4.0))
        for masked in (of(64, 4, 2, 1024, 1), of(64, 2, 1, 512, 70)):
            yield Trial("any mask", masked, values={"mask": "any mask"})
        shapes = (DType.F32, (64, 6, 3)), (dtype, (64, 2, 256)), (dtype, (64, 2, 256))
        q, k, v = (permute(tensor(*each), (0, 2, 1, 3)) for each in shapes)
        yield Trial("stored by token", flash_attn(q, k, v, tensor(DType.F16, (256, 3))))
        outliers = {"q": "small", "k": "outliers", "v": "outliers"}
        yield Trial("keys and values in the hundreds", of(64, 4, 2, 256, 3), values=outliers)
        yield Trial("many heads share large ones", of(288, 7, 1, odd, 2))
        if not dtype.is_quantised:
            yield Trial("heads of an odd size", [of(size, 4, 2, odd, 2) for size in (40, 75)])
        if dtype in (DType.F32, DType.BF16):
            yield Trial("values beyond f16", of(64, 4, 2, 256, 3), values={"v": "beyond f16"})


def flash_attn(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """softmax(scale · q·k + mask) · v, as f32 `[d, H, n]`. The scale defaults to 1/√d.

    `q` is f32 `[d, n, H]`, `k` and `v` are `[d, L, Hk]`, and the mask is f16 `[L, n]`.
    """
    require_tensors("flash-attn", q)
    op = FlashAttn(float(f"{q.shape[0] ** -0.5:.9g}") if scale is None else scale)
    return op(q, k, v) if mask is None else op(q, k, v, mask)
