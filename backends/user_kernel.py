"""The user's own implementation of an op, from a Python file, on another backend's arrays."""

import hashlib
import inspect
import re
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from ggbench.backends import system
from ggbench.backends.devices import Device
from ggbench.backends.lowering import Lowering, find
from ggbench.backends.peers.layout import ArrayProgram, Layout
from ggbench.backends.protocol import Backend, Program, Step, in_sequence
from ggbench.backends.registry import BACKENDS
from ggbench.ops.declaration import Op
from ggbench.ops.dtypes import QUANTISED
from ggbench.ops.fusion import Fused
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Params, Tensor
from ggbench.ops.tolerance import Tolerance

_LIBRARY = r"\.(so(\.[\d.]+)?|dll|pyd)$"


class UserKernelBackend(Backend):
    title = "your kernel"
    lowerings: ClassVar = {Op: Lowering(None)}  # the file is trusted to be for the op that is asked
    quantised = QUANTISED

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

    def refuses(self, error: BaseException) -> bool:
        return isinstance(error, NotImplementedError)

    def _tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        """Give a user's kernel the array library's bounds, since it may use its functions."""
        stock = find(self._arrays.lowerings, node)
        bound = stock.tolerance(node, device) if stock else None
        # Only a product needs the library's narrow result: it has no other way to multiply.
        return bound if op_of(node).multiplies else bound and replace(bound, precision=None)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        program = self._arrays.prepare(plan, device, threads)
        assert isinstance(program, ArrayProgram)
        sys.path.insert(0, str(self._path.parent))  # as if it were run as a script
        program.loaded_files = partial(_loaded_since, _loaded_code())
        function = runpy.run_path(str(self._path), run_name=self._path.stem).get("kernel")
        if not callable(function):
            raise NameError(f"{self._path} has no function kernel(out, *inputs). Define it.")
        program.custom = partial(_bind, function, plan, threads)
        return program


def _loaded_code() -> set[Path]:
    """Find the loaded libraries that are not Python's own, and modules that are not installed."""
    mapped = (path for path in system.mapped_files() if path.parent.name != "lib-dynload")
    libraries = (path for path in mapped if re.search(_LIBRARY, path.name))
    others = [module for name, module in sys.modules.items() if not name.startswith("ggbench.")]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in others)
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    modules = (Path(f) for f in files if isinstance(f, str) and not f.startswith(installed))
    return {*libraries, *modules}


def _loaded_since(before: set[Path]) -> list[Path]:
    return sorted(path for path in _loaded_code() - before if path.is_file())


def _bind(
    function: Callable[..., object], plan: Plan, threads: int, array: Callable[[Layout], Any]
) -> Step:
    """Bind the user's function to a lone op's operands, or to an expression's inputs.

    Operands that are views are passed as views.
    """
    graph, wanted = plan.graph, inspect.signature(function).parameters

    def call(tensors: Sequence[Tensor], params: Params) -> Step:
        keywords = {name: v for name, v in {**params, "threads": threads}.items() if name in wanted}
        return partial(function, *(array(Layout.of(tensor)) for tensor in tensors), **keywords)

    def is_lone(node: Tensor) -> bool:
        operands = {s.storage for s in node.sources if not s.storage.op and s.constant is None}
        return not isinstance(node.op, Fused) and len(operands) == len(node.sources)

    if all(map(is_lone, graph.nodes)) and len({type(node.op) for node in graph.nodes}) == 1:
        # `check` has many in one graph.
        return in_sequence(
            [call((node, *node.sources), op_of(node).params) for node in graph.nodes]
        )
    return call((*graph.results, *(t for t in graph.inputs if t.constant is None)), {})
