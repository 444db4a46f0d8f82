"""Tensors in host memory. Our kernels and the peers get the same layout and the same pages."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ggbench.backends import limits, system
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program
from ggbench.ops.dtypes import Array
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor

_THREADED_FILL_BYTES = 64 << 20


def host_device() -> Device:
    memory = limits.host_memory()
    return Device(
        id="cpu",
        name=system.processor_name(),
        total_bytes=memory.container_limit_bytes or memory.total_bytes,
        free_bytes=memory.available_bytes,
    )


def reserve(size_bytes: int) -> Array:
    """Page-aligned, untouched bytes."""
    return np.frombuffer(system.reserve_pages(size_bytes), np.uint8)


class HostProgram(Program):
    def __init__(self, plan: Plan, threads: int) -> None:
        self.plan, self.threads = plan, threads
        self.buffer: Array = np.empty(0, np.uint8)

    def allocate(self) -> None:
        self.buffer = reserve(self.plan.size_bytes)
        for tensor in self.plan.offsets:
            self.touch(self.memory(tensor))

    def touch(self, memory: Array) -> None:
        """Fault in one tensor. A page lands on the socket of the thread that touches it first."""
        memory.fill(0)

    def memory(self, tensor: Tensor) -> Array:
        return self.buffer[self.plan.offset(tensor) :][: tensor.size_bytes]

    def write_bytes(self, tensor: Tensor, start: int, data: Array) -> None:
        self.memory(tensor)[start : start + len(data)] = data

    def read_bytes(self, tensor: Tensor, start: int, size: int) -> Array:
        return self.memory(tensor)[start : start + size]

    def fill_bytes(self, tensor: Tensor, pattern: Array) -> None:
        if tensor.size_bytes < _THREADED_FILL_BYTES:
            super().fill_bytes(tensor, pattern)
            return
        whole = tensor.size_bytes - tensor.size_bytes % len(pattern)
        rows = self.memory(tensor)[:whole].reshape(-1, len(pattern))
        with ThreadPoolExecutor(self.threads) as threads:
            shares = np.array_split(rows, self.threads)
            list(threads.map(lambda share: np.copyto(share, pattern), shares))
        self.write_bytes(tensor, whole, pattern[: tensor.size_bytes - whole])

    def release(self) -> None:
        self.buffer = np.empty(0, np.uint8)
        self.run_in_steps(())
