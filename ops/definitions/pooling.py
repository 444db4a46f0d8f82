"""pool1d and pool2d: the average or maximum of each window, as f32."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ggbench.ops.declaration import Op, Operand, Pattern, Trial, shuffled_view
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.errors import InputError, blaming, unknown
from ggbench.ops.options import COUNTS, PAIR, WORDS, Option, Syntax
from ggbench.ops.tensors import Tensor, coordinates, tensor, whole_numbers

if TYPE_CHECKING:
    import numpy as np

    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

FLT_MAX = (2 - 2**-23) * 2**127
_MAX_EXTENT = 2**31 - 1  # ggml's parameters are C ints
_TAPS_PER_BATCH = 1 << 15
_COMPUTED_TAPS_PER_BATCH = 1 << 20  # so that a stack of pools visits each level once
_MAX_SWEPT_WIDTH = 40  # in conformance cases: each width costs four slow compilations
_MAX_ROUNDINGS = 32  # allowed in an average whose sum is exact
_IRRATIONAL_STEPS = 0.6180339887, 0.4142135624, 0.7320508076  # their multiples spread evenly


@dataclass(frozen=True)
class Window:
    """The size, stride and padding of a pooling window along one axis."""

    kernel: int = 1
    stride: int = 1
    padding: int = 0

    def outputs(self, length: int) -> int:
        return (length + 2 * self.padding - self.kernel) // self.stride + 1

    def inner_outputs(self, length: int) -> range:
        """The outputs whose window touches no padding."""
        first = min(-(-self.padding // self.stride), self.outputs(length))
        return range(first, max(first, (length + self.padding - self.kernel) // self.stride + 1))

    def tile(self, positions: Array) -> tuple[Array, Array]:
        """Find which of the side-by-side windows each position lies in, and where within it."""
        return divmod(positions + self.padding, max(self.kernel, self.stride))

    def covered(self, length: int) -> int:
        """How many of the `length` elements lie in some window."""
        end = (self.outputs(length) - 1) * self.stride + self.kernel

        def before(position: int) -> int:  # counted from the start of the padding
            whole, part = divmod(min(position, end), self.stride)
            return whole * min(self.kernel, self.stride) + min(self.kernel, part)

        return before(self.padding + length) - before(self.padding)


def _telling_values(node: Tensor) -> Pattern:
    op, (x,) = node.op, node.sources
    assert isinstance(op, Pool)
    reach = (min(w.kernel, n) for w, n in zip((op.columns, op.rows), x.shape, strict=False))
    span = 1 + sum((taps - 1) * stride for taps, stride in zip(reach, x.strides, strict=False))
    return Pattern(partial(_levelled, op, x, op.reads_per_result(node)), span)


def _levelled(op: Pool, x: Tensor, taps: int, offsets: Array, chance: np.random.Generator) -> Array:
    """Draw values in window-sized tiles, each with its own level and sign, and a slope or peak."""
    import numpy as np

    column, row, third, fourth = (offsets // s % n for s, n in zip(x.strides, x.shape, strict=True))
    plane = third + x.shape[2] * fourth
    (across, right), (down, below) = op.columns.tile(column), op.rows.tile(row)
    tile = across + (x.shape[0] + op.columns.padding) * (
        down + (x.shape[1] + op.rows.padding) * plane
    )
    height, peak_right, peak_below = (tile * step % 1 for step in _IRRATIONAL_STEPS)
    level = np.where((across // 2 + down // 2 + plane) % 2, 1, -1) * (1 + 2.5 * height)
    width, depth, noise = op.columns.kernel, op.rows.kernel, chance.random(len(offsets))
    if op.mode == "max":  # the first tile's peak is its last element
        peak = (right == width - 1 - (peak_right * width) // 1) & (
            below == depth - 1 - (peak_below * depth) // 1
        )
        in_a_gap = (right >= width) | (below >= depth)
        peaked: Array = level + np.select([in_a_gap, peak], [0.5, 0], -0.125 - 0.375 * noise)
        return peaked
    slope = np.minimum(right / width, 1) + np.minimum(below / depth, 1)
    values: Array = level * (0.4 + 0.2 * slope + 0.3 * noise)
    if taps < _MAX_ROUNDINGS:
        return values
    # So few steps that a window's sum is exact in f32. Past one step, most values are zero.
    steps = min(2**23 / taps, 2**8 if x.dtype.itemsize == 2 else 2**23)
    grid = 4 / 2 ** max(0, math.floor(math.log2(steps)))
    exact: Array = grid * np.floor(values / grid * min(steps, 1) + chance.random(len(offsets)))
    return exact


def _finest_step(values: Array) -> Array:
    """The value of each f64's lowest set bit, and infinity for zero."""
    import numpy as np

    fraction, exponent = np.frexp(values)
    digits = np.ldexp(fraction, 53).astype(np.int64)
    return np.where(digits, np.ldexp(digits & -digits, exponent - 53), np.inf)


def _parameters(syntax: Syntax[Any], kernel: str) -> tuple[Option[Any], ...]:
    return (
        Option("mode", WORDS, "avg or max.", "avg"),
        Option("kernel", syntax, "The window's size.", kernel),
        Option("stride", syntax, "The step between windows. [default: the kernel]"),
        Option("padding", syntax, "Empty elements on each side.", "0"),
    )


class Pool(Op):
    """The base of the pooling ops. A maximum starts from -FLT_MAX and keeps a NaN.

    The 1-D average divides by the elements in bounds, the 2-D average by the kernel's area.
    """

    is_1d: ClassVar[bool]

    def __init__(self, mode: str, columns: Window, rows: Window) -> None:
        if mode not in ("avg", "max"):
            with blaming("mode"):
                raise unknown("mode", str(mode), ["avg", "max"])
        self.mode, self.columns, self.rows = mode, columns, rows

    @classmethod
    def over(cls, mode: str, columns: Window, rows: Window) -> Pool:
        raise NotImplementedError

    @property
    def start(self) -> float:
        return -FLT_MAX if self.mode == "max" else 0.0

    def result(self, *sources: Tensor) -> tuple[DType, Sequence[int]]:
        width, height, *planes = sources[0].shape
        for axis, (window, length) in enumerate(((self.columns, width), (self.rows, height))):
            if window.outputs(length) < 1:
                raise InputError(
                    f"the output would be empty: on axis {axis} the kernel of {window.kernel} is "
                    f"wider than the input of {length} with padding {window.padding} on each "
                    "side. Choose a smaller kernel, a larger shape or more padding.",
                    "kernel",
                )
        return DType.F32, (self.columns.outputs(width), self.rows.outputs(height), *planes)

    def flops(self, node: Tensor) -> int:
        return node.elements * self.reads_per_result(node)

    def reads_per_result(self, node: Tensor) -> int:
        width, height, _, _ = node.sources[0].shape
        return min(self.columns.kernel, width) * min(self.rows.kernel, height)

    def repeats_with(self, node: Tensor, axis: int) -> Sequence[int | None] | None:
        return [axis] if axis >= (1 if self.is_1d else 2) else None

    def bytes_moved(self, node: Tensor) -> int:
        (source,) = node.sources
        width, height, *planes = source.shape
        read = self.columns.covered(width) * self.rows.covered(height) * planes[0] * planes[1]
        return node.size_bytes + read * source.dtype.itemsize

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        """An average of n elements is within n + 1 roundings of their mean magnitude.

        If their sum is exact in any order, that is at most `_MAX_ROUNDINGS`.
        """
        import numpy as np

        from ggbench.ops.bounds import bounded, wide

        combine = np.maximum if self.mode == "max" else np.add
        totals = np.full((1, len(indexes)), self.start)  # the value, then any interval
        magnitude, count = np.zeros((2, len(indexes)))
        step, long_sum = (
            np.full(len(indexes), np.inf),
            self.reads_per_result(node) >= _MAX_ROUNDINGS,
        )
        with np.errstate(all="ignore"):
            for inside, found in self._taps(node, indexes, reference):
                parts = [wide(found.value), *(found.interval or ())]
                taps = np.where(inside, np.reshape(parts, (-1, *inside.shape)), self.start)
                totals = combine(totals, combine.reduce(taps, axis=1))
                if self.mode == "avg":
                    magnitude += np.abs(taps).max(axis=0).sum(axis=0)
                    count += inside.sum(axis=0)
                if self.mode == "avg" and long_sum:
                    finest = 0 if found.interval else _finest_step(taps[0]).min(axis=0)
                    step = np.minimum(step, finest)
            value, low, high = np.broadcast_to(totals, (3, len(indexes)))
            if self.mode == "avg":
                exact = magnitude <= 2**24 * step
                roundings = np.where(exact, np.minimum(count + 1, _MAX_ROUNDINGS), count + 1)
                error = np.where(np.isfinite(magnitude), roundings * 2**-24 * magnitude, 0)
                area = self.columns.kernel * self.rows.kernel
                divisor, subnormal = np.maximum(count, 1) if self.is_1d else area, 2**-150
                value = value / divisor
                low, high = (
                    (low - error) / divisor - subnormal,
                    (high + error) / divisor + subnormal,
                )
            return bounded(value, low, high, node.dtype, reference.tolerances.get(node))

    def _taps(
        self, node: Tensor, indexes: Array, reference: Reference
    ) -> Iterator[tuple[Array, Expected]]:
        """The windows' elements in batches of (tap, output), and which are inside their window."""
        import numpy as np

        (source,) = node.sources
        column, row, third, fourth = coordinates(indexes, node.shape)
        plane = third * source.strides[2] + fourth * source.strides[3]
        across, down = (
            min(self.columns.kernel, source.shape[0]),
            min(self.rows.kernel, source.shape[1]),
        )
        most = _COMPUTED_TAPS_PER_BATCH if source.storage.op else _TAPS_PER_BATCH
        batch = max(1, most // len(indexes))
        for first in range(0, across * down, batch):
            taps = np.arange(first, min(first + batch, across * down))[:, None]
            inside, offsets = np.ones((len(taps), 1), bool), plane
            axes = (self.columns, column, taps % across), (self.rows, row, taps // across)
            for axis, (window, output, tap) in enumerate(axes):
                start = output * window.stride - window.padding
                position = np.maximum(start, 0) + tap
                inside = inside & (position < np.minimum(start + window.kernel, source.shape[axis]))
                offsets = offsets + position * source.strides[axis]
            if first and source.storage.op:
                reference.forget()
            # A tap in the padding reads a neighbour, which is wanted anyway.
            wanted = np.where(inside, offsets, offsets.flat[inside.argmax()] * inside.any())
            yield inside, reference.stored(source.storage, wanted.ravel(), repeating=True)

    @classmethod
    def typical(cls, x: Tensor) -> list[Tensor]:
        """Cover both ways to fill a vector: with neighbouring windows, and with a window's row."""
        width, rows = x.shape[0], Window(min(2, x.shape[1]))
        if _MAX_SWEPT_WIDTH < width < 256:
            return []
        windows = [(Window(min(2, width)), rows)]
        if not x.base:  # Mesa's software device cuts a shader's loops short at 65,535 turns
            windows.append((Window(width, width), rows if width < 256 else Window()))
        return [cls.over(mode, *window)(x) for mode in ("avg", "max") for window in windows]

    @classmethod
    def trials(cls, chance: random.Random, dtype: DType) -> Iterator[Trial]:
        def pooled(x: Tensor, mode: str, columns: Window, rows: Window | None = None) -> Tensor:
            return cls.over(mode, columns, rows or columns)(x)

        def image() -> Tensor:
            return tensor(dtype, (chance.randrange(91, 399, 2), chance.randint(21, 25), 2))

        def any_window() -> Window:
            return Window(chance.randint(1, 9), chance.randint(1, 9), chance.randint(0, 4))

        for mode in ("avg", "max"):
            yield Trial(f"{mode}, no overlap", pooled(image(), mode, Window(2, 2)))
            yield Trial(f"{mode}, overlap", pooled(image(), mode, Window(3, 1, 1)))
            yield Trial(f"{mode}, random window", pooled(image(), mode, any_window(), any_window()))
            yield Trial(f"{mode}, gaps", pooled(image(), mode, Window(2, 11)))
            yield Trial(f"{mode}, wide kernel", pooled(image(), mode, Window(77, 5), Window(19, 2)))
            yield Trial(f"{mode}, wide overlap", pooled(image(), mode, Window(41, 1, 3), Window(2)))
            yield Trial(f"{mode}, padding past the kernel", pooled(image(), mode, Window(2, 1, 5)))
            small = tensor(dtype, (3, 2, 5))
            yield Trial(f"{mode}, kernel past the input", pooled(small, mode, Window(6, 2, 2)))
            narrow = tensor(dtype, (3, chance.randint(9, 40), 5))
            yield Trial(f"{mode}, one column", pooled(narrow, mode, Window(3), Window(2, 1, 1)))
            view = shuffled_view(chance, dtype, (45, 11, 3, 2))
            yield Trial(f"{mode}, view", pooled(view, mode, Window(3, 2, 1)))
            yield Trial(
                f"{mode}, special values", pooled(image(), mode, Window(2)), values="special"
            )
        yield Trial("avg, large values", pooled(image(), "avg", Window(2)), values="large")
        yield Trial("max, every magnitude", pooled(image(), "max", Window(2)), values="extreme")
        large = tensor(dtype, (1021, 1000, 6))
        yield Trial("larger than cache", pooled(large, "avg", Window(2, 1), Window(1)))


class Pool1d(Pool):
    name, summary = "pool1d", "Average or maximum over windows of axis 0."
    examples = ("--shape 1Mx64 --mode avg --kernel 3 --stride 3 --padding 0",)
    operands = (Operand("x", draw=_telling_values),)
    parameters = _parameters(COUNTS, "3")
    is_1d = True

    def __init__(self, mode: str, kernel: int, stride: int | None, padding: int) -> None:
        super().__init__(mode, _window(kernel, stride, padding), Window())
        self.kernel, self.stride, self.padding = astuple(self.columns)

    @classmethod
    def over(cls, mode: str, columns: Window, rows: Window) -> Pool:
        return cls(mode, *astuple(columns))


class Pool2d(Pool):
    name, summary = "pool2d", "Average or maximum over windows of axes 0 and 1."
    examples = (
        "--shape 1024x1024x64 --mode max --kernel 2x2",
        "--kernel 3x3 --stride 1 --padding 1 --backend cpu,torch",
    )
    operands = (Operand("x", default_shape="1024x1024x64", draw=_telling_values),)
    parameters = _parameters(PAIR, "2x2")
    is_1d = False

    def __init__(
        self,
        mode: str,
        kernel: Sequence[int],
        stride: Sequence[int | None] | None,
        padding: Sequence[int],
    ) -> None:
        super().__init__(mode, *map(_window, kernel, stride or kernel, padding))
        pairs = zip(astuple(self.columns), astuple(self.rows), strict=True)
        self.kernel, self.stride, self.padding = pairs

    @classmethod
    def over(cls, mode: str, columns: Window, rows: Window) -> Pool:
        return cls(mode, *zip(astuple(columns), astuple(rows), strict=True))


def pool_1d(
    x: Tensor, mode: Literal["avg", "max"], k0: int, s0: int | None = None, p0: int = 0
) -> Tensor:
    """Pool along axis 0 with kernel `k0`, stride `s0` (the kernel by default) and padding `p0`."""
    return Pool1d(mode, k0, s0, p0)(x)


def pool_2d(
    x: Tensor,
    mode: Literal["avg", "max"],
    k0: int,
    k1: int,
    s0: int | None = None,
    s1: int | None = None,
    p0: int = 0,
    p1: int = 0,
) -> Tensor:
    """Pool along axes 0 and 1, with a kernel, stride and padding for each."""
    return Pool2d(mode, (k0, k1), (s0, s1), (p0, p1))(x)


def _window(kernel: int, stride: int | None, padding: int) -> Window:
    given = [kernel, kernel if stride is None else stride, padding]
    values = whole_numbers("kernel, stride and padding", given)
    for what, value, least in zip(("kernel", "stride", "padding"), values, (1, 1, 0), strict=True):
        if not least <= value <= _MAX_EXTENT:
            raise InputError(
                f"the {what} must be from {least} to {_MAX_EXTENT:,}, not {value}.", what
            )
    return Window(*values)
