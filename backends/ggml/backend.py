"""One build of ggml behind the backend protocol."""

import ctypes
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ggbench.backends import nvml, system
from ggbench.backends.devices import Device
from ggbench.backends.ggml.copying import copy_renamed
from ggbench.backends.ggml.graph import GgmlGraph
from ggbench.backends.ggml.library import Library, MissingFunctionError
from ggbench.backends.ggml.locate import BUILD_TYPE, build_type, default_library
from ggbench.backends.ggml.lowerings import LOWERINGS
from ggbench.backends.ggml.program import GgmlProgram, device_memory
from ggbench.backends.host import host_device
from ggbench.backends.lowering import find
from ggbench.backends.protocol import Backend, Program, Sharing, UnavailableError
from ggbench.ops.dtypes import QUANTISED
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor

_CPU, _GPU, _INTEGRATED = 0, 1, 2  # ggml's device types; the others are accelerators
_ROWLESS_WARNING_ELEMENTS = 1 << 16
_MOST_COPIED_BYTES = 256 << 20


class GgmlBackend(Backend):
    title, lowerings, quantised = "ggml", LOWERINGS, QUANTISED

    def __init__(self, path: str | None = None) -> None:
        self._named = path is not None
        before = {*system.mapped_files()}
        self._use(Library(Path(path) if path else default_library()))
        self._files = self._library.loaded_files()
        loaded = (file for file in system.mapped_files() if file not in {*before, *self._files})
        self._needed = [file for file in loaded if ".so" in file.suffixes]

    def _use(self, library: Library) -> None:
        self._library = library
        handles = [library.backend_dev_get(n) for n in range(library.backend_dev_count())]
        # An accelerator such as BLAS may come first, but runs none of our ops.
        handles.sort(key=lambda handle: library.backend_dev_type(handle) not in (_CPU, _GPU))
        self._devices: dict[Device, int] = {self._describe(handle): handle for handle in handles}
        if not self._devices:
            raise UnavailableError(f"{library.path} has no devices. Is its libggml-cpu missing?")

    def devices(self) -> list[Device]:
        return list(self._devices)

    def versions(self) -> dict[str, str]:
        library = self._library
        features = (name for handle in self._devices.values() for name in library.features(handle))
        versions = {
            key: getattr(library, function)().decode() if hasattr(library, function) else "unknown"
            for key, function in (("ggml", "version"), ("ggml commit", "commit"))
        }
        if kind := build_type(library.path):
            versions[BUILD_TYPE] = kind
        return versions | {"ggml features": " ".join(dict.fromkeys(features))}

    def files(self) -> list[Path]:
        return [self._library.path, *(f for f in self._files if not f.samefile(self._library.path))]

    def unsupported(self, graph: Graph, device: Device) -> str | None:
        if reason := super().unsupported(graph, device):
            return reason
        limits = (limit for node in graph.nodes for limit in _limits(node, device))
        if not self._named and (reason := next(limits, None)):
            return reason
        try:
            return self._ask_the_build(graph, device)
        except MissingFunctionError as error:
            return str(error)

    def limits_to_try(self, node: Tensor, device: Device) -> list[str]:
        return _limits(node, device) if self._named else []

    def advice(self, graph: Graph, device: Device, threads: int) -> str | None:
        """Warn if ggml will leave a large tensor of one row to a single core.

        Its other threads spin meanwhile, so the CPU time does not show this.
        """
        split = (node for node in graph.nodes if not op_of(node).multiplies)
        rowless = (node.elements for node in split if node.elements == node.shape[0])
        if device.is_card or threads == 1 or max(rowless, default=0) < _ROWLESS_WARNING_ELEMENTS:
            return None
        return (
            "ggml splits work by rows, so it gives a tensor of one row to a single core. For a "
            "fair race give it rows, as --size does unless the count is a prime."
        )

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        """Include room for a copy of the weights, from which repacked ones are written at once."""
        copied = (
            t.size_bytes for t in graph.weights if t.dtype.is_quantised and not device.is_card
        )
        return super().scratch_bytes(graph, device) + max(copied, default=0)

    def sharing(self, threads: int) -> Sharing | str:
        files = self.files()
        if sys.platform != "linux" or not all(file.name.startswith("libggml") for file in files):
            return "only libraries named libggml, on Linux, can be loaded twice"
        if threads > 1 and "OPENMP" not in self.versions()["ggml features"].split():
            return "without OpenMP, each build has threads of its own"
        if sum(file.stat().st_size for file in files) > _MOST_COPIED_BYTES:
            return "a build is too large to copy for each round"
        needed = [*map(str, self._needed)]
        arguments = str(len(files)), *map(str, files), *needed
        return Sharing(repr([self.title, *needed]), f"{__name__}:CopiedGgmlBackend", arguments)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return GgmlProgram(self._library, self._handle(device), device, plan, threads)

    def _ask_the_build(self, graph: Graph, device: Device) -> str | None:
        with closing(GgmlGraph(self._library, graph)) as built:
            for node in graph.nodes:
                name, made = op_of(node).name, built.tensors[node]
                if not self._library.backend_dev_supports_op(self._handle(device), made):
                    return f"ggml has no {name} for these operands on {device.id}"
                if (count := self._library.nelements(made)) != node.elements:
                    return f"this ggml's {name} gives {count:,} results, not {node.elements:,}"
        return None

    def _handle(self, device: Device) -> int:
        return next(handle for known, handle in self._devices.items() if known.id == device.id)

    def _describe(self, handle: int) -> Device:
        library = self._library
        if library.backend_dev_type(handle) == _CPU:
            return host_device()
        name, description = (
            f(handle).decode() for f in (library.backend_dev_name, library.backend_dev_description)
        )
        if cuda := re.fullmatch(r"CUDA(\d+)", name):
            return _cuda_device(
                int(cuda[1]), description, lambda: device_memory(library, handle)[0]
            )
        free_bytes, total_bytes = device_memory(library, handle)
        if not total_bytes:
            return Device(name, description)
        # Metal calls Apple's chips cards of their own.
        integrated = library.backend_dev_type(handle) == _INTEGRATED or "Apple" in description
        return nvml.card_device(
            name,
            description,
            pci_bus_id=library.pci_bus_id(handle),
            total_bytes=total_bytes,
            cache_bytes=None,
            integrated=integrated,
            own_free_bytes=lambda: free_bytes,
        )


class CopiedGgmlBackend(GgmlBackend):
    """A build under other names, for a process that holds several."""

    def __init__(self, count: str, *paths: str) -> None:
        """`paths` are that many libraries of the build, and then the others that it needs."""
        own, needed = [*map(Path, paths[: int(count)])], paths[int(count) :]
        for path in needed:  # a copy would not find those that lie beside the original
            system.load_library(Path(path))
        with tempfile.TemporaryDirectory() as folder:
            self._use(Library(*copy_renamed(own, Path(folder))))


def _limits(node: Tensor, device: Device) -> list[str]:
    builder = find(LOWERINGS, node)
    return list(builder.limits(node, device)) if builder else []


def _cuda_device(ordinal: int, name: str, own_free_bytes: Callable[[], int]) -> Device:
    """Describe a card by asking the driver. Asking ggml would open a context on every card."""
    driver, integrated_attribute, l2_size_attribute = system.cuda_driver(), 18, 38
    card, integrated, cache_bytes = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    total_bytes, pci_bus_id = ctypes.c_size_t(), ctypes.create_string_buffer(32)
    driver.cuDeviceGet(ctypes.byref(card), ordinal)
    driver.cuDeviceGetPCIBusId(pci_bus_id, len(pci_bus_id), card)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total_bytes), card)
    driver.cuDeviceGetAttribute(ctypes.byref(integrated), integrated_attribute, card)
    driver.cuDeviceGetAttribute(ctypes.byref(cache_bytes), l2_size_attribute, card)
    return nvml.card_device(
        f"cuda:{ordinal}",
        name,
        pci_bus_id=pci_bus_id.value.decode() or None,
        total_bytes=total_bytes.value,
        cache_bytes=cache_bytes.value or None,
        integrated=bool(integrated.value),
        own_free_bytes=own_free_bytes,
    )
