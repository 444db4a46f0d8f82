"""Our graph in ggml's own ops."""

from ggbench.backends.ggml.library import TYPE_CODES, InitParams, Library
from ggbench.backends.ggml.lowerings import LOWERINGS
from ggbench.backends.lowering import lowering_of
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor, permutation


class GgmlGraph:
    """Tensors without memory, in a context of their own."""

    def __init__(
        self, library: Library, graph: Graph, overwritable: tuple[Tensor, ...] = ()
    ) -> None:
        self._library = library
        capacity = 4 * (len(graph.inputs) + len(graph.nodes))  # views and repeats are nodes too
        size = capacity * library.tensor_overhead() + library.graph_overhead_custom(capacity, False)
        self._context = library.init(InitParams(size, None, True))
        self.tensors: dict[Tensor, int] = {}
        for tensor in graph.inputs:
            made = library.new_tensor_4d(self._context, TYPE_CODES[tensor.dtype], *tensor.shape)
            self.tensors[tensor] = made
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

    def close(self) -> None:
        self._library.free(self._context)

    def _view(self, tensor: Tensor) -> int:
        stored = self.tensors[tensor.storage]
        if tensor.base is None:
            return stored
        return int(self._library.permute(self._context, stored, *permutation(tensor)))
