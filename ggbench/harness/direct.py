"""Runs a graph once in this process, on the caller's own arrays."""

from collections.abc import Mapping
from contextlib import closing, suppress

import numpy as np
from numpy.typing import ArrayLike

from ggbench.backends import limits, registry
from ggbench.backends.protocol import (
    Backend,
    Device,
    Program,
    UnavailableError,
    best_device,
    find_device,
)
from ggbench.backends.registry import Entry
from ggbench.harness.experiment import MAX_THREADS, require_between
from ggbench.harness.job import make_plan
from ggbench.ops.dtypes import Array
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor
from ggbench.units import format_mib


def run_once(
    graph: Graph,
    inputs: Mapping[Tensor, ArrayLike],
    backend_name: str,
    device_id: str | None,
    threads: int | None,
) -> list[Array]:
    if threads is not None:
        require_between("threads", threads, 1, MAX_THREADS)
    values = {tensor: _flat_input(tensor, inputs) for tensor in graph.inputs}
    entry, backend, device = _choose(registry.find_backend(backend_name), device_id, threads)
    if reason := backend.unsupported(graph, device):
        raise InputError(f"{backend_name} cannot run this graph: {reason}. Try backend='cpu'.")
    plan = make_plan(graph, entry.fuses, inplace=False)
    if device.free_bytes is not None and plan.size_bytes > device.free_bytes:
        raise InputError(
            f"the graph needs {format_mib(plan.size_bytes)} MiB, but {device.id} has "
            f"{format_mib(device.free_bytes)} MiB free. Choose smaller shapes."
        )
    with closing(backend.prepare(plan, device, threads or limits.default_threads())) as program:
        program.allocate()
        for tensor, flat in values.items():
            program.write(tensor, 0, flat)
        with np.errstate(all="ignore"):  # infinity and NaN are results here, not accidents
            program.run()
        program.synchronize()
        return [_copy_out(program, output) for output in plan.graph.outputs]


def _choose(
    entry: Entry | None, device_id: str | None, threads: int | None
) -> tuple[Entry, Backend, Device]:
    if entry is None:
        if device_id is None and threads is None:
            with suppress(InputError):
                return _choose(registry.BACKENDS["cuda"], None, None)
        entry = registry.backend_for_device("cpu" if device_id is None else str(device_id))
    try:
        backend = entry.load()
        devices = backend.devices()
    except UnavailableError as error:
        raise InputError(f"backend {entry.name} is not available: {error}") from error
    if device_id is None:
        return entry, backend, devices[0] if threads else best_device(devices)
    if device := find_device(devices, device_id):
        return entry, backend, device
    raise unknown("device", str(device_id), [device.id for device in devices])


def _flat_input(tensor: Tensor, inputs: Mapping[Tensor, ArrayLike]) -> Array:
    if tensor not in inputs:
        raise InputError(f"no values were given for {tensor!r}. Add it to the inputs.")
    array, wanted = np.asarray(inputs[tensor]), tensor.shape[::-1]
    if (1,) * (4 - array.ndim) + array.shape != wanted:
        raise InputError(
            f"{tensor!r} needs an array of shape {wanted}, its axes reversed, not {array.shape}. "
            "Leading axes of one may be left out."
        )
    if array.dtype != tensor.dtype.numpy:
        if not np.can_cast(array.dtype, np.float64):
            raise InputError(f"{tensor!r} needs real numbers, not {array.dtype}. Convert them.")
        with np.errstate(all="ignore"):
            array = array.astype(tensor.dtype.numpy)
    return np.ascontiguousarray(array).reshape(-1)


def _copy_out(program: Program, output: Tensor) -> Array:
    flat = program.read(output.storage, 0, output.elements)
    strides = [stride * flat.itemsize for stride in reversed(output.strides)]
    return np.ndarray(output.shape[::-1], flat.dtype, flat.view(np.uint8), 0, strides).copy()
