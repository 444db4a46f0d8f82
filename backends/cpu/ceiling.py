"""The fastest copy that we can run on the CPU: the yardstick for `--ceiling`.

It takes one graph, a `cont` of a contiguous tensor. No way of copying is best at every size, so
it tries each.
"""

from dataclasses import replace

from llvmlite import ir

from ggbench.backends.cpu.backend import CpuBackend, CpuProgram, generate
from ggbench.backends.cpu.code import I1, VOID, raw
from ggbench.backends.cpu.kernel import Kernel
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program
from ggbench.backends.racing import fastest
from ggbench.ops.planner import Plan


class CpuCopyBackend(CpuBackend):
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return _CpuCopyProgram(plan, Target.host(), Tuning.for_host(threads))


class _CpuCopyProgram(CpuProgram):
    def __init__(self, plan: Plan, target: Target, tuning: Tuning) -> None:
        super().__init__(plan, target, tuning)
        modules = {
            "streamed stores": generate(plan, target, replace(tuning, last_level_bytes=0))[0],
            "plain stores": generate(plan, target, replace(tuning, last_level_bytes=2**63))[0],
            "memcpy": _memcpy_module(plan, target, tuning, *self.kernels),
        }
        self._libraries = {form: target.compile(module) for form, module in modules.items()}

    def tune(self) -> None:
        runs = {form: self.runner(library) for form, library in self._libraries.items()}
        self.form = list(runs)[fastest(list(runs.values()), self.synchronize)]
        self.run = runs[self.form]


def _memcpy_module(plan: Plan, target: Target, tuning: Tuning, name: str) -> ir.Module:
    """Each thread's range goes to the C library's memcpy."""
    module, (node,) = ir.Module("memcpy"), plan.graph.nodes
    kernel = Kernel(module, name, node, plan, target, tuning)
    pointers = ((memory + kernel.begin).pointer for memory in (kernel.result, *kernel.sources))
    size_bytes = (kernel.end - kernel.begin) * node.dtype.itemsize
    kernel.code.intrinsic("llvm.memcpy.p0.p0.i64", VOID, *pointers, raw(size_bytes), I1(0))
    kernel.finish()
    return module
