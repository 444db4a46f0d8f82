"""Compiles a graph into kernels, and runs them on the pool."""

import mmap
from collections.abc import Callable

import llvmlite
from llvmlite import binding, ir

from ggbench.backends.cpu.code import I8, I64, POINTER, Code
from ggbench.backends.cpu.elementwise import ElementwiseGenerator
from ggbench.backends.cpu.kernel import Kernel, Work
from ggbench.backends.cpu.pool import Job, Pool
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.protocol import Backend, Device, Program
from ggbench.ops.dtypes import Array
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Op

_GENERATORS: dict[type[Op], Callable[[Kernel], Work]] = {
    Elementwise: lambda kernel: ElementwiseGenerator(kernel).generate(),
}


class CpuBackend(Backend):
    def devices(self) -> list[Device]:
        return [host_device()]

    def versions(self) -> dict[str, str]:
        llvm = ".".join(map(str, binding.llvm_version_info))
        return {"llvmlite": llvmlite.__version__, "llvm": llvm, "llvm target": Target.host().cpu}

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return CpuProgram(plan, Target.host(), Tuning.for_host(threads))


def generate(plan: Plan, target: Target, tuning: Tuning) -> tuple[ir.Module, dict[str, Work]]:
    """One kernel per node, and the work of each by its function's name."""
    module, kernels = ir.Module("kernels"), {}
    for number, node in enumerate(plan.graph.nodes):
        name = f"{op_of(node).name}_{number}"
        kernel = Kernel(module, name, node, plan, target, tuning)
        kernels[name] = _GENERATORS[type(op_of(node))](kernel)
        kernel.finish()
    _generate_touch(module)
    return module, kernels


def _generate_touch(module: ir.Module) -> None:
    code = Code(module, "touch", [POINTER, I64, I64])
    memory, begin, end = code.function.args
    with code.count(code.index(begin), code.index(end)) as page:
        code.builder.store(I8(0), code.offset(memory, page * mmap.PAGESIZE))
    code.finish()


class CpuProgram(HostProgram):
    def __init__(self, plan: Plan, target: Target, tuning: Tuning) -> None:
        super().__init__(plan, tuning.threads)
        module, self._kernels = generate(plan, target, tuning)
        self._library, self._tuning = target.compile(module), tuning
        self._pool = Pool(tuning.threads)

    def allocate(self) -> None:
        super().allocate()
        jobs = [
            self._job(name, self.buffer, work, op_of(node).bytes_moved(node))
            for node, (name, work) in zip(self.plan.graph.nodes, self._kernels.items(), strict=True)
        ]
        self.run = self._pool.runner(jobs)

    def touch(self, memory: Array) -> None:
        pages = Work(-(-len(memory) // mmap.PAGESIZE))
        self._pool.runner([self._job("touch", memory, pages, len(memory))])()

    def close(self) -> None:
        self._pool.close()
        super().close()

    def _job(self, kernel: str, memory: Array, work: Work, size_bytes: int) -> Job:
        threads = self._tuning.threads_for(size_bytes)
        return Job.split(
            self._library.address(kernel), memory.ctypes.data, work, size_bytes, threads
        )
