"""Picks the walk that suits the layout of cont's or an element-wise op's operands."""

from ggbench.backends.cpu.elementwise import elementwise_kernel
from ggbench.backends.cpu.kernel import Kernel, Units
from ggbench.backends.cpu.shuffled_rows import shuffled_rows_kernel, shuffles_rows
from ggbench.backends.cpu.transpose import transpose_kernel, turns_tiles
from ggbench.ops.loops import transposition


def layout_kernel(kernel: Kernel) -> Units:
    """Choose a kernel to suit the operand's layout.

    Only a lone operand can be read in an order of its own.
    """
    if len(kernel.sources) == 1:
        if kernel.sources[0].itemsize == kernel.result.itemsize and shuffles_rows(kernel):
            return shuffled_rows_kernel(kernel)
        if (turn := transposition(kernel.node)) and turns_tiles(kernel, turn):
            return transpose_kernel(kernel, turn)
    return elementwise_kernel(kernel)
