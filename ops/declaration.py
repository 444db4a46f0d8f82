"""What an op declares. Its command, reference, conformance cases and record follow from that."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

from ggbench.ops.dtypes import FLOATS, Array, DType, any_of
from ggbench.ops.errors import InputError
from ggbench.ops.options import Option
from ggbench.ops.tensors import (
    Operation,
    Params,
    Shape,
    Tensor,
    computed,
    permutation,
    permute,
    require_tensors,
    tensor,
)

if TYPE_CHECKING:
    import numpy as np

    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Patch, Reference

DEFAULT_SHAPE = "4096x16384"
# How an input changes between timed calls, as it does in a model. New signs keep a product exact.
# Weights are constant, so a backend may keep them in a layout of its own.
Change: TypeAlias = Literal["values", "signs", "ids", "mask", "nothing"]
# Replaces the values of every float input, or of the operands that it names. `worker/values.py`
# says what each kind is.
Values: TypeAlias = str | Mapping[str, str]
OPS: dict[str, type[Op]] = {}  # every op with a command; importing `ggbench.ops` fills it


def has_special_values(values: Values) -> bool:
    """Whether these hold infinities, NaN, subnormals or values beyond f16. Peers may differ."""
    kinds = [values] if isinstance(values, str) else values.values()
    return any(kind in ("special", "extreme", "beyond f16") for kind in kinds)


def op_named(spelling: str) -> str:
    """The op's own name for `rms_norm` or `SoftMax`. Any other word comes back in lower case."""

    def letters(name: str) -> str:
        return name.replace("-", "").replace("_", "")

    word = spelling.strip().lower()
    names = {letters(name): op.name for op in OPS.values() for name in (op.name, *op.aliases)}
    return names.get(letters(word), word)


@dataclass(frozen=True)
class ValueRange:
    low: float
    high: float
    signed: bool = False  # half of the values are negated


@dataclass(frozen=True)
class Pattern:
    """Values that depend on their place, so that windows or rows differ in level and sign."""

    values: Callable[[Array, np.random.Generator], Array]  # from offsets into the input
    span: int  # of the elements that one result reads; they should not repeat within several
    granule: int = 1  # they repeat after a prime number of these


@dataclass(frozen=True)
class Operand:
    name: str
    dtypes: tuple[DType, ...] = FLOATS
    # The command's --shape is the first operand's. Any other follows from it, or from its option.
    default_shape: str | None = DEFAULT_SHAPE  # None: the command has no --shape
    option: Option[Any] | None = None
    # From the node: generated values that reveal this op's faults better than the usual ones.
    draw: Callable[[Tensor], ValueRange | Pattern | None] = lambda node: None
    is_data: bool = True  # a mask is not: its values are always drawn, and --dtype is not its own
    changes: Change = "values"


@dataclass(frozen=True, eq=False)
class Trial:
    """One conformance case, as its op declares it."""

    about: str
    outputs: Tensor | Sequence[Tensor]
    inplace: bool = False
    values: Values = "ordinary"
    threads: int | None = None  # however many the machine has
    systematic: bool = False  # many separate nodes, whose shapes owe nothing to the seed
    fusion: bool = True


class Op(Operation):
    """A subclass declares an op, and an instance has values for its parameters."""

    aliases: ClassVar[tuple[str, ...]] = ()
    summary: ClassVar[str]  # declaring one gives the op a command
    examples: ClassVar[tuple[str, ...]]  # options, as typed after the name
    operands: ClassVar[tuple[Operand, ...]]  # a node may lack the last, as softmax may its mask
    default_dtype: ClassVar[str | None] = None  # if not the usual one
    parameters: ClassVar[tuple[Option[Any], ...]] = ()  # the instance's fields
    verified_by: ClassVar[Literal["element", "row"]] = "element"
    compute_bound: ClassVar[bool] = False  # so elements per second say more than bandwidth
    mostly_reads: ClassVar[bool] = False  # so its ceiling is a plain read, not a copy
    multiplies: ClassVar[bool] = False  # matrices, so its arithmetic is worth a rate

    def __init_subclass__(cls) -> None:
        if "summary" in vars(cls):
            OPS[cls.name] = cls

    def __call__(self, *sources: Tensor) -> Tensor:
        self.require_operands(sources)
        return computed(self, *self.result(*sources), *sources)

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        """The shape rule. It raises InputError for operands that do not fit."""
        raise NotImplementedError

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        """The right values of `node` at the flat `indexes`, with their bound."""
        raise NotImplementedError

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        raise NotImplementedError

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        """Ordinary uses of `x` as the first operand, if it can be one.

        From these the catalog makes the cases of every row length, view and split among threads.
        """
        raise NotImplementedError

    def reads_per_result(self, node: Tensor) -> int:
        """How many elements of each source one result reads."""
        return 1

    def reduced_length(self, node: Tensor) -> int:
        """The length of the rows that the reference must read whole, even for one result."""
        return 1

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        """For each source, give the axis that must repeat for the result to repeat along `axis`.

        None stands for a source that does not matter, or alone, for a result that cannot repeat.
        """
        return None

    def changes(self, node: Tensor) -> list[Change]:
        """How each source may change between timed calls."""
        return [operand.changes for operand in self.operands[: len(node.sources)]]

    def challenge(
        self, node: Tensor, index: int, reference: Reference, chance: np.random.Generator
    ) -> list[Patch]:
        """New inputs that surely move result `index`, for an op in which most inputs count little.

        Without any, a few elements change in each input that the result reads.
        """
        return []

    def dtypes(self, node: Tensor) -> list[DType]:
        """The dtypes of the operands that `--dtype` sets."""
        pairs = zip(self.operands, node.sources, strict=False)
        return [s.dtype for operand, s in pairs if operand.is_data and s.dtype is not DType.I32]

    @classmethod
    def main_dtypes(cls) -> tuple[DType, ...]:
        """The dtypes that the first operand may have."""
        return cls.operands[0].dtypes

    @classmethod
    def has_weights(cls) -> bool:
        return any(operand.changes == "nothing" for operand in cls.operands)

    def bytes_moved(self, node: Tensor) -> int:
        """Count each distinct byte that is read and each byte that is written, once."""
        return node.size_bytes + sum(t.size_bytes for t in {s.storage for s in node.sources})

    def flops(self, node: Tensor) -> int:
        """Count the floating-point operations. A function such as exp counts as one."""
        return 0

    @classmethod
    def options(cls) -> list[Option[Any]]:
        return [*(operand.option for operand in cls.operands if operand.option), *cls.parameters]

    @classmethod
    def inputs(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> list[Tensor]:
        """Make the operands that a command describes. `dtypes` has one for each non-integer."""
        return [tensor(dtype, shape) for dtype in dtypes]

    @classmethod
    def from_options(cls, shape: Shape, dtypes: Sequence[DType], **options: Any) -> Tensor:
        op = cls(**{option.name: options.pop(option.name) for option in cls.parameters})
        return op(*cls.inputs(shape, dtypes, **options))

    @property
    def params(self) -> Params:
        """The parameters' values, as records hold them."""
        values = ((option.name, getattr(self, option.name)) for option in self.parameters)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values}

    def operand_params(self, node: Tensor) -> Params:
        """The operands' parameters that tell this work from other work on the same first input."""
        params: Params = {}
        for number, (operand, source) in enumerate(zip(self.operands, node.sources, strict=False)):
            prefix = f"{operand.name}_" if number else ""
            if source.storage.shape != node.sources[0].storage.shape:
                params[f"{prefix}shape"] = list(source.storage.shape)
            if source.base and (axes := permutation(source)) != [0, 1, 2, 3]:
                params[f"{prefix}permute"] = axes
        return params

    def require_operands(self, sources: Sequence[Tensor]) -> None:
        require_tensors(self.name, *sources)
        for operand, source in zip(self.operands, sources, strict=False):
            if source.dtype not in operand.dtypes:
                raise InputError(
                    f"{self.name} takes {any_of(operand.dtypes)} as {operand.name}, not "
                    f"{source.dtype}. Change its dtype.",
                    "dtype",
                )

    def require_values(self, node: Tensor, inputs: Mapping[Tensor, Array]) -> None:
        """Refuse a caller's values that no kernel may be given."""

    @classmethod
    def dtype_count(cls) -> int:
        """The number of operands whose dtype `--dtype` sets."""
        return sum(operand.is_data and operand.dtypes[0] in FLOATS for operand in cls.operands)


def in_blocks(dtype: DType, length: int) -> int:
    """Choose a row length near `length`. For a quantised type it is an odd number of blocks."""
    block = dtype.block_elements
    return (length // block | 1) * block if dtype.is_quantised else length


def shuffled_view(chance: random.Random, dtype: DType, shape: Sequence[int]) -> Tensor:
    """A tensor of four-axis `shape` whose memory is in another order."""
    axes = [0, *chance.sample(range(1, 4), 3)] if dtype.is_quantised else chance.sample(range(4), 4)
    return permute(tensor(dtype, [shape[axis] for axis in axes]), axes)


def every_view(dtype: DType, shape: Shape) -> dict[str, list[Tensor]]:
    """List all permuted views of `shape` in two groups, since many kernels take only the first."""
    orders = list(itertools.permutations(range(4)))[1 : 6 if dtype.is_quantised else None]
    views = [permute(tensor(dtype, [shape[axis] for axis in axes]), axes) for axes in orders]
    return {
        "every view that keeps its rows": [view for view in views if view.strides[0] == 1],
        "every view that moves axis 0": [view for view in views if view.strides[0] != 1],
    }
