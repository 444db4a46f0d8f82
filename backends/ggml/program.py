"""One graph on one device of ggml. ggml plans a chain's memory itself."""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from ggbench.backends import system
from ggbench.backends.devices import Device
from ggbench.backends.ggml.borrowing import borrow_scratch, borrow_weights, context_of
from ggbench.backends.ggml.graph import GgmlGraph, repacking
from ggbench.backends.ggml.library import Library
from ggbench.backends.ggml.placing import USAGE_ANY, USAGE_WEIGHTS, GuardedBuffers
from ggbench.backends.host import reserve
from ggbench.backends.protocol import Card, Program, Step
from ggbench.ops.dtypes import Array
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor

_THREADPOOL_PARAMS_BYTES = 1 << 14  # far more than any release's struct


def device_memory(library: Library, device: int) -> tuple[int, int]:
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
        return device_memory(self._library, self._handle)[0]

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
