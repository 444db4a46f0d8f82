"""The fastest copy or read that we can run on the CPU: the yardstick for `--ceiling`.

Its graph is a `cont`, an add or a cast of contiguous tensors, or sums of long rows. No way of doing
these is best at every size, so it tries each.
"""

from dataclasses import replace
from functools import reduce

from llvmlite import ir

from ggbench.backends.cpu import rows
from ggbench.backends.cpu.backend import CpuBackend, CpuProgram, generate
from ggbench.backends.cpu.code import I1, VOID, raw
from ggbench.backends.cpu.kernel import Kernel
from ggbench.backends.cpu.pieces import pieces
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program, Sharing
from ggbench.backends.racing import fastest
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan

_PARTS, _AHEAD_BYTES = 4, 1024


class CpuCopyBackend(CpuBackend):
    def sharing(self, threads: int) -> Sharing | str:
        return "a copy is tuned anew in each round"

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return _CpuCopyProgram(plan, Target.host(), Tuning.for_host(threads))


class _CpuCopyProgram(CpuProgram):
    def __init__(self, plan: Plan, target: Target, tuning: Tuning) -> None:
        super().__init__(plan, target, tuning)
        far, near = (replace(tuning, last_level_bytes=size) for size in (0, 2**63))
        ((node, (name, *later_stages)),), other = self.kernels.items(), ir.Module("other")
        kernel = Kernel(other, name, node, plan, target, tuning)
        if op_of(node).mostly_reads:
            _read_in_parts(kernel)
            tunings = {"prefetched read": far, "plain read": near}
            modules = {} if later_stages else {"four parts at once": other}
        else:
            in_order = replace(far, reads_in_halves=False)
            tunings = {
                "two halves at once": far,
                "streamed stores": in_order,
                "early prefetch": replace(in_order, ahead_bytes=rows.AHEAD_BYTES),
                "plain stores": near,
            }
            modules = {}
        if isinstance(node.op, Cont):
            _memcpy(kernel)
            modules["memcpy"] = other
        kernel.finish()
        modules |= {form: generate(plan, target, own)[0] for form, own in tunings.items()}
        self._libraries = {form: target.compile(module) for form, module in modules.items()}

    def tune(self) -> None:
        runs = {form: self.runner(library) for form, library in self._libraries.items()}
        self.form = list(runs)[fastest(list(runs.values()), self.synchronize)]
        self.run = runs[self.form]


def _memcpy(kernel: Kernel) -> None:
    """Hand each thread's range to the C library's memcpy."""
    pointers = ((memory + kernel.begin).pointer for memory in (kernel.result, *kernel.sources))
    size_bytes = (kernel.end - kernel.begin) * kernel.node.dtype.itemsize
    kernel.code.intrinsic("llvm.memcpy.p0.p0.i64", VOID, *pointers, raw(size_bytes), I1(0))


def _read_in_parts(kernel: Kernel) -> None:
    """Distant parts of a row at once, which keeps more of the memory's banks busy."""
    part = kernel.node.sources[0].shape[0] // _PARTS
    with kernel.code.count(kernel.begin, kernel.end) as row:
        total = rows.Total(kernel, "sum", kernel.width, part)
        starts = [kernel.sources[0] + (row * _PARTS + n) * part for n in range(_PARTS)]
        for piece in pieces(kernel, part):
            for start in starts:
                piece.prefetch(start, _AHEAD_BYTES)
            total.add(piece, reduce(kernel.code.builder.fadd, map(piece.load, starts)))
        (kernel.result + row).store(total.get())
