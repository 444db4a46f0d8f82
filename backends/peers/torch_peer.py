"""PyTorch as a peer, on the CPU and on cards."""

from collections.abc import Callable

import numpy as np
import torch

from ggbench.backends import nvml
from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.peers import torch_ops
from ggbench.backends.peers.layout import Layout
from ggbench.backends.protocol import Backend, Card, Device, Program, Step, in_sequence
from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor


class TorchBackend(Backend):
    def devices(self) -> list[Device]:
        cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [host_device(), *map(_card_device, range(cards))]

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        return max(torch_ops.scratch_bytes(node, device.is_card) for node in graph.nodes)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        torch.set_num_threads(threads)
        return TorchCardProgram(plan, device) if device.is_card else TorchProgram(plan, threads)


def _card_device(number: int) -> Device:
    card = torch.cuda.get_device_properties(number)
    return nvml.card_device(
        f"cuda:{number}",
        card.name,
        f"{card.pci_domain_id:04X}:{card.pci_bus_id:02X}:{card.pci_device_id:02X}.0",
        card.total_memory,
        card.L2_cache_size,
        lambda: int(torch.cuda.mem_get_info(number)[0]),
    )


def _steps(plan: Plan, buffer: torch.Tensor) -> Step:
    def array(layout: Layout) -> torch.Tensor:
        memory = buffer[plan.offset(layout.tensor) :][: layout.tensor.size_bytes]
        flat = memory.view(getattr(torch, layout.tensor.dtype.long_name))
        return flat.as_strided(layout.shape, layout.strides)

    return in_sequence([torch_ops.torch_step(array, node) for node in plan.graph.nodes])


class TorchProgram(HostProgram):
    def allocate(self) -> None:
        super().allocate()
        self.run = _steps(self.plan, torch.from_numpy(self.buffer))

    def touch(self, memory: Array) -> None:
        torch.from_numpy(memory).fill_(1)


class TorchCard(Card):
    source = "cudaMemGetInfo"

    def __init__(self, device: Device) -> None:
        self._id = device.id
        torch.cuda.set_device(device.ordinal)
        self._flush_buffer = self.allocate(device.cache_bytes or 1)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def allocate(self, size_bytes: int) -> torch.Tensor:
        try:
            return torch.empty(size_bytes, dtype=torch.uint8, device=self._id)
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"the card refused {size_bytes >> 20:,} MiB") from error

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info()[0])

    def flush_cache(self) -> None:
        self._flush_buffer.zero_()

    def time_on_card(self, run: Callable[[], object]) -> float:
        start, stop = self._events
        start.record()
        run()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3


class TorchCardProgram(Program):
    card: TorchCard

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self.card = plan, TorchCard(device)

    def allocate(self) -> None:
        self._buffer = self.card.allocate(self._plan.size_bytes)
        self.run = _steps(self._plan, self._buffer)

    def release(self) -> None:
        self._buffer, self.run = torch.empty(0), lambda: None
        torch.cuda.empty_cache()

    def write(self, tensor: Tensor, start: int, values: Array) -> None:
        self._bytes(tensor, start, len(values)).copy_(torch.from_numpy(values.view(np.uint8)))

    def repeat(self, tensor: Tensor, start: int, count: int) -> None:
        self._bytes(tensor, start, count).copy_(self._bytes(tensor, 0, count))

    def read(self, tensor: Tensor, start: int, count: int) -> Array:
        values: Array = self._bytes(tensor, start, count).cpu().numpy()
        return values.view(tensor.dtype.numpy)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def _bytes(self, tensor: Tensor, start: int, count: int) -> torch.Tensor:
        itemsize = tensor.dtype.itemsize
        return self._buffer[self._plan.offset(tensor) + start * itemsize :][: count * itemsize]
