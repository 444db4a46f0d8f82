"""`torch.compile` as a peer: the whole graph as one function, which writes into its outputs."""

import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._inductor.compile_fx  # here, so that forked workers need not import it again
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ggbench.backends.devices import Device
from ggbench.backends.lowering import Lowering, lowering_of
from ggbench.backends.peers.layout import Layout
from ggbench.backends.peers.torch_functions import (
    LOWERINGS,
    Function,
    needs_a_buffer,
    padded_shape,
    rivals_for,
    stored,
    tiled,
)
from ggbench.backends.peers.torch_peer import TorchBackend, TorchSteps
from ggbench.backends.protocol import Step, in_sequence
from ggbench.ops.declaration import Op
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.fusion import fuse
from ggbench.ops.graph import Graph
from ggbench.ops.loops import loop_nest
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor, permutation

_SHORTEST_PLAIN_ROW, _LONGEST_JOINED_ROW = 64, 4096


class _Form(NamedTuple):
    """One way to write a graph."""

    lowerings: Mapping[type[Op], Lowering[Function]] = LOWERINGS
    buffered: Sequence[Any] = ()  # pools that read a buffer which we keep
    width: int | None = None  # of the result's rows, if they are joined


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

        def compiled(form: _Form) -> Callable[[Callable[[Layout], Any]], Step]:
            traced = _traced(plan.graph, device, form)
            return partial(_bind, torch.compile(traced, fullgraph=True, dynamic=False), plan, form)

        program.custom, *program.rivals = map(compiled, _forms(plan.graph, device))
        # Compile now, so that the compiler's memory is not taken for the graph's.
        program.allocate()
        program.zero_ids()
        program.run_every_form()
        program.release()
        return program


def _forms(graph: Graph, device: Device) -> Iterator[_Form]:
    if device.is_card:
        yield _Form()
        return
    yield _Form(buffered=_buffered_pools(graph))
    if width := _joined_width(graph):
        yield _Form(width=width)
    rivals = {op: rival for node in graph.nodes for op, rival in rivals_for(node).items()}
    # An op has one function in a form, so that must suit each of its nodes.
    if rivals and all(rivals_for(node) for node in graph.nodes if type(node.op) in rivals):
        yield _Form(LOWERINGS | rivals)


def _buffered_pools(graph: Graph) -> list[Tensor]:
    """Each reads a padded f32 copy that we keep. The compiler would allocate one in every call."""
    pools = [node for node in graph.nodes if isinstance(node.op, Pool) and needs_a_buffer(node)]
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
    rows = tiled(node, x).expand(node.shape[::-1]).reshape(-1, width)
    period = _period(source, node)
    return stored(rows[:1].clone()) if period > 1 and width % period == 0 else rows


def _viewed(source: Tensor, storage: torch.Tensor) -> torch.Tensor:
    if not source.base:
        return storage
    return storage.movedim((3, 2, 1, 0), tuple(3 - axis for axis in permutation(source)))


def _traced(graph: Graph, device: Device, form: _Form) -> Callable[..., None]:
    """Trace a graph into plain torch calls, with none of our own code left.

    The function takes the buffers of the form's pools, the inputs and then the results.
    """
    lowerings, buffered, width = form

    def compute(*arrays: torch.Tensor) -> None:
        buffers = dict(zip(buffered, arrays, strict=False))
        values = dict(zip(graph.inputs, arrays[len(buffered) :], strict=False))

        def operand(node: Tensor, source: Tensor) -> torch.Tensor:
            x = _viewed(source, values[source.storage])
            x = x.float() if x.is_floating_point() else x
            if width and node.shape == graph.nodes[-1].shape:
                return _in_joined_rows(node, source, x, width)
            return tiled(node, x) if isinstance(node.op, Elementwise) else x

        for node in graph.nodes:
            sources = (operand(node, source) for source in node.sources)
            operands = [buffers[node]] if node in buffers else sources
            value = lowering_of(lowerings, node).build(node, *operands)
            is_joined = width and node.shape == graph.nodes[-1].shape
            values[node] = (value if is_joined else value.expand(node.shape[::-1])).to(_dtype(node))
        for result, out in zip(graph.results, arrays[-len(graph.results) :], strict=True):
            out.copy_(values[result])

    tensors: Sequence[Tensor] = *graph.inputs, *graph.results
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [torch.empty(padded_shape(pool)) for pool in buffered]
        fakes += [torch.empty(t.shape[::-1], dtype=_dtype(t), device=device.id) for t in tensors]
        fakes[-1] = fakes[-1].view(-1, width) if width else fakes[-1]
        traced: Callable[..., None] = make_fx(compute)(*fakes)
    return traced


def _dtype(tensor: Tensor) -> Any:
    return getattr(torch, tensor.dtype.long_name)


def _bind(
    function: Callable[..., None],
    plan: Plan,
    form: _Form,
    array: Callable[[Layout], Any],
) -> Step:
    """Bind the function to the tensors, each with a storage of its own.

    Views of one buffer would look aliased to the compiler.
    """
    _, buffered, width = form
    tensors = *plan.graph.inputs, *plan.graph.results
    places = {t: (plan.offset(t), t.shape, t.dtype) for t in tensors}
    own = {places[t]: torch.from_dlpack(array(Layout.of(t))) for t in tensors}
    arrays = {t: own[places[t]] for t in tensors}
    buffers = [torch.full(padded_shape(pool), pool.op.start) for pool in buffered]
    copies: list[Step] = []
    for pool, buffer in zip(buffered, buffers, strict=True):
        (x,), rows, columns = pool.sources, pool.op.rows, pool.op.columns
        inside = buffer.narrow(2, rows.padding, x.shape[1]).narrow(3, columns.padding, x.shape[0])
        copies.append(partial(inside.copy_, _viewed(x, arrays[x.storage])))
    *others, last = (arrays[t] for t in tensors)
    last = last.view(-1, width) if width else last
    return in_sequence([*copies, partial(function, *buffers, *others, last)])
