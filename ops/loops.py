"""The loop nest that walks a contiguous result beside its strided, tiled operands."""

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
class CopiedAxis:
    length: int
    source_stride: int
    result_stride: int


@dataclass(frozen=True)
class Transposition:
    """A copy whose source and result are contiguous along different axes."""

    written: CopiedAxis  # contiguous in the result
    read: CopiedAxis  # contiguous in the source
    others: list[CopiedAxis]


def copied_axes(node: Tensor) -> list[CopiedAxis]:
    """List the axes of a copy of `node`'s one source, in the result's order."""
    axes, result_stride = [], 1
    for loop in loop_nest(node):
        axes.append(CopiedAxis(loop.length, loop.strides[0], result_stride))
        result_stride *= loop.length
    return axes


def transposition(node: Tensor) -> Transposition | None:
    """Describe the copy of `node`'s one source as a transposition. None if rows stay contiguous."""
    written, *rest = copied_axes(node)
    if written.source_stride == 1:
        return None
    read, *others = sorted(rest, key=lambda axis: axis.source_stride)
    return Transposition(written, read, others)
