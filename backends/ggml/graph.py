"""Our graph in ggml's own ops, and what ggml cannot do."""

from ggbench.backends.ggml.library import TYPE_CODES, InitParams, Library
from ggbench.backends.protocol import Device
from ggbench.ops.describe import permutation
from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.embedding import TimestepEmbedding
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.pooling import Pool
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance

_POOL_MODES = {"max": 0, "avg": 1}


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
            self.tensors[node] = self._node(node)
        self.handle = library.new_graph_custom(self._context, capacity, False)
        for result in graph.results:
            library.set_output(self.tensors[result])
            library.build_forward_expand(self.handle, self.tensors[result])

    def close(self) -> None:
        self._library.free(self._context)

    def _node(self, node: Tensor) -> int:
        library, context, op = self._library, self._context, op_of(node)
        sources = [self._view(source) for source in node.sources]
        if isinstance(op, Pool):
            mode, columns, rows = _POOL_MODES[op.mode], op.columns, op.rows
            if op.is_1d:
                window = columns.kernel, columns.stride, columns.padding
                made = library.pool_1d(context, *sources, mode, *window)
            else:
                sizes = columns.kernel, rows.kernel, columns.stride, rows.stride
                made = library.pool_2d(
                    context, *sources, mode, *sizes, columns.padding, rows.padding
                )
        elif isinstance(op, TimestepEmbedding):
            made = library.timestep_embedding(context, *sources, op.dim, op.max_period)
        else:
            if node.sources[0].shape != node.shape:  # only ggml's second operand tiles
                if op.name in ("add", "mul"):
                    sources.reverse()
                else:
                    sources[0] = library.repeat(context, *sources)
            made = getattr(library, op.name)(context, *sources)
        return int(made)

    def _view(self, tensor: Tensor) -> int:
        stored = self.tensors[tensor.storage]
        if tensor.base is None:
            return stored
        return int(self._library.permute(self._context, stored, *permutation(tensor)))


def known_limit(node: Tensor, device: Device) -> str | None:
    """What `supports_op` admits but ggml then aborts on or misreads."""
    op, first, on_cpu = op_of(node), node.sources[0], not device.is_card
    if device.is_cuda and (reason := _cuda_limit(node)):
        return reason
    if isinstance(op, Pool):
        if first.dtype is DType.BF16:
            return "ggml's pools read bf16 as f16"
        return None if first.is_contiguous else "ggml's pools misread permuted inputs"
    if isinstance(op, TimestepEmbedding) and not (
        isinstance(op.max_period, int) and op.max_period < 2**31
    ):
        return "ggml's period is a 32-bit integer"
    if not isinstance(op, Elementwise):
        return None
    main, *tiles = node.sources if first.shape == node.shape else node.sources[::-1]
    if main.dtype is not node.dtype or (main is not first and tiles[0].dtype is not node.dtype):
        return "ggml's result takes the dtype of its first operand"
    if on_cpu and tiles and tiles[0].dtype not in (main.dtype, DType.F32):
        return f"ggml's CPU does not combine {main.dtype} with {tiles[0].dtype}"
    if on_cpu and main.strides[0] != 1:
        return "ggml's CPU needs the first operand's rows contiguous"
    if not tiles and op.name not in ("sqr", "sqrt", "log") and main.strides[0] != 1:
        return "ggml's unary ops need contiguous rows"
    if on_cpu and op.name in ("silu", "gelu") and main.dtype is DType.BF16:
        return f"ggml's CPU has no {op.name} of bf16"
    return None


def _cuda_limit(node: Tensor) -> str | None:
    name, (first, *others) = op_of(node).name, node.sources
    if name == "pool2d" and first.dtype is DType.F16:
        return "ggml's CUDA pools take only f32"
    if isinstance(node.op, TimestepEmbedding) and first.elements > 65535:
        return "ggml's CUDA takes at most 65,535 timesteps"
    if not isinstance(node.op, Elementwise):
        return None
    if not others and first.dtype is DType.BF16:
        return "ggml's CUDA has no unary ops of bf16"
    if not others and not first.is_contiguous:
        return "ggml's CUDA has no unary ops of a view"
    if node.dtype is DType.F32 and any(source.dtype is DType.F16 for source in node.sources):
        return "ggml's CUDA does not combine f32 with f16"
    return None


def special_values_differ(node: Tensor) -> str | None:
    if isinstance(node.op, Pool) and node.op.mode == "max":
        return "ggml's max keeps a NaN only when it comes last"
    differences = {"relu": "ggml's relu turns NaN into 0", "gelu": "ggml's gelu of -inf is 0"}
    return differences.get(op_of(node).name)


def tolerance(node: Tensor, on_cpu: bool) -> Tolerance | None:
    name = op_of(node).name
    if name == "gelu":  # on the CPU, from a table indexed by f16 and holding f16
        return Tolerance(ulps=4, absolute=2**-23, per_input=2**-9 if on_cpu else 2**-19)
    if name in ("relu", "neg", "abs"):  # the sign of a zero is not checked
        return Tolerance()
    if not on_cpu and isinstance(node.op, Elementwise) and name not in ("add", "sub", "mul", "sqr"):
        return Tolerance(ulps=32, absolute=2**-21)  # its card kernels are built with fast maths
    return None
