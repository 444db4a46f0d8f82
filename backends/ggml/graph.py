"""Our graph in ggml's own ops."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing

from ggbench.backends.ggml.library import InitParams, Library
from ggbench.backends.ggml.lowerings import LOWERINGS
from ggbench.backends.ggml.placing import USAGE_WEIGHTS
from ggbench.backends.lowering import lowering_of
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor, permutation


class GgmlGraph:
    """Tensors without memory, except those that are `placed` in a type of buffer."""

    def __init__(
        self,
        library: Library,
        graph: Graph,
        overwritable: Collection[Tensor] = (),
        placed: Mapping[Tensor, int] | None = None,
    ) -> None:
        self._library, self._contexts, self._buffers = library, list[int](), list[int]()
        capacity = 4 * (len(graph.inputs) + len(graph.nodes))  # views and repeats are nodes too
        self._context = self.new_context(capacity, library.graph_overhead_custom(capacity, False))
        self.tensors: dict[Tensor, int] = {}
        for tensor in graph.inputs:
            self.tensors[tensor] = made = self._input(tensor, (placed or {}).get(tensor))
            library.set_input(made)
            if tensor not in overwritable:
                library.set_output(made)  # the allocator overwrites any input that is no output
        for node in graph.nodes:
            builder, operands = lowering_of(LOWERINGS, node), [*map(self._view, node.sources)]
            self.tensors[node] = builder.call(library, self._context, node, operands)
        self.handle = library.new_graph_custom(self._context, capacity, False)
        for result in graph.results:
            library.set_output(self.tensors[result])
            library.build_forward_expand(self.handle, self.tensors[result])

    def joined(self, graphs: Sequence["GgmlGraph"]) -> int:
        """One graph of ggml's that runs these in order. They may repeat."""
        library = self._library
        count = library.graph_n_nodes(self.handle)
        capacity = 4 * count * len(graphs) + len(self.tensors) * len(set(graphs))
        context = self.new_context(0, library.graph_overhead_custom(capacity, False))
        joined: int = library.new_graph_custom(context, capacity, False)
        seen = set()
        for graph in graphs:
            # Expanding a node also notes its uses, which fusion needs. But it adds it only once.
            add = library.graph_add_node if graph in seen else library.build_forward_expand
            for number in range(count):
                add(joined, library.graph_node(graph.handle, number))
            seen.add(graph)
        return joined

    def parts(self) -> dict[Tensor, int]:
        """Make a graph of ggml's for each of our nodes, in the order in which ggml runs them."""
        library, parts, pending = self._library, {}, []
        ours = {made: node for node, made in self.tensors.items()}
        for number in range(library.graph_n_nodes(self.handle)):
            pending.append(made := library.graph_node(self.handle, number))
            if made in ours:  # the others are views and repeats that it needs
                context = self.new_context(0, library.graph_overhead_custom(len(pending), False))
                parts[ours[made]] = part = library.new_graph_custom(context, len(pending), False)
                while pending:
                    library.graph_add_node(part, pending.pop(0))
        return parts

    def close(self) -> None:
        for buffer in self._buffers:
            self._library.backend_buffer_free(buffer)
        for context in self._contexts:
            self._library.free(context)

    def new_context(self, tensors: int, more_bytes: int = 0) -> int:
        """Make a ggml context, which is freed with this graph."""
        size = tensors * self._library.tensor_overhead() + more_bytes
        self._contexts.append(self._library.init(InitParams(size, None, True)))
        return self._contexts[-1]

    def _input(self, tensor: Tensor, buffer_type: int | None) -> int:
        library, context = self._library, self.new_context(1) if buffer_type else self._context
        made: int = library.new_tensor_4d(context, library.type_code(tensor.dtype), *tensor.shape)
        if buffer_type:
            if not (buffer := library.backend_alloc_ctx_tensors_from_buft(context, buffer_type)):
                raise MemoryError("ggml could not allocate a buffer for the weights")
            self._buffers.append(buffer)
            library.backend_buffer_set_usage(buffer, USAGE_WEIGHTS)
        return made

    def _view(self, tensor: Tensor) -> int:
        stored = self.tensors[tensor.storage]
        if tensor.base is None:
            return stored
        return int(self._library.permute(self._context, stored, *permutation(tensor)))


def repacking(
    library: Library, device: int, graph: Graph, weights: Sequence[Tensor]
) -> dict[Tensor, int]:
    """Give each of `weights` the first extra buffer type that its uses accept, as llama.cpp does.

    ggml answers only for weights that lie in such a buffer already, and writing one after a no
    would crash. So the question is put to a graph of its own, whose memory is never touched.
    """
    chosen: dict[Tensor, int] = {}
    for kind in library.extra_buffer_types(device) if weights else ():
        with closing(GgmlGraph(library, graph, placed=dict.fromkeys(weights, kind))) as built:
            for each in weights:
                uses = [node for node in graph.nodes if each in node.sources]
                said = (library.backend_dev_supports_op(device, built.tensors[use]) for use in uses)
                if all(map(_suits_repacking, uses)) and all(said):
                    chosen.setdefault(each, kind)
    return chosen


def _suits_repacking(product: Tensor) -> bool:
    """Whether a product can use repacked weights.

    ggml accepts the others too, and then misreads a view, or aborts on a fourth axis.
    """
    x = product.sources[1]
    return x.is_contiguous and x.shape[3] == 1
