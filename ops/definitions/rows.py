"""get-rows: the rows of a table that ids select, as f32."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ggbench.ops.declaration import Op, Operand, Trial, ValueRange, in_blocks
from ggbench.ops.dtypes import FLOATS, QUANTISED, Array, DType
from ggbench.ops.errors import InputError
from ggbench.ops.formula import operand
from ggbench.ops.options import COUNTS, Option, at_least_one
from ggbench.ops.tensors import Params, Shape, Tensor, format_shape, tensor, transpose

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

_ROWS = Option("rows", COUNTS, "How many rows are fetched.", "512")


class GetRows(Op):
    name, summary = "get-rows", "Fetch a table's rows by their ids, as f32."
    examples = ("--shape 4096x32000 --rows 512 --dtype f16,q4_K",)
    operands = (
        Operand("x", FLOATS + QUANTISED, "4096x32000"),
        Operand(
            "ids",
            (DType.I32,),
            option=_ROWS,
            draw=lambda node: ValueRange(0, node.sources[0].shape[1]),
            changes="ids",
        ),
    )
    verified_by = "row"

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        table, ids = sources
        if table.shape[2:] != (1, 1) or table.shape[1] > 2**31 or ids.shape[1:] != (1, 1, 1):
            raise InputError(
                "get-rows takes a table of two axes with at most 2^31 rows, and ids of one axis, "
                f"not {format_shape(table.shape)} and {format_shape(ids.shape)}. Try 4096x32000.",
                "shape",
            )
        return DType.F32, (table.shape[0], ids.elements)

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        from ggbench.ops.bounds import Expected, expect_formula

        (table, ids), (row, column) = node.sources, divmod(indexes, node.shape[0])
        chosen = reference.at(ids, row).value.astype(indexes.dtype)
        found = reference.at(table, chosen * table.shape[0] + column)
        if tolerance := reference.tolerances.get(node):
            return expect_formula(operand(0), [found], node.dtype, tolerance)
        return Expected(node.dtype.encoded(found.value), found.interval)

    def bytes_moved(self, node: Tensor) -> int:
        table, ids = node.sources
        read = table.shape[0] * min(table.shape[1], ids.elements)
        return node.size_bytes + ids.size_bytes + table.dtype.size_bytes(read)

    def require_values(self, node: Tensor, inputs: Mapping[Tensor, Array]) -> None:
        rows, ids = node.sources[0].shape[1], inputs[node.sources[1].storage]
        if len(outside := ids[(ids < 0) | (ids >= rows)]):
            raise InputError(f"id {outside[0]} is not in the table. Use ids from 0 to {rows - 1}.")

    def operand_params(self, node: Tensor) -> Params:
        params = super().operand_params(node)
        params.pop("ids_shape", None)
        return params | {_ROWS.name: node.shape[1]}

    @classmethod
    def inputs(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> list[Tensor]:
        return [tensor(dtypes[0], shape), tensor(DType.I32, [at_least_one(_ROWS, options)])]

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        return [get_rows(x, tensor(DType.I32, [x.shape[1]]))] if x.shape[2:] == (1, 1) else []

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        def fetched(table: Tensor, count: int) -> Tensor:
            return get_rows(table, tensor(DType.I32, [count]))

        def table(length: int, rows: int) -> Tensor:
            return tensor(dtype, (in_blocks(dtype, length), rows))

        odd = chance.randrange(33, 999, 2)
        yield Trial("a few rows", fetched(table(odd, 50), 7))
        yield Trial("one shortest row", fetched(table(1, 3), 1))
        yield Trial("rows fetched twice", fetched(table(64, 5), 12))
        yield Trial("ids past 16 bits", fetched(table(3, 70001), odd))
        if dtype.is_quantised:
            yield Trial("any scale", fetched(table(768, 30), 30), values="any scale")
        else:
            yield Trial("view", fetched(transpose(table(9, odd)), 4))
            yield Trial("special values", fetched(table(odd, 9), 9), values="special")


def get_rows(x: Tensor, ids: Tensor) -> Tensor:
    """Select the rows of `x` `[n, R]` that i32 `ids` `[r]` name, as f32 `[n, r]`."""
    return GetRows()(x, ids)
