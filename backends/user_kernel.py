"""The user's own implementation of an op, from a Python file, on another backend's arrays."""

import hashlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from ggbench.backends.devices import Device
from ggbench.backends.lowering import Lowering
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.protocol import Backend, Program, Step
from ggbench.backends.registry import BACKENDS
from ggbench.ops.declaration import Op
from ggbench.ops.fusion import Fused
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan


class UserKernelBackend(Backend):
    title = "your kernel"
    lowerings: ClassVar = {Op: Lowering(None)}  # the file is trusted to be for the op that is asked

    def __init__(self, path: str, arrays: str) -> None:
        self._path, self._arrays = Path(path), BACKENDS[arrays].load()

    def devices(self) -> list[Device]:
        return self._arrays.devices()

    def versions(self) -> dict[str, str]:
        digest = hashlib.sha256(self._path.read_bytes()).hexdigest()[:12]
        return self._arrays.versions() | {"file sha256": digest}

    def files(self) -> list[Path]:
        return [self._path]

    def explain(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == str(self._path)]
        where = f"{self._path.name}, line {own[-1].lineno}: `{own[-1].line}` raised " if own else ""
        return where + super().explain(error)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        program = self._arrays.prepare(plan, device, threads)
        assert isinstance(program, ArrayProgram)
        sys.path.insert(0, str(self._path.parent))  # as if it were run as a script
        function = runpy.run_path(str(self._path), run_name=self._path.stem).get("kernel")
        if not callable(function):
            raise NameError(f"{self._path} has no function kernel(out, *inputs). Define it.")
        program.custom = partial(_bind, function, plan, threads)
        return program


def _bind(
    function: Callable[..., object], plan: Plan, threads: int, array: Callable[[Layout], Any]
) -> Step:
    """A lone op gets its operands, views included. An expression gets its inputs."""
    graph = plan.graph
    plain = len(graph.nodes) == 1 and not isinstance(graph.nodes[0].op, Fused)
    inputs = tuple(tensor for tensor in graph.inputs if tensor.constant is None)
    lone = plain and len(graph.nodes[0].sources) == len(inputs)
    operands = graph.nodes[0].sources if lone else inputs
    offered = {**(op_of(graph.nodes[0]).params if lone else {}), "threads": threads}
    wanted = inspect.signature(function).parameters
    keywords = {name: value for name, value in offered.items() if name in wanted}
    arrays = [array(Layout.of(tensor)) for tensor in (*graph.results, *operands)]
    return partial(function, *arrays, **keywords)
