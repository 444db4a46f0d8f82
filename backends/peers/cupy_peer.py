"""CuPy's stock ufuncs as a peer."""

import importlib
import os
from typing import Any

from ggbench.backends.cuda.runtime import (
    CupyBasedBackend,
    CupyBasedProgram,
    architectures,
    load_cupy,
)
from ggbench.backends.devices import Device
from ggbench.backends.peers import ufuncs
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.protocol import Program
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan


class CupyBackend(CupyBasedBackend, ufuncs.UfuncBackend):
    title = "CuPy"

    def unsupported(self, graph: Graph, device: Device) -> str | None:
        own, known = architectures(load_cupy(), device.ordinal)
        if known and own // 10 > known // 10 and os.environ.get("CUPY_COMPILE_WITH_PTX") != "1":
            return (
                "the card is newer than this CUDA's compiler, so CuPy's own kernels would not "
                "load. Upgrade NVRTC, or set CUPY_COMPILE_WITH_PTX=1."
            )
        if reason := super().unsupported(graph, device):
            return reason
        if any(op_of(node).multiplies for node in graph.nodes) and not _has_cublas():
            major = load_cupy().cuda.runtime.runtimeGetVersion() // 1000
            return (
                f'CuPy multiplies with cuBLAS. Run: pip install "cuda-toolkit[cublas]=={major}.*"'
            )
        return None

    def special_values_differ(self, graph: Graph, device: Device) -> str | None:
        return "CuPy compiles its kernels to flush subnormals to zero"

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return CupyProgram(plan, device)


def _has_cublas() -> bool:
    """Whether cuBLAS is there. Our extras omit it: it is several times the size of all the rest."""
    try:
        importlib.import_module("cupy_backends.cuda.libs.cublas")
    except ImportError:
        return False
    return True


class CupyProgram(CupyBasedProgram, ArrayProgram):
    def __init__(self, plan: Plan, device: Device) -> None:
        super().__init__(plan, device)
        self._callers_allocator = self.card.cuda.get_allocator()

    def allocate(self) -> None:
        super().allocate()
        cupy = load_cupy()
        # Temporaries get a pool, as CuPy's users have. It is new, so the meter sees them.
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
        arrays: dict[object, Any] = {}

        def array(layout: Layout) -> Any:
            # In place, CuPy copies an operand first unless it is the very object of the output.
            dtype, offset = layout.tensor.dtype, self.plan.offset(layout.tensor)
            pointer = cupy.cuda.MemoryPointer(self.memory, offset)
            made = cupy.ndarray(layout.shape, layout.numpy, pointer, layout.byte_strides)
            return arrays.setdefault((offset, dtype, layout.shape, layout.strides), made)

        graph = self.plan.graph
        self.run_in_steps(
            [self.custom(array)] if self.custom else ufuncs.stock_steps(cupy, array, graph)
        )

    def release(self) -> None:
        super().release()
        self.card.cuda.set_allocator(self._callers_allocator)
