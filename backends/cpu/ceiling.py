"""The fastest copy or read that we can run on the CPU: the yardstick for `--ceiling`.

Its graph is a `cont` or an element-wise op of contiguous tensors, or sums of long rows. No way of
doing these is best at every size, so it tries each.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from llvmlite import ir

from ggbench.backends.cpu import rows
from ggbench.backends.cpu.backend import CpuBackend, CpuProgram, generate
from ggbench.backends.cpu.code import I1, VOID, raw
from ggbench.backends.cpu.kernel import Kernel
from ggbench.backends.cpu.pieces import pieces
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program, Sharing, Step
from ggbench.backends.racing import FastestForm
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan

_AHEAD_BYTES = 1024


class CpuCopyBackend(CpuBackend):
    def sharing(self, threads: int) -> Sharing | str:
        return "a copy is tuned anew in each round"

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return _CpuCopyProgram(plan, Target.host(), Tuning.for_host(threads))


class _CpuCopyProgram(CpuProgram, FastestForm):
    def __init__(self, plan: Plan, target: Target, tuning: Tuning) -> None:
        super().__init__(plan, target, tuning)
        plain = replace(tuning, pages_at_once=1, partly_cached_bytes=range(0))
        far, near = (replace(plain, last_level_bytes=n) for n in (0, 2**63))
        four_pages = replace(far, pages_at_once=4)
        ((node, (_, *later_stages)),) = self.kernels.items()
        builds: dict[str, Callable[[Kernel], None]] = {}
        if op_of(node).mostly_reads:
            tunings = {
                "prefetched read": far,
                "plain read": near,
                "four pages at once": four_pages,
                "eight pages at once": replace(far, pages_at_once=8),
                "sixteen pages at once": replace(far, pages_at_once=16),
            }
            if not later_stages:
                builds = {
                    "four prefetched parts": partial(_read_in_parts, parts=4, prefetches=True),
                    "four parts at once": partial(_read_in_parts, parts=4, prefetches=False),
                    "eight parts at once": partial(_read_in_parts, parts=8, prefetches=False),
                }
        elif plan.overwrites(node, node.sources[0]):
            name = f"{op_of(node).name} in place"
            tunings = {f"prefetched {name}": far, name: near, f"four-page {name}": four_pages}
        else:
            in_order = replace(far, reads_in_halves=False)
            tunings = {
                "two halves at once": far,
                "four pages at once": four_pages,
                "no prefetch": replace(far, ahead_bytes=0),
                "streamed stores": in_order,
                "early prefetch": replace(in_order, ahead_bytes=target.prefers.row_ahead_bytes),
                "plain stores": near,
                "prefetched plain stores": replace(near, partly_cached_bytes=range(2**63)),
            }
            if isinstance(node.op, Cont):
                builds = {"memcpy": _memcpy}
        # Our kernels' own way goes first, where it wins a tie.
        ordered = sorted(tunings.items(), key=lambda t: t[1].pages_at_once != tuning.pages_at_once)
        modules = {form: generate(plan, target, own)[0] for form, own in ordered}
        modules |= {form: self._module_of(build) for form, build in builds.items()}
        self._libraries = {form: target.compile(module) for form, module in modules.items()}

    def forms(self) -> dict[str, Step]:
        return {form: self.runner(library) for form, library in self._libraries.items()}

    def _module_of(self, build: Callable[[Kernel], None]) -> ir.Module:
        """Build a kernel that takes the usual one's place, with the same units of work."""
        ((node, (name, *_)),), module = self.kernels.items(), ir.Module("kernels")
        kernel = Kernel(module, name, node, self.plan, self._target, self._tuning)
        build(kernel)
        kernel.finish()
        return module


def _memcpy(kernel: Kernel) -> None:
    """Hand each thread's range to the C library's memcpy."""
    pointers = ((memory + kernel.begin).pointer for memory in (kernel.result, *kernel.sources))
    size_bytes = (kernel.end - kernel.begin) * kernel.node.dtype.itemsize
    kernel.code.intrinsic("llvm.memcpy.p0.p0.i64", VOID, *pointers, raw(size_bytes), I1(0))


def _read_in_parts(kernel: Kernel, parts: int, prefetches: bool) -> None:
    """Distant parts of a row at once, which keeps more of the memory's banks busy."""
    part = kernel.node.sources[0].shape[0] // parts
    with kernel.code.count(kernel.begin, kernel.end) as row:
        total = rows.Total(kernel, "sum", kernel.width, part)
        starts = [kernel.sources[0] + (row * parts + n) * part for n in range(parts)]
        for piece in pieces(kernel, part):
            for start in starts if prefetches else []:
                piece.prefetch(start, _AHEAD_BYTES)
            total.add(piece, reduce(kernel.code.builder.fadd, map(piece.load, starts)))
        (kernel.result + row).store(total.get())
