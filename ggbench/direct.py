"""Runs a graph once in this process, on the caller's own arrays."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Concatenate

import numpy as np
from numpy.typing import ArrayLike

from ggbench.backends.peers.layout import Layout
from ggbench.backends.protocol import Program
from ggbench.backends.registry import Entry
from ggbench.cases.expand import expand
from ggbench.listener import Listener
from ggbench.ops.dtypes import Array, Kind
from ggbench.ops.errors import InputError
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.options import Given
from ggbench.ops.tensors import Tensor
from ggbench.ops.work import Work
from ggbench.planning.placement import place
from ggbench.planning.probe import Prober
from ggbench.units import format_mib
from ggbench.worker.session import Answer, Arguments, Session


class _ProberHere(Prober):
    """Loads the backends in this process, where one of them is about to run."""

    def __init__(self) -> None:
        super().__init__(Listener())
        self.sessions: dict[Entry, Session] = {}

    def start(self, entries: Sequence[Entry]) -> None:
        """There are no workers to start."""

    def ask(
        self,
        entry: Entry,
        method: Callable[Concatenate[Session, Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        if entry not in self.sessions:
            self.sessions[entry] = Session()
            self.sessions[entry].call(Session.load, entry)
        return self.sessions[entry].call(method, *arguments, **keywords)


def run_once(graph: Graph, inputs: Mapping[Tensor, ArrayLike], given: Given) -> list[Array]:
    values, prober = {tensor: _flat_input(tensor, inputs) for tensor in graph.inputs}, _ProberHere()
    for node in graph.nodes:
        op_of(node).require_values(node, values)
    if len(cases := expand([Work.of(graph)], given)) > 1:
        raise InputError("compute takes one backend, device and thread count. Use measure to race.")
    (job,) = place(cases, prober)
    if job.refusal:
        raise InputError(f"{job.entry.name} cannot run this graph: {job.refusal}")
    plan, free_bytes = job.plan, job.on.free_bytes
    if free_bytes is not None and plan.size_bytes > free_bytes:
        raise InputError(
            f"the graph needs {format_mib(plan.size_bytes)} MiB, but {job.on.id} has "
            f"{format_mib(free_bytes)} MiB free. Choose smaller shapes."
        )
    with closing(prober.sessions[job.entry].backend.prepare(plan, job.on, job.threads)) as program:
        program.allocate()
        for tensor, flat in values.items():
            program.write(tensor, 0, flat)
        with np.errstate(all="ignore"):  # infinity and NaN are results here, not accidents
            program.run()
        program.synchronize()
        return [_copy_out(program, output) for output in plan.graph.outputs]


def _flat_input(tensor: Tensor, inputs: Mapping[Tensor, ArrayLike]) -> Array:
    if tensor.constant is not None:
        inputs = {tensor: [tensor.constant]}
    if tensor not in inputs:
        raise InputError(f"no values were given for {tensor!r}. Add it to the inputs.")
    array, wanted = np.asarray(inputs[tensor]), Layout.of(tensor).shape
    fits = (1,) * (4 - array.ndim) + array.shape == wanted
    if tensor.dtype.is_quantised:
        if array.dtype != np.uint8 or not fits:
            raise InputError(
                f"{tensor!r} needs its blocks as uint8 of shape {wanted}, not {array.dtype} of "
                f"{array.shape}. Take them from a GGUF file, gguf.quantize or ops.cast."
            )
        return np.ascontiguousarray(array).reshape(-1)
    if not fits:
        raise InputError(
            f"{tensor!r} needs an array of shape {wanted}, its axes reversed, not {array.shape}. "
            "Leading axes of one may be left out."
        )
    if array.dtype != tensor.dtype.numpy:
        if not np.can_cast(array.dtype, np.float64):
            raise InputError(f"{tensor!r} needs real numbers, not {array.dtype}. Convert them.")
        with np.errstate(all="ignore"):
            given, array = array, array.astype(tensor.dtype.numpy)
        if tensor.dtype.kind is Kind.INTEGER and (given != array).any():
            raise InputError(
                f"{tensor!r} needs whole numbers that fit {tensor.dtype}. Change them."
            )
    return np.ascontiguousarray(array).reshape(-1)


def _copy_out(program: Program, output: Tensor) -> Array:
    data, layout = program.read_bytes(output.storage, 0, output.size_bytes), Layout.of(output)
    return np.ndarray(layout.shape, layout.numpy, data, 0, layout.byte_strides).copy()
