"""The fastest of our own copies and the driver's: the yardstick for `--ceiling` on a card."""

import math

from ggbench.backends.cuda.backend import CudaBackend, CudaProgram
from ggbench.backends.cuda.source import BLOCK_THREADS, KernelSource, kernel, unrolled
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program, Step
from ggbench.backends.racing import FastestForm
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor

_PACKS, _LANES = 4, 4


class CudaCopyBackend(CudaBackend):
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return _CudaCopyProgram(plan, device)


class _CudaCopyProgram(CudaProgram, FastestForm):
    def __init__(self, plan: Plan, device: Device) -> None:
        (self._node,) = plan.graph.nodes
        self._other_copies = [four_pack_copy(self._node)] if isinstance(self._node.op, Cont) else []
        super().__init__(plan, device, self._other_copies)

    def forms(self) -> dict[str, Step]:
        node, (usual,), runtime = self._node, self.steps, self.card.runtime
        if not self._other_copies:
            work = "read" if op_of(node).mostly_reads else op_of(node).name
            return {f"{work} kernel": usual}
        addresses = self.address(node), self.address(node.sources[0])
        current_stream = self.card.cuda.get_current_stream

        def copy() -> None:
            kind = runtime.memcpyDeviceToDevice
            runtime.memcpyAsync(*addresses, node.size_bytes, kind, current_stream().ptr)

        four_packs = self._launch(node, *self._other_copies)
        return {"copy kernel": usual, "four packs a thread": four_packs, "cudaMemcpy": copy}


def four_pack_copy(node: Tensor) -> KernelSource:
    """Copy f32 with four loads under way in each thread. An H100 gains by that below 64 MiB."""
    packs, rest = divmod(node.elements, _LANES)
    find_pack = [
        f"const index stretch = (index)blockIdx.x * {_PACKS} + turn;",
        f"const index pack = stretch * {BLOCK_THREADS} + threadIdx.x;",
        f"if (pack >= {packs}) break;",
    ]
    body = [
        f"Pack<u32, {_LANES}> held[{_PACKS}];",
        *unrolled("turn", _PACKS, [*find_pack, f"held[turn].load(in0 + pack * {_LANES});"]),
        *unrolled("turn", _PACKS, [*find_pack, f"held[turn].store(out + pack * {_LANES});"]),
    ]
    if rest:
        place = f"{packs * _LANES} + threadIdx.x"
        body.append(f"if (blockIdx.x == 0 && threadIdx.x < {rest}) out[{place}] = in0[{place}];")
    blocks = max(1, math.ceil(packs / (_PACKS * BLOCK_THREADS)))
    return kernel("four_pack_copy", node, (blocks,), body)
