"""Picks the walk that suits the layout of cont's or an element-wise op's operands."""

from ggbench.backends.cpu.elementwise import elementwise_kernel
from ggbench.backends.cpu.kernel import Kernel, Units
from ggbench.backends.cpu.shuffled_rows import shuffled_rows_kernel, shuffles_rows
from ggbench.backends.cpu.transpose import transpose_kernel, turns_tiles
from ggbench.ops.loops import transposition


def layout_kernel(kernel: Kernel) -> Units:
    itemsizes = [source.itemsize for source in kernel.sources]
    if itemsizes == [kernel.result.itemsize] and shuffles_rows(kernel):
        return shuffled_rows_kernel(kernel)
    if (turn := transposition(kernel.node)) and turns_tiles(kernel, turn):
        return transpose_kernel(kernel, turn)
    return elementwise_kernel(kernel)
