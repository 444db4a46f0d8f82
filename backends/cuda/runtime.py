"""Cards, their memory and their clock, through CuPy. Shared by our kernels and the CuPy peer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ggbench.backends import nvml
from ggbench.backends.devices import Device
from ggbench.backends.protocol import (
    Backend,
    Card,
    Program,
    Step,
    UnavailableError,
    time_between_events,
)
from ggbench.backends.registry import install_command
from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor

_OUT_OF_MEMORY, _DRIVER_TOO_OLD, _NO_DEVICE = 2, 35, 100
# This one runs on every driver from CUDA 12 on, and on cards that CUDA 13 dropped.
_INSTALL = install_command("cuda12")
_TOO_OLD = f"the card is too old for this CUDA's compiler. {_INSTALL}"


@functools.cache
def load_cupy() -> Any:
    """CuPy, known to have a card; else an error that says which part is missing."""
    try:
        import cupy
    except ImportError as error:
        missing = "is not installed" if error.name == "cupy" else f"does not load ({error})"
        if nvml.card_count():
            raise UnavailableError(f"there is a card, but CuPy {missing}. {_INSTALL}") from error
        lack = "card" if nvml.driver_version() else "driver"
        raise UnavailableError(f"no NVIDIA {lack} was found, and CuPy {missing}.") from error
    runtime = cupy.cuda.runtime
    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise UnavailableError(_explain(error, runtime.driverGetVersion())) from error
    try:
        cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        raise UnavailableError(f"CuPy cannot find the NVRTC compiler. {_INSTALL}") from error
    if not any(architectures(cupy, number)[1] for number in range(runtime.getDeviceCount())):
        raise UnavailableError(_TOO_OLD)
    return cupy


def architectures(cupy: Any, ordinal: int) -> tuple[int, int | None]:
    """A card's own, such as 86, and the newest up to that one which NVRTC knows."""
    # Device.compute_capability would make contexts.
    properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
    own = 10 * properties["major"] + properties["minor"]
    return own, max((n for n in cupy.cuda.nvrtc.getSupportedArchs() if n <= own), default=None)


@contextmanager
def using(ordinal: int) -> Iterator[None]:
    """Make a card current for the block.

    Choosing a card makes a context on it, so go back only to one that the caller was using.
    """
    cuda = load_cupy().cuda
    callers = cuda.runtime.getDevice() if cuda.driver.ctxGetCurrent() else None
    cuda.runtime.setDevice(ordinal)
    try:
        yield
    finally:
        if callers is not None:
            cuda.runtime.setDevice(callers)


def _explain(error: Any, driver: int) -> str:
    if error.status == _NO_DEVICE:
        return "the NVIDIA driver sees no card. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    if error.status != _DRIVER_TOO_OLD:
        return f"CUDA does not start ({error}). Check nvidia-smi."
    if driver == 0:
        return "no NVIDIA driver was found. Install one if you have a card."
    return (
        f"the NVIDIA driver supports CUDA {_dotted(driver)}, too old for this CuPy. "
        "Update the driver, or install the extra for that CUDA version."
    )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class CupyBasedBackend(Backend):
    def devices(self) -> list[Device]:
        return [self._device(number) for number in range(load_cupy().cuda.runtime.getDeviceCount())]

    def versions(self) -> dict[str, str]:
        cupy = load_cupy()
        return {
            "cupy": cupy.__version__,
            "nvrtc": ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
            "cuda": _dotted(cupy.cuda.runtime.driverGetVersion()),
            "driver": nvml.driver_version() or "unknown",
        }

    def unsupported(self, graph: Graph, device: Device) -> str | None:
        _, known = architectures(load_cupy(), device.ordinal)
        return super().unsupported(graph, device) if known else _TOO_OLD

    def _device(self, number: int) -> Device:
        runtime = load_cupy().cuda.runtime
        properties = runtime.getDeviceProperties(number)

        def own_free_bytes() -> int | None:
            with suppress(runtime.CUDARuntimeError), using(number):  # no room for a context
                return int(runtime.memGetInfo()[0])
            return None

        device = nvml.card_device(
            f"cuda:{number}",
            properties["name"].decode(),
            pci_bus_id=runtime.deviceGetPCIBusId(number),
            total_bytes=properties["totalGlobalMem"],
            cache_bytes=properties["l2CacheSize"],
            integrated=bool(properties["integrated"]),
            own_free_bytes=own_free_bytes,
        )
        _, known = architectures(load_cupy(), number)
        return replace(device, multiprocessors=properties["multiProcessorCount"], capability=known)


class CupyCard(Card):
    source = "cudaMemGetInfo"

    def __init__(self, device: Device) -> None:
        self.cuda = load_cupy().cuda
        self.runtime = self.cuda.runtime
        self._flush_bytes = self.flush_bytes(device)
        self._flush_buffer = self.allocate(self._flush_bytes)
        self._events = self.cuda.Event(), self.cuda.Event()

    def allocate(self, size_bytes: int) -> Any:
        """Allocate without CuPy's pool, which would keep freed blocks and hide later changes."""
        try:
            return self.cuda.Memory(size_bytes)
        except self.runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(f"the card refused {size_bytes >> 20:,} MiB") from error
            raise

    def free_bytes(self) -> int:
        return int(self.runtime.memGetInfo()[0])

    def flush_cache(self) -> None:
        self.runtime.memsetAsync(self._flush_buffer.ptr, 0, self._flush_bytes, 0)

    def time_on_card(self, run: Callable[[], object]) -> float:
        return time_between_events(run, self._events, self.cuda.get_elapsed_time)


class CupyBasedProgram(Program):
    card: CupyCard
    extra_bytes = 0  # after the tensors

    def __init__(self, plan: Plan, device: Device) -> None:
        self._on_card = ExitStack()
        self._on_card.enter_context(using(device.ordinal))
        self.plan, self.card = plan, CupyCard(device)
        self.memory: Any = None
        self._runtime = self.card.runtime

    def allocate(self) -> None:
        self.memory = self.card.allocate(self.plan.size_bytes + self.extra_bytes)

    def record(self, calls: Sequence[Program]) -> Step | None:
        """Record the calls as a CUDA graph, or give None if they cannot be recorded.

        The stream blocks, so work on the default one ends the recording.
        """
        try:
            with self.card.cuda.Stream() as stream:
                stream.begin_capture()
                try:
                    for call in calls:
                        call.run()
                finally:
                    graph = stream.end_capture()
        except Exception:  # cuBLAS cannot be recorded in CuPy, nor can a kernel that waits
            return None
        return functools.partial(graph.launch, stream)

    def release(self) -> None:
        self.memory = None
        self.run_in_steps(())  # their arguments may hold on to the memory

    def close(self) -> None:
        super().close()
        self._on_card.close()

    def address(self, tensor: Tensor) -> int:
        return int(self.memory.ptr) + self.plan.offset(tensor)

    def write_bytes(self, tensor: Tensor, start: int, data: Array) -> None:
        kind = self._runtime.memcpyHostToDevice
        self._runtime.memcpy(self.address(tensor) + start, data.ctypes.data, len(data), kind)

    def read_bytes(self, tensor: Tensor, start: int, size: int) -> Array:
        data, kind = np.empty(size, np.uint8), self._runtime.memcpyDeviceToHost
        self._runtime.memcpy(data.ctypes.data, self.address(tensor) + start, size, kind)
        return data

    def repeat_bytes(self, tensor: Tensor, start: int, size: int) -> None:
        address, kind = self.address(tensor), self._runtime.memcpyDeviceToDevice
        self._runtime.memcpy(address + start, address, size, kind)

    def synchronize(self) -> None:
        self._runtime.deviceSynchronize()
