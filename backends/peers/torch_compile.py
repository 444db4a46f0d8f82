"""`torch.compile` as a peer: the whole graph as one function, which writes into its outputs."""

import math
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
import torch._inductor.compile_fx  # here, so that forked workers need not import it again
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from ggbench.backends.devices import Device
from ggbench.backends.lowering import Lowering, lowering_of
from ggbench.backends.peers.layout import Layout
from ggbench.backends.peers.torch_peer import TorchBackend, TorchSteps
from ggbench.backends.protocol import Step, in_sequence
from ggbench.ops.declaration import Op
from ggbench.ops.definitions import binary, gates, reductions, unary
from ggbench.ops.definitions.casting import Cast
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import Array, Kind
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.fusion import fuse
from ggbench.ops.graph import Graph
from ggbench.ops.loops import loop_nest
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor, permutation
from ggbench.ops.tolerance import EITHER_ZERO, Tolerance

# From the node and its operands in f32, with four axes each.
Function: TypeAlias = Callable[..., torch.Tensor]
_SHORTEST_PLAIN_ROW, _LONGEST_JOINED_ROW = 64, 4096
_GELU = Tolerance(ulps=8, absolute=1e-36, per_input=2**-22)


def _gelu(x: torch.Tensor) -> torch.Tensor:
    """Write the tanh form through exp, which compiles to much quicker code than torch's gelu."""
    return x * torch.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))


def _tiled(node: Tensor, x: torch.Tensor) -> torch.Tensor:
    lengths = zip(node.shape[::-1], x.shape, strict=True)
    repeats = [whole // length if length > 1 else 1 for whole, length in lengths]
    return x.repeat(repeats) if max(repeats) > 1 else x


def _elementwise(function: Function, bound: Tolerance | None = None) -> Lowering[Function]:
    return Lowering(lambda node, *operands: function(*operands), bound)


def _soft_max(node: Any, x: torch.Tensor, *masks: torch.Tensor) -> torch.Tensor:
    """Give the rows one axis. With more, the compiler allocates a buffer for all of them."""
    scaled = x if node.op.scale == 1 else x * node.op.scale
    logits = scaled + _tiled(node, masks[0]) if masks else scaled
    return torch.softmax(logits.flatten(0, -2), -1).view(logits.shape)


def _stored(x: torch.Tensor) -> torch.Tensor:
    """Make the compiler store computed values, instead of computing them at each use."""
    return x.as_strided(x.shape, x.stride())


def _rope(node: Any, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Flip each pair, and join nothing. The compiler would write joined parts to a buffer."""
    op, frequencies = node.op, node.op.frequencies()
    within_pair = -2 if op.mode == "neox" else -1
    signed_frequencies = np.stack([-frequencies, frequencies], within_pair).flatten()
    angles = positions.view(-1, 1, 1) * _constant(signed_frequencies, x)
    head = x[..., : op.n_dims]
    paired = head.unflatten(-1, (2, -1) if op.mode == "neox" else (-1, 2))
    partners = paired.flip(within_pair).flatten(-2)
    turned = head * _stored(angles.cos()) + partners * _stored(angles.sin())
    return x.slice_scatter(turned, -1, 0, op.n_dims)


def _embedding(node: Any, t: torch.Tensor) -> torch.Tensor:
    """Write it as one sine, since the compiler would allocate a buffer for joined halves."""
    frequencies, phases = (_constant(each, t) for each in node.op.as_sines())
    sines = (t.view(-1, 1) * frequencies + phases).sin()
    return torch.where(frequencies > 0, sines, 0) if node.op.dim % 2 else sines


def _constant(values: Array, beside: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values.tolist(), dtype=torch.float32, device=beside.device)


def _pool(node: Any, x: torch.Tensor) -> torch.Tensor:
    op = node.op
    kernel, stride, padding = (
        [getattr(op.rows, k), getattr(op.columns, k)] for k in ("kernel", "stride", "padding")
    )
    is_padded_already = x.shape != node.sources[0].shape[::-1]  # by a buffer that we keep
    if is_padded_already:
        padding = [0, 0]
    if x.is_cpu and _needs_a_buffer(node):
        x = _stored(x)
    if op.mode == "max":
        return functional.max_pool2d(x, kernel, stride, padding)
    if not op.is_1d or not is_padded_already:
        return functional.avg_pool2d(x, kernel, stride, padding, False, not op.is_1d)
    first = torch.arange(node.shape[0], device=x.device) * stride[1] - op.columns.padding
    in_bounds = (first + kernel[1]).clamp(max=node.sources[0].shape[0]) - first.clamp(min=0)
    return functional.avg_pool2d(x, kernel, stride, divisor_override=1) / in_bounds


def _needs_a_buffer(pool: Any) -> bool:
    """On the CPU, loads are slow if padding masks them, or if windows repeat 16-bit ones."""
    rows, columns = pool.op.rows, pool.op.columns
    is_repeated = rows.kernel * columns.kernel >= 2 * rows.stride * columns.stride
    is_padded = rows.padding or columns.padding
    return bool(is_padded or (is_repeated and pool.sources[0].dtype.itemsize == 2))


def _padded_shape(pool: Any) -> list[int]:
    width, height, *planes = pool.sources[0].shape
    return [*planes[::-1], height + 2 * pool.op.rows.padding, width + 2 * pool.op.columns.padding]


class _CompiledPool(Lowering[Function]):
    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        has_buffer = not device.is_card and _needs_a_buffer(node)
        return super().scratch_bytes(node, device) + has_buffer * 4 * math.prod(_padded_shape(node))

    def refusal(self, node: Tensor, device: Device) -> str | None:
        return lowering_of(TorchBackend.lowerings, node).refusal(node, device)


LOWERINGS: dict[type[Op], Lowering[Function]] = {
    binary.Add: _elementwise(torch.add),
    binary.Sub: _elementwise(torch.sub),
    binary.Mul: _elementwise(torch.mul),
    binary.Div: _elementwise(torch.div, Tolerance(ulps=2)),
    unary.Neg: _elementwise(torch.neg, EITHER_ZERO),
    unary.Abs: _elementwise(torch.abs),
    unary.Sqr: _elementwise(torch.square),
    unary.Sqrt: _elementwise(torch.sqrt, Tolerance(ulps=2)),
    unary.Exp: _elementwise(torch.exp),
    unary.Log: _elementwise(torch.log),
    unary.Tanh: _elementwise(torch.tanh),
    unary.Relu: _elementwise(torch.relu, EITHER_ZERO),
    unary.Sigmoid: _elementwise(torch.sigmoid),
    unary.Silu: _elementwise(functional.silu),
    unary.Gelu: _elementwise(_gelu, _GELU),
    gates.Swiglu: _elementwise(lambda a, b: functional.silu(a) * b),
    gates.Geglu: _elementwise(lambda a, b: _gelu(a) * b, _GELU),
    Cast: _elementwise(lambda x: x),
    Cont: _elementwise(lambda x: x),
    reductions.RmsNorm: Lowering(lambda n, x: functional.rms_norm(x, n.shape[:1], eps=n.op.eps)),
    reductions.Norm: Lowering(lambda n, x: functional.layer_norm(x, n.shape[:1], eps=n.op.eps)),
    reductions.SoftMax: Lowering(_soft_max, scratch_per_element=4),
    reductions.SumRows: Lowering(lambda _, x: x.sum(-1, keepdim=True)),
    Rope: Lowering(_rope, scratch_per_element=8),
    GetRows: Lowering(lambda _, table, ids: functional.embedding(ids[0, 0, 0], table[0, 0])),
    Pool: _CompiledPool(_pool, Tolerance(ulps=1), scratch_per_element=12),
    TimestepEmbedding: Lowering(_embedding),
}


class TorchCompileBackend(TorchBackend):
    title, lowerings = "torch-compile", LOWERINGS  # type: ignore[assignment]

    def unsupported(self, graph: Graph, device: Device) -> str | None:
        compilers = os.environ.get("CXX", "g++"), "clang++", "cl"
        if not device.is_card and not any(map(shutil.which, compilers)):
            return "torch.compile needs a C++ compiler. Install one, or name it in CXX"
        return super().unsupported(graph, device)

    def special_values_differ(self, graph: Graph, device: Device) -> str | None:
        return "torch.compile rewrites formulas, and need not keep their special values"

    def bytes_moved(self, graph: Graph) -> int:
        """Count the bytes as if the compiler fuses everything, which it tries to do."""
        return fuse(graph).bytes_moved

    def prepare(self, plan: Plan, device: Device, threads: int) -> TorchSteps:
        program = super().prepare(plan, device, threads)
        torch._dynamo.reset()
        torch._inductor.config.compile_threads = 1  # else a pool of processes stays behind
        buffered = [] if device.is_card else _buffered_pools(plan.graph)

        def form(width: int | None) -> Callable[[Callable[[Layout], Any]], Step]:
            traced = _traced(plan.graph, device, buffered, width)
            compiled = torch.compile(traced, fullgraph=True, dynamic=False)
            return partial(_bind, compiled, plan, buffered, width)

        program.custom = form(None)
        if not device.is_card and (width := _joined_width(plan.graph)):
            program.rivals = [form(width)]
        # Compile now, so that the compiler's memory is not taken for the graph's.
        program.allocate()
        for ids in (t for t in plan.graph.inputs if t.dtype.kind is Kind.INTEGER):
            program.fill(ids, np.zeros(1, ids.dtype.numpy))
        program.run_every_form()
        program.release()
        return program


def _buffered_pools(graph: Graph) -> list[Tensor]:
    """Each reads a padded f32 copy that we keep. The compiler would allocate one in every call."""
    pools = [node for node in graph.nodes if isinstance(node.op, Pool) and _needs_a_buffer(node)]
    return [pool for pool in pools if pool.sources[0].storage in graph.inputs]


def _joined_width(graph: Graph) -> int | None:
    """Choose a length for the result's rows, if a broadcast keeps its own rows short.

    The compiler vectorises within a row. Each joined row holds whole periods of the small inputs.
    """
    result = graph.nodes[-1]
    is_elementwise = all(isinstance(node.op, Elementwise) for node in graph.nodes)
    has_views = any(source.base for node in graph.nodes for source in node.sources)
    if has_views or not is_elementwise or [*graph.results] != [result]:
        return None
    if all(t.shape == result.shape or t.elements == 1 for t in graph.inputs):
        return None
    if min(loop_nest(node)[0].length for node in graph.nodes) >= _SHORTEST_PLAIN_ROW:
        return None
    periods = (_period(each, result) for each in graph.inputs)
    period = max((n for n in periods if n <= _LONGEST_JOINED_ROW), default=1)
    widths = range(period, _LONGEST_JOINED_ROW + 1, period)
    return max(width for width in widths if result.elements % width == 0)


def _period(operand: Tensor, result: Tensor) -> int:
    """Count the result's elements after which a broadcast operand starts again."""
    axes = max((axis + 1 for axis in range(4) if operand.shape[axis] > 1), default=0)
    return math.prod(result.shape[:axes])


def _in_joined_rows(node: Tensor, source: Tensor, x: torch.Tensor, width: int) -> torch.Tensor:
    """Give an operand rows of `width`. If they are all alike, one is stored and broadcast."""
    if x.dim() == 2:
        return x
    rows = _tiled(node, x).expand(node.shape[::-1]).reshape(-1, width)
    period = _period(source, node)
    return _stored(rows[:1].clone()) if period > 1 and width % period == 0 else rows


def _viewed(source: Tensor, storage: torch.Tensor) -> torch.Tensor:
    if not source.base:
        return storage
    return storage.movedim((3, 2, 1, 0), tuple(3 - axis for axis in permutation(source)))


def _traced(
    graph: Graph, device: Device, buffered: list[Tensor], width: int | None
) -> Callable[..., None]:
    """Trace a graph into plain torch calls, with none of our own code left.

    The function takes the buffers of those pools, the inputs and then the results. With a `width`,
    the result has rows of that length.
    """

    def compute(*arrays: torch.Tensor) -> None:
        buffers = dict(zip(buffered, arrays, strict=False))
        values = dict(zip(graph.inputs, arrays[len(buffered) :], strict=False))

        def operand(node: Tensor, source: Tensor) -> torch.Tensor:
            x = _viewed(source, values[source.storage])
            x = x.float() if x.is_floating_point() else x
            if width and node.shape == graph.nodes[-1].shape:
                return _in_joined_rows(node, source, x, width)
            return _tiled(node, x) if isinstance(node.op, Elementwise) else x

        for node in graph.nodes:
            sources = (operand(node, source) for source in node.sources)
            operands = [buffers[node]] if node in buffers else sources
            value = lowering_of(LOWERINGS, node).build(node, *operands)
            is_joined = width and node.shape == graph.nodes[-1].shape
            values[node] = (value if is_joined else value.expand(node.shape[::-1])).to(_dtype(node))
        for result, out in zip(graph.results, arrays[-len(graph.results) :], strict=True):
            out.copy_(values[result])

    tensors: Sequence[Tensor] = *graph.inputs, *graph.results
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [torch.empty(_padded_shape(pool)) for pool in buffered]
        fakes += [torch.empty(t.shape[::-1], dtype=_dtype(t), device=device.id) for t in tensors]
        fakes[-1] = fakes[-1].view(-1, width) if width else fakes[-1]
        traced: Callable[..., None] = make_fx(compute)(*fakes)
    return traced


def _dtype(tensor: Tensor) -> Any:
    return getattr(torch, tensor.dtype.long_name)


def _bind(
    function: Callable[..., None],
    plan: Plan,
    buffered: list[Any],
    width: int | None,
    array: Callable[[Layout], Any],
) -> Step:
    """Bind the function to the tensors, each with a storage of its own.

    Views of one buffer would look aliased to the compiler.
    """
    tensors = *plan.graph.inputs, *plan.graph.results
    own = {(plan.offset(t), t.shape): torch.from_dlpack(array(Layout.of(t))) for t in tensors}
    arrays = {t: own[plan.offset(t), t.shape] for t in tensors}
    buffers = [torch.full(_padded_shape(pool), pool.op.start) for pool in buffered]
    copies: list[Step] = []
    for pool, buffer in zip(buffered, buffers, strict=True):
        (x,), rows, columns = pool.sources, pool.op.rows, pool.op.columns
        inside = buffer.narrow(2, rows.padding, x.shape[1]).narrow(3, columns.padding, x.shape[0])
        copies.append(partial(inside.copy_, _viewed(x, arrays[x.storage])))
    *others, last = (arrays[t] for t in tensors)
    last = last.view(-1, width) if width else last
    return in_sequence([*copies, partial(function, *buffers, *others, last)])
