"""Tensors in host memory. Our kernels and the peers get the same layout and the same pages."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ggbench.backends import limits, system
from ggbench.backends.protocol import Device, Program
from ggbench.ops.dtypes import Array, bits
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
            self.touch(self.flat(tensor).view(np.uint8))

    def touch(self, memory: Array) -> None:
        """Fault in one tensor. A page lands on the socket of the thread that touches it first."""
        memory.fill(0)

    def flat(self, tensor: Tensor) -> Array:
        start = self.plan.offset(tensor)
        return self.buffer[start : start + tensor.size_bytes].view(tensor.dtype.numpy)

    def write(self, tensor: Tensor, start: int, values: Array) -> None:
        bits(self.flat(tensor))[start : start + len(values)] = bits(values)

    def fill(self, tensor: Tensor, block: Array) -> None:
        if tensor.size_bytes < _THREADED_FILL_BYTES:
            super().fill(tensor, block)
            return
        whole = tensor.elements - tensor.elements % len(block)
        rows = bits(self.flat(tensor))[:whole].reshape(-1, len(block))
        with ThreadPoolExecutor(self.threads) as threads:
            shares = np.array_split(rows, self.threads)
            list(threads.map(lambda share: np.copyto(share, bits(block)), shares))
        self.write(tensor, whole, block[: tensor.elements - whole])

    def read(self, tensor: Tensor, start: int, count: int) -> Array:
        return self.flat(tensor)[start : start + count]

    def release(self) -> None:
        self.buffer, self.run = np.empty(0, np.uint8), lambda: None
