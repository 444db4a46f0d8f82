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
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.peers.torch_peer import TorchBackend
from ggbench.backends.protocol import Step, in_sequence
from ggbench.ops.declaration import Op
from ggbench.ops.definitions import binary, gates, reductions, unary
from ggbench.ops.definitions.casting import Cast
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import Kind
from ggbench.ops.fusion import fuse
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor, permutation
from ggbench.ops.tolerance import EITHER_ZERO, Tolerance

# From the node and its operands in f32, with four axes each.
Function: TypeAlias = Callable[..., torch.Tensor]
_GELU = Tolerance(ulps=8, absolute=1e-36, per_input=2**-22)


def _gelu(x: torch.Tensor) -> torch.Tensor:
    """Write the tanh form through exp, which compiles to much quicker code than torch's gelu."""
    return x * torch.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))


def _tiled(node: Tensor, x: torch.Tensor) -> torch.Tensor:
    lengths = zip(node.shape[::-1], x.shape, strict=True)
    repeats = [whole // length if length > 1 else 1 for whole, length in lengths]
    return x.repeat(repeats) if max(repeats) > 1 else x


def _elementwise(function: Function, bound: Tolerance | None = None) -> Lowering[Function]:
    return Lowering(lambda node, *operands: function(*(_tiled(node, x) for x in operands)), bound)


def _soft_max(node: Any, x: torch.Tensor, *masks: torch.Tensor) -> torch.Tensor:
    logits = x if node.op.scale == 1 else x * node.op.scale
    return torch.softmax(logits + _tiled(node, masks[0]) if masks else logits, -1)


def _rope(node: Any, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Flip each pair, since the compiler would write joined halves to a buffer and copy that."""
    op = node.op
    angles = positions.view(-1, 1, 1) * _frequencies(op, x)
    within_pair = -2 if op.mode == "neox" else -1
    cosine, sine = angles.cos(), angles.sin()
    # Stacked, as models keep them, or the compiler would compute them again for each head.
    cosines = torch.stack([cosine, cosine], within_pair).flatten(-2)
    sines = torch.stack([-sine, sine], within_pair).flatten(-2)
    head, rest = x[..., : op.n_dims], x[..., op.n_dims :]
    paired = head.unflatten(-1, (2, -1) if op.mode == "neox" else (-1, 2))
    turned = head * cosines + paired.flip(within_pair).flatten(-2) * sines
    return torch.cat([turned, rest], -1) if rest.numel() else turned


def _embedding(node: Any, t: torch.Tensor) -> torch.Tensor:
    angles = t.view(-1, 1) * _frequencies(node.op, t)
    return torch.cat([angles.cos(), angles.sin(), t.new_zeros(len(angles), node.op.dim % 2)], -1)


def _frequencies(op: Rope | TimestepEmbedding, beside: torch.Tensor) -> torch.Tensor:
    return torch.tensor(op.frequencies().tolist(), dtype=torch.float32, device=beside.device)


def _pool(node: Any, x: torch.Tensor) -> torch.Tensor:
    op = node.op
    kernel, stride, padding = (
        [getattr(op.rows, k), getattr(op.columns, k)] for k in ("kernel", "stride", "padding")
    )
    if x.is_cpu and _is_widened_first(node):
        x = x.as_strided(x.shape, x.stride())  # so the compiler stores the f32 values first
    if op.mode == "max":
        return functional.max_pool2d(x, kernel, stride, padding)
    return functional.avg_pool2d(x, kernel, stride, padding, False, not op.is_1d)


def _is_widened_first(pool: Any) -> bool:
    """On the CPU, 16-bit loads are slow if padding masks them, or if windows repeat them."""
    rows, columns = pool.op.rows, pool.op.columns
    is_repeated = rows.kernel * columns.kernel >= 2 * rows.stride * columns.stride
    is_padded = rows.padding or columns.padding
    return bool((is_padded or is_repeated) and pool.sources[0].dtype.itemsize == 2)


class _CompiledPool(Lowering[Function]):
    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        widens = not device.is_card and _is_widened_first(node)
        return super().scratch_bytes(node, device) + widens * 4 * node.sources[0].elements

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
    TimestepEmbedding: Lowering(_embedding, scratch_per_element=4),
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

    def prepare(self, plan: Plan, device: Device, threads: int) -> ArrayProgram:
        program = super().prepare(plan, device, threads)
        torch._dynamo.reset()
        torch._inductor.config.compile_threads = 1  # else a pool of processes stays behind
        widened = [] if device.is_card else _widened_inputs(plan.graph)
        traced = _traced(plan.graph, device, widened)
        compiled = torch.compile(traced, fullgraph=True, dynamic=False)
        program.custom = partial(_bind, compiled, plan, widened)
        # Compile now, so that the compiler's memory is not taken for the graph's.
        program.allocate()
        for ids in (t for t in plan.graph.inputs if t.dtype.kind is Kind.INTEGER):
            program.fill(ids, np.zeros(1, ids.dtype.numpy))
        program.run()
        program.synchronize()
        program.release()
        return program


def _widened_inputs(graph: Graph) -> list[Tensor]:
    """These go through an f32 buffer that we keep. The compiler would allocate one in each call."""
    pools = [node for node in graph.nodes if isinstance(node.op, Pool) and _is_widened_first(node)]
    return [x for x in graph.inputs if any(pool.sources[0].storage is x for pool in pools)]


def _traced(graph: Graph, device: Device, widened: list[Tensor]) -> Callable[..., None]:
    """Trace a graph into plain torch calls, with none of our own code left.

    The function takes the inputs and then the results.
    """

    def compute(*arrays: torch.Tensor) -> None:
        values = dict(zip(graph.inputs, arrays, strict=False))

        def operand(source: Tensor) -> torch.Tensor:
            x = values[source.storage]
            if source.base:
                x = x.movedim((3, 2, 1, 0), tuple(3 - axis for axis in permutation(source)))
            return x.float() if x.is_floating_point() else x

        for node in graph.nodes:
            value = lowering_of(LOWERINGS, node).build(node, *map(operand, node.sources))
            values[node] = value.expand(node.shape[::-1]).to(_dtype(node))
        for result, out in zip(graph.results, arrays[len(graph.inputs) :], strict=True):
            out.copy_(values[result])

    tensors: Sequence[Tensor] = *graph.inputs, *graph.results
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [torch.empty(t.shape[::-1], dtype=_dtype(t), device=device.id) for t in tensors]
        fakes = [x.float() if t in widened else x for t, x in zip(tensors, fakes, strict=True)]
        traced: Callable[..., None] = make_fx(compute)(*fakes)
    return traced


def _dtype(tensor: Tensor) -> Any:
    return getattr(torch, tensor.dtype.long_name)


def _bind(
    function: Callable[..., None], plan: Plan, widened: list[Tensor], array: Callable[[Layout], Any]
) -> Step:
    """Bind the function to the tensors, each with a storage of its own.

    Views of one buffer would look aliased to the compiler.
    """
    tensors = *plan.graph.inputs, *plan.graph.results
    own = {(plan.offset(t), t.shape): torch.from_dlpack(array(Layout.of(t))) for t in tensors}
    arrays, steps = [own[plan.offset(t), t.shape] for t in tensors], list[Step]()
    for position in map(tensors.index, widened):
        wide = torch.empty(arrays[position].shape)
        steps.append(partial(wide.copy_, arrays[position]))
        arrays[position] = wide
    return in_sequence([*steps, partial(function, *arrays)])
