"""How array libraries, whose axes are ggml's reversed, see a graph's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ggbench.backends.protocol import Program, Step
from ggbench.ops.loops import loop_nest
from ggbench.ops.tensors import Tensor


@dataclass(frozen=True)
class Layout:
    """An array over a tensor's memory, slowest axis first, with strides in elements.

    A quantised tensor is an array of bytes.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        length, *others = tensor.shape
        return cls(tensor, (*others[::-1], tensor.dtype.items(length)), tensor.steps[::-1])

    @property
    def numpy(self) -> Any:
        return "uint8" if self.tensor.dtype.is_quantised else self.tensor.dtype.numpy

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.tensor.dtype.itemsize for stride in self.strides)


def broadcast_layouts(node: Tensor) -> tuple[Layout, list[Layout]]:
    """The result and operands in the fewest axes on which NumPy's broadcasting is ggml's tiling."""
    loops = loop_nest(node)[::-1]
    packed = [node.elements]
    for loop in loops:
        packed.append(packed[-1] // loop.length)
    operands = [
        Layout(
            source,
            tuple(loop.length if loop.strides[which] else 1 for loop in loops),
            tuple(loop.strides[which] or 1 for loop in loops),
        )
        for which, source in enumerate(node.sources)
    ]
    return Layout(node, tuple(loop.length for loop in loops), tuple(packed[1:])), operands


def row_layouts(node: Tensor) -> list[Layout]:
    """The result and then the operands of a row op, with their rows on the last axis.

    Where a mask tiles an axis, that axis is split in two, so that broadcasting does the tiling.
    """
    whole, periods = node.sources[0].shape, node.sources[-1].shape

    def layout(tensor: Tensor) -> Layout:
        axes = [(tensor.shape[0], tensor.strides[0])]
        for axis in (1, 2, 3):
            length, stride, period = tensor.shape[axis], tensor.strides[axis], periods[axis]
            if 1 < period < whole[axis]:
                axes += [(period, stride), (length // period, stride * period)]
            else:
                axes.append((length, stride))
        return Layout(tensor, *zip(*axes[::-1], strict=True))

    return [layout(tensor) for tensor in (node, *node.sources)]


def product_layouts(node: Tensor) -> list[Layout]:
    """The result, weights and x of a product, so that broadcasting does the grouping."""
    _, _, across, deep = node.sources[0].shape

    def layout(tensor: Tensor) -> Layout:
        axes = [*zip(tensor.shape[:2], tensor.strides[:2], strict=True)]
        for axis, groups in ((2, across), (3, deep)):
            members, stride = tensor.shape[axis] // groups, tensor.strides[axis]
            axes += [(members, stride)] * (node.shape[axis] > groups)
            axes += [(groups, stride * members)] * (groups > 1)
        return Layout(tensor, *zip(*axes[::-1], strict=True))

    return [layout(tensor) for tensor in (node, *node.sources)]


class ArrayProgram(Program):
    """A program whose tensors are arrays of some library."""

    # Set before `allocate`, this makes the step that runs instead of the library's operators.
    custom: Callable[[Callable[[Layout], Any]], Step] | None = None

    def steps_by_node(self) -> Mapping[Tensor, Step]:
        return {} if self.custom else super().steps_by_node()
