"""Compiles a graph into kernels, and runs them on the pool."""

import mmap
from collections.abc import Callable

import llvmlite
from llvmlite import binding, ir

from ggbench.backends.cpu.code import I8, I64, POINTER, Code
from ggbench.backends.cpu.elementwise import elementwise_kernel
from ggbench.backends.cpu.embedding import embedding_kernel
from ggbench.backends.cpu.kernel import Kernel, Work
from ggbench.backends.cpu.pooling import pool_kernel
from ggbench.backends.cpu.target import Library, Target
from ggbench.backends.cpu.threads import Job, ThreadPool
from ggbench.backends.cpu.transpose import cont_kernel
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.protocol import Backend, Device, Program, Step, kernel_name
from ggbench.ops.copying import Cont
from ggbench.ops.dtypes import Array
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.embedding import TimestepEmbedding
from ggbench.ops.fusion import Fused
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan
from ggbench.ops.pooling import Pool
from ggbench.ops.tensors import Op

_GENERATORS: dict[type[Op], Callable[[Kernel], Work]] = {
    Elementwise: elementwise_kernel,
    Fused: elementwise_kernel,
    Cont: cont_kernel,
    Pool: pool_kernel,
    TimestepEmbedding: embedding_kernel,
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
        name = kernel_name(node, number)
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
        self._module, self.kernels = generate(plan, target, tuning)
        self._library, self._target, self._tuning = target.compile(self._module), target, tuning
        self._pool = ThreadPool(tuning.threads)

    def allocate(self) -> None:
        super().allocate()
        self.run = self.runner(self._library)

    def runner(self, library: Library) -> Step:
        jobs = [
            self._job(library.address(name), self.buffer, work, op_of(node).bytes_moved(node))
            for node, (name, work) in zip(self.plan.graph.nodes, self.kernels.items(), strict=True)
        ]
        return self._pool.runner(jobs)

    def touch(self, memory: Array) -> None:
        pages = Work(-(-len(memory) // mmap.PAGESIZE))
        self._pool.runner([self._job(self._library.address("touch"), memory, pages, len(memory))])()
        memory[-1] = 0  # a tensor that starts inside a page may end in one more

    def listings(self) -> dict[str, str]:
        return {"ll": str(self._module), "s": self._target.assembly(self._module)}

    def close(self) -> None:
        self._pool.close()
        super().close()

    def _job(self, kernel: int, memory: Array, work: Work, size_bytes: int) -> Job:
        threads = self._tuning.threads_for(size_bytes)
        return Job.split(kernel, memory.ctypes.data, work, size_bytes, threads)
