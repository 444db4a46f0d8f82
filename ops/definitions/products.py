"""mul-mat: a matrix of weights times columns of activations."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ggbench.ops.declaration import Change, Op, Operand, Pattern, Trial, in_blocks
from ggbench.ops.dtypes import FLOATS, QUANTISED, Array, DType
from ggbench.ops.errors import InputError
from ggbench.ops.options import COUNTS, Option, at_least_one
from ggbench.ops.tensors import Params, Shape, Tensor, format_shape, permute, tensor, transpose

if TYPE_CHECKING:
    import numpy as np

    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

BATCH = Option("batch", COUNTS, "How many tokens are worked on at once.", "1")
FOUR_BIT_FLOATS = DType.MXFP4, DType.NVFP4
_GROUP = Option("group", COUNTS, "How many batches on axis 2 share each matrix.", "1")


def exact_activations(unit: float, weights: DType) -> Pattern:
    """Draw whole multiples of half, one or two `unit`, with 127 of them in any 32 neighbours.

    f16, bf16 and every 8-bit block hold these exactly, so a kernel that rounds loses nothing.
    The unit changes from block to block, so that taking another block's scale shows.
    """
    block = max(32, weights.block_elements)

    def values(offsets: Array, chance: np.random.Generator) -> Array:
        import numpy as np

        # Mostly small, so that f16 also holds a block's sum.
        drawn = chance.normal(0, 40, len(offsets))
        sizes = np.where(offsets % 16, np.clip(np.ceil(abs(drawn)), 1, 127), 127)
        if weights in FOUR_BIT_FLOATS:  # some cards round to 4 bits for these, and 6 is their peak
            sizes = np.where(sizes > 10, 96, 0)
        units: Array = unit * 2 ** np.floor(offsets // block * 0.618 % 1 * 3 - 1)
        return np.copysign(sizes, drawn) * units

    return Pattern(values, 1, granule=block)


class MulMat(Op):
    name, summary = "mul-mat", "Multiply a matrix of weights by one token's vector, or by several."
    aliases = ("matmul",)
    examples = (
        "--shape 4096x14336 --dtype f16,q8_0,q4_K --backend cpu,ggml --cache cold",
        "--shape 4096x14336 --batch 1,512 --dtype q4_K --backend ggml --repack on,off",
    )
    operands = (
        Operand("weights", FLOATS + QUANTISED, "4096x14336", changes="nothing"),
        Operand(
            "x",
            (DType.F32,),
            draw=lambda node: exact_activations(1 / 128, node.sources[0].dtype),
            changes="signs",
        ),
    )
    default_dtype = "f16"
    mostly_reads = multiplies = True

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        weights, x = sources
        shapes = f"weights of {format_shape(weights.shape)} and an x of {format_shape(x.shape)}"
        if weights.shape[0] != x.shape[0]:
            raise InputError(f"{shapes} differ on axis 0, which is summed. Give both one length.")
        if x.shape[2] % weights.shape[2] or x.shape[3] % weights.shape[3]:
            raise InputError(
                f"{shapes} do not group. On axes 2 and 3, make x's lengths multiples of theirs."
            )
        return DType.F32, (weights.shape[1], *x.shape[1:])

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        from ggbench.ops.product_bounds import expect_product

        return expect_product(node, indexes, reference)

    def reduced_length(self, node: Tensor) -> int:
        return node.sources[0].shape[0]

    reads_per_result = reduced_length

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        return {0: [1, None], 1: [None, 1]}.get(axis)

    def changes(self, node: Tensor) -> list[Change]:
        matrices = node.sources[0]
        is_a_cache = matrices.base or matrices.shape[2:] != (1, 1)  # attention's keys or values
        return ["signs", "signs"] if is_a_cache else super().changes(node)

    def flops(self, node: Tensor) -> int:
        return 2 * self.reduced_length(node) * node.elements

    def dtypes(self, node: Tensor) -> list[DType]:
        return [node.sources[0].dtype]

    @classmethod
    def dtype_count(cls) -> int:
        return 1

    def operand_params(self, node: Tensor) -> Params:
        (weights, x), params = node.sources, super().operand_params(node)
        if x.shape[3] == weights.shape[3]:
            params.pop("x_shape", None)
        group = x.shape[2] // weights.shape[2]
        return {BATCH.name: x.shape[1]} | ({_GROUP.name: group} if group > 1 else {}) | params

    @classmethod
    def options(cls) -> list[Option[Any]]:
        return [BATCH, _GROUP]

    @classmethod
    def inputs(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> list[Tensor]:
        batch, group = (at_least_one(option, options) for option in cls.options())
        columns = shape[0], batch, shape[2] * group, shape[3]
        return [tensor(dtypes[0], shape), tensor(DType.F32, columns)]

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [mul_mat(x, tensor(DType.F32, (x.shape[0], 1, *x.shape[2:])))]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        def of(length: int, rows: int, *columns: int) -> Tensor:
            return mul_mat(tensor(dtype, (length, rows)), tensor(DType.F32, (length, *columns)))

        short, odd = in_blocks(dtype, 33), chance.randrange(17, 99, 2)
        ragged = in_blocks(dtype, chance.randrange(289, 999, 2))
        yield Trial("a model's rows", of(4096, 96))
        yield Trial("odd rows", of(ragged, odd))
        yield Trial("one block", of(dtype.block_elements, 1))
        yield Trial("a few columns", of(ragged, odd, chance.randint(2, 7)))
        yield Trial("eight columns", of(1280, 64, 8))
        yield Trial("a prompt", of(512, 160, 67))
        yield Trial("a prompt with odd rows", of(ragged, odd, chance.randint(9, 40)))
        grouped = tensor(dtype, (short, 19, 3, 2)), tensor(DType.F32, (short, 2, 6, 6))
        yield Trial("grouped batches", mul_mat(*grouped))
        by_token = tensor(dtype, (short, 2, odd)), tensor(DType.F32, (short, 8, 3))
        yield Trial("a cache's heads", mul_mat(*(permute(t, (0, 2, 1, 3)) for t in by_token)))
        matrix = tensor(dtype, (short, 32))  # of a shape that ggml repacks
        swapped = permute(tensor(DType.F32, (short, 3, 5)), (0, 2, 1, 3))
        yield Trial("one matrix, permuted batches", mul_mat(matrix, swapped))
        for batches in ((2,), (2, 3)):
            x = tensor(DType.F32, (short, 5, *batches))
            yield Trial(f"one matrix, batches of {format_shape(batches)}", mul_mat(matrix, x))
        turned = transpose(tensor(DType.F32, (2, short)))
        yield Trial("transposed activations", mul_mat(tensor(dtype, (short, 5)), turned))
        yield Trial("rounded activations", of(256, 512, 8, 8), values="uneven")
        yield Trial("rounded activations, one column", of(ragged, 2048), values="uneven")
        for about, values in (
            ("activations just short of a level", {"x": "short of a level"}),
            ("blocks of zeros", {"weights": "zeros", "x": "zeros"}),
            ("every activation at its peak", {"x": "peaks"}),
            ("small weights and large activations", {"weights": "small", "x": "large"}),
            ("small activations", {"x": "small"}),
        ):
            # One column and several are usually different kernels.
            yield Trial(about, [of(1280, 24), of(1280, 40, 5)], values=values)
        yield Trial("rows past 16 bits", of(in_blocks(dtype, 3), 66_000))
        yield Trial("tiles shared by 3 threads", of(1024, 7 * 16 + 5), threads=3)
        if not dtype.is_quantised:
            yield Trial("special values", of(5, odd, 3), values="special")
        counts = [of(short, 40, columns) for columns in range(1, 9)]
        yield Trial("every count of columns up to 8", counts, systematic=True)
        counts = [of(short, rows) for rows in (*range(1, 10), 15, 16, 17, 31, 32, 33)]
        yield Trial("every count of rows around a tile's", counts, systematic=True)


def mul_mat(weights: Tensor, x: Tensor) -> Tensor:
    """Multiply `weights` `[k, m, p, q]` by f32 `x` `[k, n, p·r, q·s]`.

    The result is f32 `[m, n, p·r, q·s]`.
    Batch u of `x` uses the matrix u // r.
    """
    return MulMat()(weights, x)
