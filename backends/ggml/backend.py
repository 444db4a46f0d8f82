"""One build of ggml behind the backend protocol. ggml plans a chain's memory itself."""

import ctypes
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from ggbench.backends import nvml, system
from ggbench.backends.devices import Device
from ggbench.backends.ggml.borrowing import borrow_scratch, borrow_weights, context_of
from ggbench.backends.ggml.copying import copy_renamed
from ggbench.backends.ggml.graph import GgmlGraph, repacking
from ggbench.backends.ggml.library import Library, MissingFunctionError
from ggbench.backends.ggml.locate import BUILD_TYPE, build_type, default_library
from ggbench.backends.ggml.lowerings import LOWERINGS
from ggbench.backends.ggml.placing import USAGE_ANY, USAGE_WEIGHTS, GuardedBuffers
from ggbench.backends.host import host_device, reserve
from ggbench.backends.lowering import find
from ggbench.backends.protocol import Backend, Card, Program, Sharing, Step, UnavailableError
from ggbench.ops.dtypes import QUANTISED, Array
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor

_CPU, _GPU, _INTEGRATED = 0, 1, 2  # ggml's device types; the others are accelerators
_ROWLESS_WARNING_ELEMENTS = 1 << 16
_THREADPOOL_PARAMS_BYTES = 1 << 14  # far more than any release's struct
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
            return _cuda_device(int(cuda[1]), description, lambda: _memory(library, handle)[0])
        free_bytes, total_bytes = _memory(library, handle)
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


def _memory(library: Library, device: int) -> tuple[int, int]:
    free_bytes, total_bytes = ctypes.c_size_t(), ctypes.c_size_t()
    library.backend_dev_memory(device, ctypes.byref(free_bytes), ctypes.byref(total_bytes))
    return free_bytes.value, total_bytes.value


class GgmlCard(Card):
    source = "ggml_backend_dev_memory"
    has_events = False  # ggml's carry no time

    def __init__(self, library: Library, handle: int, device: Device) -> None:
        self._library, self._handle, self._device = library, handle, device
        self._flush_buffer: int | None = None

    def free_bytes(self) -> int:
        return _memory(self._library, self._handle)[0]

    def flush_cache(self) -> None:
        library = self._library
        if not self._flush_buffer:
            kind, size = (
                library.backend_dev_buffer_type(self._handle),
                self.flush_bytes(self._device),
            )
            self._flush_buffer = library.backend_buft_alloc_buffer(kind, size)
        if not self._flush_buffer:
            raise MemoryError("ggml could not allocate the buffer that flushes the cache")
        library.backend_buffer_clear(self._flush_buffer, 0)

    def close(self) -> None:
        if self._flush_buffer:
            self._library.backend_buffer_free(self._flush_buffer)


class GgmlProgram(Program):
    card: GgmlCard | None
    _buffers: GuardedBuffers
    repacked: dict[Tensor, int]  # with the type of its buffer

    def __init__(
        self, library: Library, handle: int, device: Device, plan: Plan, threads: int
    ) -> None:
        self._library, self.plan, self._on_host = library, plan, device.id == "cpu"
        self._backend = library.backend_dev_init(handle, None)
        self._free_pool = _attach_threads(library, handle, self._backend, threads)
        self._context = context_of(self._backend, handle, threads) if self._on_host else None
        self._lender: GgmlProgram | None = None
        self.card = GgmlCard(library, handle, device) if device.is_card else None
        self._memory = ExitStack()
        self.repacked = repacking(library, handle, plan.graph, plan.repackable)
        self._kind = library.backend_get_default_buffer_type(self._backend)
        kinds = (self.repacked.get(weights, self._kind) for weights in plan.graph.weights)
        names = dict.fromkeys(library.backend_buft_name(kind).decode() for kind in kinds)
        self.weights_buffer = " and ".join(names) or None

    @property
    def guards(self) -> Mapping[Tensor, Tensor]:
        return self._buffers.guards

    @property
    def guard_bytes(self) -> int:
        return self._buffers.guard_bytes

    @property
    def overwritten(self) -> Collection[Tensor]:
        """The inputs that a run destroys. In place, ggml's allocator may take any of a chain's."""
        if self.plan.overwritten and self._is_a_chain:
            return [each for each in self.plan.graph.inputs if each not in self.plan.graph.weights]
        return self.plan.overwritten

    @property
    def _is_a_chain(self) -> bool:
        return any(source.storage.op for node in self.plan.graph.nodes for source in node.sources)

    def join(self, host: Program) -> None:
        assert isinstance(host, GgmlProgram)
        self._lender = host

    def tune(self) -> None:
        """Borrow what the builds allocate themselves, which they do as they first run."""
        if (lender := self._lender) is None:
            return
        self.run()
        lender.run()
        if self._context and lender._context:
            self._memory.callback(borrow_scratch(self._context, lender._context))
        pairs = zip(self.plan.graph.inputs, lender.plan.graph.inputs, strict=True)
        borrowed = [self._borrow(a, lender, b) for a, b in pairs if a in self.repacked]
        has_the_rest = self._buffers.extents == lender._buffers.extents and not self._is_a_chain
        self.has_its_hosts_tensors = has_the_rest and all(borrowed)

    def _borrow(self, ours: Tensor, lender: "GgmlProgram", theirs: Tensor) -> bool:
        if theirs not in lender.repacked:
            return False
        (own, size_bytes), (lent, lent_bytes) = self._extent(ours), lender._extent(theirs)
        return size_bytes == lent_bytes and borrow_weights(self._made(ours), own, lent, size_bytes)

    def _extent(self, weights: Tensor) -> tuple[int, int]:
        library, made = self._library, self._made(weights)
        return library.get_data(made), library.backend_buft_get_alloc_size(
            self.repacked[weights], made
        )

    def allocate(self) -> None:
        library, self._memory = self._library, ExitStack()
        self._graph = graph = GgmlGraph(library, self.plan.graph, self.overwritten, self.repacked)
        self._memory.callback(graph.close)
        placed = self._place_with_guards()
        allocator = library.gallocr_new(self._kind)
        self._memory.callback(library.gallocr_free, allocator)
        if not library.gallocr_alloc_graph(allocator, graph.handle):
            raise MemoryError("ggml could not allocate its buffer")
        if self._on_host:  # the same pages as ours
            starts = {t: library.get_data(m) for t, m in graph.tensors.items() if t not in placed}
            for weights in self.repacked:
                system.advise_huge_pages(starts.pop(weights), weights.size_bytes)
            if starts:
                size_bytes = library.gallocr_get_buffer_size(allocator, 0)
                system.advise_huge_pages(min(starts.values()), size_bytes)
        self.run = self._runner(graph.handle)

    def _place_with_guards(self) -> Collection[Tensor]:
        """Place the tensors between guards, except those that a chain computes.

        ggml's allocator places those, because the memory that it saves must show.
        """
        library, plan, made = self._library, self.plan, self._graph.tensors
        if self._is_a_chain:
            own = [each for each in plan.graph.inputs if each not in self.overwritten]
        else:
            own = [*plan.graph.inputs, *plan.graph.nodes]
        in_place = {
            node: donor
            for node in own
            for donor in plan.overwritten
            if node.op and plan.overwrites(node, donor)
        }
        apart = [each for each in own if each not in in_place and each not in self.repacked]
        context = self._graph.new_context(2 * len(own))
        padding_bytes = plan.guard_bytes if self.card else 0
        borrowed = self._lender._buffers.extents if self._lender else []
        self._buffers = GuardedBuffers(library, context, self._kind, padding_bytes, borrowed)
        self._memory.callback(self._buffers.close)
        weights = plan.graph.weights
        self._buffers.place({t: made[t] for t in apart if t in weights}, USAGE_WEIGHTS)
        self._buffers.place({t: made[t] for t in apart if t not in weights}, USAGE_ANY)
        for node, donor in in_place.items():
            self._buffers.place_over(made[node], made[donor])
        return {*apart, *in_place}

    def record(self, calls: Sequence[Program]) -> Step:
        """Join all the calls in one graph, as llama.cpp does for a whole token."""
        graphs = [call._graph for call in calls if isinstance(call, GgmlProgram)]
        return self._runner(self._graph.joined(graphs))

    def steps_by_node(self) -> Mapping[Tensor, Step]:
        return {node: self._runner(part) for node, part in self._graph.parts().items()}

    def _runner(self, graph: int) -> Step:
        """Make a step that computes the graph. A failed run leaves poison for the verifier."""
        library = self._library
        compute = (
            library.backend_graph_compute_async if self.card else library.backend_graph_compute
        )
        return partial(compute, self._backend, graph)

    def synchronize(self) -> None:
        if self.card:
            self._library.backend_synchronize(self._backend)

    def write_bytes(self, tensor: Tensor, start: int, data: Array) -> None:
        self._library.backend_tensor_set(self._made(tensor), data.ctypes.data, start, len(data))

    def read_bytes(self, tensor: Tensor, start: int, size: int) -> Array:
        if self._on_host:
            address = self._library.get_data(self._made(tensor)) + start
            return np.asarray((ctypes.c_uint8 * size).from_address(address))
        data = np.empty(size, np.uint8)
        self._library.backend_tensor_get(self._made(tensor), data.ctypes.data, start, size)
        return data

    def fill_bytes(self, tensor: Tensor, pattern: Array) -> None:
        if tensor in self.repacked:
            repeats = -(-tensor.size_bytes // len(pattern))
            whole = reserve(repeats * len(pattern))
            whole.reshape(repeats, -1)[:] = pattern
            pattern = whole
        for start in range(0, tensor.size_bytes, len(pattern)):
            self.write_bytes(tensor, start, pattern[: tensor.size_bytes - start])

    def release(self) -> None:
        self.synchronize()
        self._memory.close()

    def close(self) -> None:
        self.release()
        if self.card:
            self.card.close()
        self._library.backend_free(self._backend)
        self._free_pool()

    def _made(self, tensor: Tensor) -> int:
        return self._graph.tensors.get(tensor) or self._buffers.made[tensor]


def _attach_threads(library: Library, device: int, backend: int, threads: int) -> Step:
    """Give the backend a thread pool, as llama.cpp does, and return the step that frees it.

    Without a pool, a build that lacks OpenMP starts threads in every call.
    """
    pointer = ctypes.c_void_p
    if set_threads := library.optional(
        device, "backend_set_n_threads", None, pointer, ctypes.c_int
    ):
        set_threads(backend, threads)
    new = library.optional(device, "threadpool_new", pointer, pointer)
    free = library.optional(device, "threadpool_free", None, pointer)
    attach = library.optional(device, "backend_cpu_set_threadpool", None, pointer, pointer)
    if not (new and free and attach):
        return lambda: None
    parameters = ctypes.create_string_buffer(_THREADPOOL_PARAMS_BYTES)
    library.threadpool_params_init(parameters, threads)
    pool = new(parameters)
    attach(backend, pool)
    return partial(free, pool)
