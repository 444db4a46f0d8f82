"""The loop nest that walks a contiguous result beside its strided, tiled operands."""

import math
from dataclasses import dataclass
from itertools import pairwise

from ggbench.ops.tensors import Tensor


@dataclass(frozen=True)
class Loop:
    length: int
    strides: tuple[int, ...]  # each operand's step, in elements; 0 repeats it


def loop_nest(node: Tensor) -> list[Loop]:
    """The fewest loops that visit `node` in order, innermost first.

    An axis that an operand tiles is split in two, so that tiling needs no remainder:
    `[6] + [2]` is a loop of 2 inside a loop of 3 in which b stands still.
    """
    loops: list[Loop] = []
    for axis, length in enumerate(node.shape):
        periods = sorted({1, length, *(source.shape[axis] for source in node.sources)})
        for inner, outer in pairwise(periods):
            strides = tuple(
                source.strides[axis] * inner if source.shape[axis] > inner else 0
                for source in node.sources
            )
            if loops and strides == tuple(step * loops[-1].length for step in loops[-1].strides):
                loops[-1] = Loop(loops[-1].length * (outer // inner), loops[-1].strides)
            else:
                loops.append(Loop(outer // inner, strides))
    return loops or [Loop(1, (1,) * len(node.sources))]


@dataclass(frozen=True)
class CopiedAxis(Loop):
    result_stride: int

    @property
    def source_stride(self) -> int:
        """The step of a lone operand."""
        (stride,) = self.strides
        return stride


@dataclass(frozen=True)
class Transposition:
    """A walk whose result is contiguous along one axis, and some operands along another."""

    written: CopiedAxis  # contiguous in the result
    read: CopiedAxis  # contiguous in those operands
    others: list[CopiedAxis]
    turned: list[int]  # the positions of those operands, from the largest operand down


def copied_axes(node: Tensor) -> list[CopiedAxis]:
    """List the loops of `node` with their steps in the result, innermost first."""
    axes, result_stride = [], 1
    for loop in loop_nest(node):
        axes.append(CopiedAxis(loop.length, loop.strides, result_stride))
        result_stride *= loop.length
    return axes


def transposition(node: Tensor) -> Transposition | None:
    """Describe the walk over `node` as a transposition. None if all rows stay contiguous."""
    written, *rest = copied_axes(node)
    strided = [which for which, stride in enumerate(written.strides) if stride > 1]
    if not strided:
        return None
    strided.sort(key=lambda which: -node.sources[which].elements)
    # Axes along which the largest operand repeats come last.
    read, *others = sorted(rest, key=lambda axis: axis.strides[strided[0]] or math.inf)
    turned = [which for which in strided if read.strides[which] == 1]
    return Transposition(written, read, others, turned)
