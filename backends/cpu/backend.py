"""Compiles a graph into kernels, and runs them on the pool."""

import mmap
from collections.abc import Callable, Mapping
from typing import TypeAlias

import llvmlite
from llvmlite import binding, ir

from ggbench.backends.blocks import FORMATS
from ggbench.backends.cpu.attention import CpuAttention, attention_kernel
from ggbench.backends.cpu.code import I8, I64, POINTER, Code
from ggbench.backends.cpu.embedding import embedding_kernel
from ggbench.backends.cpu.gather import get_rows_kernel
from ggbench.backends.cpu.kernel import Kernel, Units
from ggbench.backends.cpu.layout import layout_kernel
from ggbench.backends.cpu.pooling import pool_kernel
from ggbench.backends.cpu.quantised_products import CpuProduct, product_kernel
from ggbench.backends.cpu.quantising import dequantise_kernel, quantise_kernel
from ggbench.backends.cpu.rope import rope_kernel
from ggbench.backends.cpu.row_walks import row_kernel
from ggbench.backends.cpu.target import MachineCode, Target
from ggbench.backends.cpu.threads import Task, ThreadPool
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.devices import Device
from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.lowering import Lowering, lowering_of
from ggbench.backends.protocol import Backend, Program, Sharing, Step, kernel_name
from ggbench.ops.declaration import Op
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.definitions.casting import Dequantise, Quantise
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.definitions.products import MulMat
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import Array
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan
from ggbench.ops.rowwise import RowOp
from ggbench.ops.tensors import Tensor

Stages: TypeAlias = dict[str, Units]  # the functions of a node, in order, with the work of each
LOWERINGS: dict[type[Op], Lowering[Callable[[Kernel], Units]]] = {
    Elementwise: Lowering(layout_kernel),
    RowOp: Lowering(row_kernel),
    MulMat: CpuProduct(product_kernel),
    FlashAttn: CpuAttention(attention_kernel),
    Quantise: Lowering(quantise_kernel),
    Dequantise: Lowering(dequantise_kernel),
    Rope: Lowering(rope_kernel),
    GetRows: Lowering(get_rows_kernel),
    Cont: Lowering(layout_kernel),
    Pool: Lowering(pool_kernel),
    TimestepEmbedding: Lowering(embedding_kernel),
}


class CpuBackend(Backend):
    title, lowerings, quantised = "cpu", LOWERINGS, tuple(FORMATS)
    rounds_every_step = True

    def devices(self) -> list[Device]:
        return [host_device()]

    def versions(self) -> dict[str, str]:
        llvm = ".".join(map(str, binding.llvm_version_info))
        return {"llvmlite": llvmlite.__version__, "llvm": llvm, "llvm target": Target.host().cpu}

    def sharing(self, threads: int) -> Sharing | str:
        return Sharing(self.title)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return CpuProgram(plan, Target.host(), Tuning.for_host(threads))


def generate(plan: Plan, target: Target, tuning: Tuning) -> tuple[ir.Module, dict[Tensor, Stages]]:
    module, kernels = ir.Module("kernels"), dict[Tensor, Stages]()
    for number, node in enumerate(plan.graph.nodes):
        stages = kernels[node] = {}
        build: Callable[[Kernel], Units] | None = lowering_of(LOWERINGS, node).build
        while build:
            name = kernel_name(node, number) + (f"_stage_{len(stages)}" if stages else "")
            kernel = Kernel(module, name, node, plan, target, tuning)
            stages[name], build = build(kernel), kernel.next_stage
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

    def join(self, host: Program) -> None:
        assert isinstance(host, CpuProgram)
        self._pool.close()
        self._pool, self.buffer, self.has_its_hosts_tensors = host._pool, host.buffer, True

    def allocate(self) -> None:
        if not self.has_its_hosts_tensors:
            super().allocate()
        self.run = self.runner(self._library)

    def runner(self, library: MachineCode) -> Step:
        return self._pool.runner([task for own in self._tasks(library).values() for task in own])

    def steps_by_node(self) -> Mapping[Tensor, Step]:
        return {node: self._pool.runner(own) for node, own in self._tasks(self._library).items()}

    def touch(self, memory: Array) -> None:
        pages = Units(-(-len(memory) // mmap.PAGESIZE))
        self._pool.runner(
            [self._task(self._library.address("touch"), memory, pages, len(memory))]
        )()
        memory[-1] = 0  # a tensor that starts inside a page may end in one more

    def listings(self) -> dict[str, str]:
        return {"ll": str(self._module), "s": self._target.assembly(self._module)}

    def close(self) -> None:
        self._pool.close()
        super().close()

    def _tasks(self, library: MachineCode) -> dict[Tensor, list[Task]]:
        return {
            node: [
                self._task(library.address(name), self.buffer, work, op_of(node).bytes_moved(node))
                for name, work in stages.items()
            ]
            for node, stages in self.kernels.items()
        }

    def _task(self, kernel: int, memory: Array, work: Units, size_bytes: int) -> Task:
        threads = self._tuning.threads_for(size_bytes)
        return Task.split(kernel, memory.ctypes.data, work, size_bytes, threads)
