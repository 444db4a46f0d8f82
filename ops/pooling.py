"""pool1d and pool2d: the average or maximum of each window, as f32."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ggbench.ops.dtypes import Array, DType
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.recipe import Parameter, Recipe, Trial, shuffled_view
from ggbench.ops.tensors import (
    Op,
    Params,
    Tensor,
    ValueRange,
    computed,
    coordinates,
    require_tensors,
    tensor,
    whole_numbers,
)

if TYPE_CHECKING:
    from ggbench.ops.bounds import Expected
    from ggbench.ops.reference import Reference

FLT_MAX = (2 - 2**-23) * 2**127
_MAX_EXTENT = 2**31 - 1  # ggml's parameters are C ints
_TAPS_PER_BATCH = 1 << 15


@dataclass(frozen=True)
class Window:
    """Along one axis."""

    kernel: int = 1
    stride: int = 1
    padding: int = 0

    def outputs(self, length: int) -> int:
        return (length + 2 * self.padding - self.kernel) // self.stride + 1

    def inner_outputs(self, length: int) -> range:
        """The outputs whose window touches no padding."""
        first = min(-(-self.padding // self.stride), self.outputs(length))
        return range(first, max(first, (length + self.padding - self.kernel) // self.stride + 1))

    def covered(self, length: int) -> int:
        """How many of the `length` elements lie in some window."""
        end = (self.outputs(length) - 1) * self.stride + self.kernel

        def before(position: int) -> int:  # counted from the start of the padding
            whole, part = divmod(min(position, end), self.stride)
            return whole * min(self.kernel, self.stride) + min(self.kernel, part)

        return before(self.padding + length) - before(self.padding)


@dataclass(frozen=True, eq=False)
class Pool(Op):
    """Max starts from -FLT_MAX and keeps a NaN.

    The 1-D average divides by the elements in bounds, the 2-D average by the kernel's area.
    """

    name: str
    mode: str
    columns: Window
    rows: Window

    @property
    def is_1d(self) -> bool:
        return self.name == "pool1d"

    @property
    def start(self) -> float:
        return -FLT_MAX if self.mode == "max" else 0.0

    @property
    def params(self) -> Params:
        params: Params = {"mode": self.mode}
        for key in ("kernel", "stride", "padding"):
            pair = [getattr(self.columns, key), getattr(self.rows, key)]
            params[key] = pair[0] if self.is_1d else pair
        return params

    @property
    def input_range(self) -> ValueRange | None:
        # Mixed signs would average to nearly zero, where a wrong divisor hides.
        return ValueRange(0.5, 4) if self.mode == "avg" else None

    def reads_per_result(self, node: Tensor) -> int:
        width, height, _, _ = node.sources[0].shape
        return min(self.columns.kernel, width) * min(self.rows.kernel, height)

    def bytes_moved(self, node: Tensor) -> int:
        (source,) = node.sources
        width, height, *planes = source.shape
        read = self.columns.covered(width) * self.rows.covered(height) * planes[0] * planes[1]
        return node.size_bytes + read * source.dtype.itemsize

    def reference(self, node: Tensor, indexes: Array, reference: Reference) -> Expected:
        """An average of n elements is within (n + 1) roundings of their mean magnitude."""
        import numpy as np

        from ggbench.ops.bounds import bounded, wide

        combine = np.maximum if self.mode == "max" else np.add
        totals = np.full((1, len(indexes)), self.start)  # the value, then any interval
        magnitude, count = np.zeros((2, len(indexes)))
        with np.errstate(all="ignore"):
            for inside, found in self._taps(node, indexes, reference):
                parts = [wide(found.value), *(found.interval or ())]
                taps = np.where(inside, np.reshape(parts, (-1, *inside.shape)), self.start)
                totals = combine(totals, combine.reduce(taps, axis=1))
                if self.mode == "avg":
                    magnitude += np.abs(taps).max(axis=0).sum(axis=0)
                    count += inside.sum(axis=0)
            value, low, high = np.broadcast_to(totals, (3, len(indexes)))
            if self.mode == "avg":
                error = np.where(np.isfinite(magnitude), (count + 1) * 2**-24 * magnitude, 0)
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
        batch = max(1, _TAPS_PER_BATCH // len(indexes))
        for first in range(0, across * down, batch):
            taps = np.arange(first, min(first + batch, across * down))[:, None]
            inside, offsets = np.ones((len(taps), 1), bool), plane
            axes = (self.columns, column, taps % across), (self.rows, row, taps // across)
            for axis, (window, output, tap) in enumerate(axes):
                start = output * window.stride - window.padding
                position = np.maximum(start, 0) + tap
                inside = inside & (position < np.minimum(start + window.kernel, source.shape[axis]))
                offsets = offsets + position * source.strides[axis]
            yield inside, reference.apart().stored(source.storage, (offsets * inside).ravel())


def pool_1d(
    x: Tensor, mode: Literal["avg", "max"], k0: int, s0: int | None = None, p0: int = 0
) -> Tensor:
    """Pool along axis 0 with kernel `k0`, stride `s0` (the kernel by default) and padding `p0`."""
    return _pool("pool1d", x, mode, _window(k0, s0, p0), Window())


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
    return _pool("pool2d", x, mode, _window(k0, s0, p0), _window(k1, s1, p1))


def _window(kernel: int, stride: int | None, padding: int) -> Window:
    given = [kernel, kernel if stride is None else stride, padding]
    values = whole_numbers("kernel, stride and padding", given)
    for what, value, least in zip(("kernel", "stride", "padding"), values, (1, 1, 0), strict=True):
        if not least <= value <= _MAX_EXTENT:
            raise InputError(f"the {what} must be from {least} to {_MAX_EXTENT:,}, not {value}.")
    return Window(*values)


def _pool(name: str, x: Tensor, mode: str, columns: Window, rows: Window) -> Tensor:
    require_tensors(name, x)
    if mode not in ("avg", "max"):
        raise unknown("mode", str(mode), ["avg", "max"])
    for axis, window in enumerate((columns, rows)):
        if window.outputs(x.shape[axis]) < 1:
            raise InputError(
                f"the output would be empty: on axis {axis} the kernel of {window.kernel} is wider "
                f"than the input of {x.shape[axis]} with padding {window.padding} on each side. "
                "Choose a smaller kernel, a larger shape or more padding."
            )
    shape = columns.outputs(x.shape[0]), rows.outputs(x.shape[1]), *x.shape[2:]
    return computed(Pool(name, mode, columns, rows), DType.F32, shape, x)


def _build_1d(x: Tensor, mode: str, kernel: int, stride: int | None, padding: int) -> Tensor:
    return _pool("pool1d", x, mode, _window(kernel, stride, padding), Window())


def _build_2d(
    x: Tensor,
    mode: str,
    kernel: Sequence[int],
    stride: Sequence[int] | None,
    padding: Sequence[int],
) -> Tensor:
    return _pool("pool2d", x, mode, *map(_window, kernel, stride or kernel, padding))


def _trials(name: str, chance: random.Random, dtype: DType) -> Iterator[Trial]:
    def pooled(x: Tensor, mode: str, columns: Window, rows: Window | None = None) -> Tensor:
        return _pool(name, x, mode, columns, Window() if name == "pool1d" else rows or columns)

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
        view = shuffled_view(chance, dtype, (45, 11, 3, 2))
        yield Trial(f"{mode}, view", pooled(view, mode, Window(3, 2, 1)))
        yield Trial(f"{mode}, special values", pooled(image(), mode, Window(2)), values="special")
    large = tensor(dtype, (1021, 1000, 6))
    yield Trial("larger than cache", pooled(large, "avg", Window(2, 1), Window(1)))


def _parameters(kind: Literal["number", "pair"], kernel: str) -> tuple[Parameter, ...]:
    return (
        Parameter("mode", "word", "avg", "avg or max."),
        Parameter("kernel", kind, kernel, "The window's size."),
        Parameter("stride", kind, None, "The step between windows. [default: the kernel]"),
        Parameter("padding", kind, "0", "Empty elements on each side."),
    )


RECIPES = [
    Recipe(
        name="pool1d",
        summary="Average or maximum over windows of axis 0.",
        build=_build_1d,
        trials=lambda chance, dtype: _trials("pool1d", chance, dtype),
        examples=("--shape 1Mx64 --mode avg --kernel 3 --stride 3 --padding 0",),
        parameters=_parameters("number", "3"),
    ),
    Recipe(
        name="pool2d",
        summary="Average or maximum over windows of axes 0 and 1.",
        build=_build_2d,
        trials=lambda chance, dtype: _trials("pool2d", chance, dtype),
        examples=(
            "--shape 1024x1024x64 --mode max --kernel 2x2",
            "--kernel 3x3 --stride 1 --padding 1 --backend cpu,torch",
        ),
        parameters=_parameters("pair", "2x2"),
        default_shape="1024x1024x64",
    ),
]
