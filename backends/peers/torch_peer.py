"""PyTorch as a peer, on the CPU and on cards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ggbench.backends import nvml
from ggbench.backends.devices import Device
from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.lowering import lowering_of
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.peers.torch_lowerings import LOWERINGS
from ggbench.backends.protocol import (
    POISONS,
    Backend,
    Card,
    Program,
    Step,
    in_sequence,
    time_between_events,
)
from ggbench.backends.racing import fastest
from ggbench.ops.dtypes import Array, DType, bits
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor


class TorchBackend(Backend):
    title, lowerings = "torch", LOWERINGS

    def devices(self) -> list[Device]:
        cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [host_device(), *map(_card_device, range(cards))]

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}

    def bytes_moved(self, graph: Graph) -> int:
        return graph.bytes_moved - sum(node.size_bytes // 2 for node in _narrow_results(graph))

    def prepare(self, plan: Plan, device: Device, threads: int) -> "TorchSteps":
        return TorchCardProgram(plan, device) if device.is_card else TorchProgram(plan, threads)


def _narrow_results(graph: Graph) -> dict[Tensor, DType]:
    read = {source.storage for node in graph.nodes for source in node.sources}
    final = {n: lowering_of(LOWERINGS, n).final_dtype(n) for n in graph.nodes if n not in read}
    return {node: dtype for node, dtype in final.items() if dtype is not node.dtype}


def _card_device(number: int) -> Device:
    card = torch.cuda.get_device_properties(number)
    return nvml.card_device(
        f"cuda:{number}",
        card.name,
        pci_bus_id=f"{card.pci_domain_id:04X}:{card.pci_bus_id:02X}:{card.pci_device_id:02X}.0",
        total_bytes=card.total_memory,
        cache_bytes=card.L2_cache_size,
        integrated=bool(card.is_integrated),
        own_free_bytes=lambda: int(torch.cuda.mem_get_info(number)[0]),
    )


class TorchSteps(ArrayProgram):
    """What the programs for the CPU and for a card share."""

    rivals: Sequence[Callable[[Callable[[Layout], Any]], Step]] = ()  # more forms of `custom`
    _chosen: Sequence[int] = ()  # each node's fastest form

    def bind(self, buffer: torch.Tensor) -> None:
        def array(layout: Layout) -> torch.Tensor:
            dtype = self.stored_dtype(layout.tensor)
            memory = self.span(layout.tensor, 0, layout.tensor.size_bytes)
            return memory.view(getattr(torch, dtype.long_name)).as_strided(
                layout.shape, layout.strides
            )

        graph, self._buffer = self.plan.graph, buffer
        self._narrow = {} if self.custom else _narrow_results(graph)
        if self.custom:
            self._forms = [[form(array) for form in (self.custom, *self.rivals)]]
        else:
            self._forms = [lowering_of(LOWERINGS, node).build(array, node) for node in graph.nodes]
        self._keep_chosen()

    def run_every_form(self) -> None:
        for forms in self._forms:
            in_sequence(forms)()
        self.synchronize()

    def tune(self) -> None:
        self._chosen = [fastest(forms, self.synchronize) for forms in self._forms]
        self._keep_chosen()
        if self.card:
            torch.cuda.empty_cache()  # what only the other forms needed

    def _keep_chosen(self) -> None:
        if self._chosen:
            self._forms = [[forms[n]] for forms, n in zip(self._forms, self._chosen, strict=True)]
        self.run_in_steps([forms[0] for forms in self._forms])

    def release(self) -> None:
        self._buffer, self._forms = torch.empty(0), []
        self.run_in_steps(())

    def read_bytes(self, tensor: Tensor, start: int, size: int) -> Array:
        if tensor not in self._narrow:
            data: Array = self.span(tensor, start, size).cpu().numpy()
            return data
        half = self.span(tensor, start // 2, size // 2).cpu().numpy()
        stored: Array = half.view(self._narrow[tensor].numpy)
        widened = stored.astype(np.float32)
        for poison in POISONS:  # it stays poison
            bits(widened)[bits(stored) == poison] = poison << 16 | poison
        return widened.view(np.uint8)

    def stored_dtype(self, tensor: Tensor) -> DType:
        return self._narrow.get(tensor, tensor.dtype)

    def span(self, tensor: Tensor, start: int, size: int) -> torch.Tensor:
        first = self.plan.offset(tensor) + start
        return self._buffer[first : first + size]


class TorchProgram(TorchSteps, HostProgram):
    def __init__(self, plan: Plan, threads: int) -> None:
        super().__init__(plan, threads)
        self._callers_threads = torch.get_num_threads()
        torch.set_num_threads(threads)

    def close(self) -> None:
        super().close()
        torch.set_num_threads(self._callers_threads)

    def allocate(self) -> None:
        super().allocate()
        self.bind(torch.from_numpy(self.buffer))

    def touch(self, memory: Array) -> None:
        torch.from_numpy(memory).fill_(1)

    def release(self) -> None:
        TorchSteps.release(self)
        HostProgram.release(self)


class TorchCard(Card):
    source = "cudaMemGetInfo"

    def __init__(self, device: Device) -> None:
        self._id = device.id
        torch.cuda.set_device(device.ordinal)
        self._flush_buffer = self.allocate(self.flush_bytes(device))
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
        return time_between_events(run, self._events, lambda start, stop: start.elapsed_time(stop))


class TorchCardProgram(TorchSteps):
    card: TorchCard

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.card = plan, TorchCard(device)

    def allocate(self) -> None:
        self.bind(self.card.allocate(self.plan.size_bytes))

    def record(self, calls: Sequence[Program]) -> Step | None:
        """Record the calls as a CUDA graph. The outer stream is restored even if that fails."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
                for call in calls:
                    call.run()
        except Exception:  # a kernel that waits cannot be recorded
            return None
        replay: Step = graph.replay
        return replay

    def release(self) -> None:
        super().release()
        torch.cuda.empty_cache()

    def write_bytes(self, tensor: Tensor, start: int, data: Array) -> None:
        self.span(tensor, start, len(data)).copy_(torch.from_numpy(data))

    def repeat_bytes(self, tensor: Tensor, start: int, size: int) -> None:
        self.span(tensor, start, size).copy_(self.span(tensor, 0, size))

    def synchronize(self) -> None:
        torch.cuda.synchronize()
