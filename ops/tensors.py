"""Four-axis tensors and their views. Axes are in ggml's order, fastest first."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, TypeAlias

from ggbench.ops.dtypes import Array, DType
from ggbench.ops.errors import InputError

Shape: TypeAlias = tuple[int, int, int, int]
Params: TypeAlias = dict[str, int | float | str | list[int]]

MAX_ELEMENTS = 2**48
OPERATORS: dict[str, Callable[..., Tensor]] = {}  # by the op's name; `__init__.py` fills it


def _operator(name: str, is_reflected: bool = False) -> Callable[[Tensor, Tensor | float], Tensor]:
    def apply(tensor: Tensor, other: Tensor | float) -> Any:
        if not isinstance(other, Tensor | Real):
            return NotImplemented
        return OPERATORS[name](other, tensor) if is_reflected else OPERATORS[name](tensor, other)

    return apply


class Operation:
    """What computes a tensor. Each is an `Op`, which `declaration.py` builds on top of tensors."""

    name: ClassVar[str]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An input, the result of an op on `sources`, or a view of `base`. It holds no values."""

    dtype: DType
    shape: Shape
    strides: Shape  # in elements
    op: Operation | None = None
    sources: tuple[Tensor, ...] = ()
    base: Tensor | None = None
    name: str | None = None  # of an expression's input
    constant: float | None = None  # a number in an expression is an input with a fixed value

    __add__, __radd__ = _operator("add"), _operator("add", is_reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_reflected=True)
    __array_ufunc__ = None  # else an array times a tensor would be an array of tensors

    def __neg__(self) -> Tensor:
        return OPERATORS["neg"](self)

    def __repr__(self) -> str:
        kind = "view" if self.base else self.op.name if self.op else "input"
        return f"<Tensor {kind} {self.dtype} {format_shape(self.shape)}>"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def blocks(self) -> int:
        """The number of blocks. Unless the tensor is quantised, a block is an element."""
        return self.elements // self.dtype.block_elements

    @property
    def size_bytes(self) -> int:
        return self.dtype.size_bytes(self.elements)

    @property
    def steps(self) -> Shape:
        """The strides in what kernels and arrays address: elements, or the bytes of blocks."""
        return _four([self.strides[0], *map(self.dtype.items, self.strides[1:])])

    @property
    def storage(self) -> Tensor:
        """The tensor that owns this one's memory."""
        return self.base or self

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(length == 1 or stride == packed for length, stride, packed in axes)

    def lines_up_with(self, other: Tensor) -> bool:
        """Whether element i of this tensor's memory belongs to element i of contiguous `other`."""
        return self.shape == other.shape and self.is_contiguous

    def offsets(self, indexes: Array, within: Shape) -> Array:
        """Find the storage offsets of flat `indexes` into this tensor, tiled to shape `within`."""
        if self.shape == within and self.is_contiguous:
            return indexes
        offsets = indexes * 0
        axes = zip(coordinates(indexes, within), self.shape, self.strides, within, strict=True)
        for coordinate, length, stride, tiled_length in axes:
            if length > 1:
                offsets += (coordinate if length == tiled_length else coordinate % length) * stride
        return offsets


def tensor(dtype: str, shape: Sequence[int]) -> Tensor:
    """An input of up to four axes, fastest first."""
    stored, full_shape = DType.parse(dtype), as_shape(shape)
    require_whole_blocks(stored, full_shape[0])
    return Tensor(stored, full_shape, contiguous_strides(full_shape))


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A view in which axis i of `x` moves to position `axes[i]`."""
    require_tensors("permute", x)
    order = whole_numbers("a permutation", axes)
    if sorted(order) != [0, 1, 2, 3]:
        raise InputError(
            f"permutation {','.join(map(str, order))} must name each of the axes 0, 1, 2 and 3 "
            "once, as in 1,0,2,3."
        )
    if x.dtype.is_quantised and order[0]:
        raise InputError(f"blocks of {x.dtype} lie along axis 0, so a view must leave that first.")
    origins = [order.index(position) for position in range(4)]
    shape = _four(x.shape[origin] for origin in origins)
    return Tensor(x.dtype, shape, _four(x.strides[origin] for origin in origins), base=x.storage)


def permutation(view: Tensor) -> list[int]:
    """Axes with which `permute` makes `view` from its storage."""
    unclaimed = dict(enumerate(zip(view.shape, view.strides, strict=True)))
    axes = []
    for axis in zip(view.storage.shape, contiguous_strides(view.storage.shape), strict=True):
        axes.append(next(position for position, seen in unclaimed.items() if seen == axis))
        del unclaimed[axes[-1]]
    return axes


def transpose(x: Tensor) -> Tensor:
    """A view with axes 0 and 1 swapped."""
    return permute(x, (1, 0, 2, 3))


def computed(op: Operation, dtype: DType, shape: Sequence[int], *sources: Tensor) -> Tensor:
    """The contiguous result of `op`."""
    full_shape = as_shape(shape)
    require_whole_blocks(dtype, full_shape[0])
    return Tensor(dtype, full_shape, contiguous_strides(full_shape), op, sources)


def require_whole_blocks(dtype: DType, length: int) -> None:
    if rest := length % (block := dtype.block_elements):
        nearest = " or ".join(str(n) for n in (length - rest, length - rest + block) if n)
        raise InputError(
            f"{dtype} stores rows in blocks of {block} elements, and a row of {length} is no "
            f"whole number of them. Try a length of {nearest}; rows lie along the first axis.",
            "shape",
        )


def as_shape(lengths: Sequence[int]) -> Shape:
    axes = whole_numbers("a shape", lengths)
    if not 1 <= len(axes) <= 4:
        raise InputError(f"a shape has one to four axes, not {len(axes)}. Try 4096x512.")
    if min(axes) < 1:
        raise InputError(f"every axis needs a length of 1 or more, not {min(axes)}.")
    if math.prod(axes) > MAX_ELEMENTS:
        raise InputError("a tensor holds at most 2^48 elements. Choose a smaller shape.")
    return _four([*axes, 1, 1, 1][:4])


def contiguous_strides(shape: Shape) -> Shape:
    return _four(math.prod(shape[:axis]) for axis in range(4))


def coordinates(indexes: Array, shape: Shape) -> list[Array]:
    """Split flat indexes into one array per axis."""
    axes = []
    for length in shape[:3]:
        rest = indexes // length
        axes.append(indexes - rest * length)  # NumPy vectorises // but not %
        indexes = rest
    return [*axes, indexes]


def format_shape(shape: Sequence[int]) -> str:
    """Format a shape as the user types it: `4096x512`."""
    last = max((axis for axis, length in enumerate(shape) if length != 1), default=0)
    return "x".join(map(str, shape[: last + 1]))


def whole_numbers(what: str, values: Iterable[int]) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise InputError(f"{what} is a sequence of whole numbers, not {values!r}.") from None


def require_tensors(name: str, *operands: object) -> None:
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise InputError(
                f"{name} takes tensors, not {type(operand).__name__}. "
                "Make one with ops.tensor(dtype, shape)."
            )


def _four(values: Iterable[int]) -> Shape:
    first, second, third, fourth = values
    return first, second, third, fourth
