"""The Python interface. Imports wait until a call, because the command line starts here too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal, overload

from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ggbench.records.run import Run


@overload
def compute(
    outputs: Tensor,
    inputs: Mapping[Tensor, ArrayLike],
    backend: str = ...,
    *,
    device: str | None = ...,
    threads: int | None = ...,
) -> Array: ...
@overload
def compute(
    outputs: Sequence[Tensor],
    inputs: Mapping[Tensor, ArrayLike],
    backend: str = ...,
    *,
    device: str | None = ...,
    threads: int | None = ...,
) -> list[Array]: ...
def compute(
    outputs: Tensor | Sequence[Tensor],
    inputs: Mapping[Tensor, ArrayLike],
    backend: str = "auto",
    *,
    device: str | None = None,
    threads: int | None = None,
) -> Array | list[Array]:
    """Run a graph once, in this process, and return its outputs.

    Arrays are NumPy's, so their axes are the tensors' reversed. An input may omit leading axes
    of one, and is rounded to its tensor's dtype. A result has all four axes.
    Raises ValueError for bad input, and for a graph that the backend cannot run.
    """
    from ggbench.harness.direct import run_once

    results = run_once(Graph.of(outputs), inputs, backend, device, threads)
    return results[0] if isinstance(outputs, Tensor) else results


def measure(
    outputs: Tensor | Sequence[Tensor],
    backend: str | Sequence[str] = "auto",
    *,
    device: str | None = None,
    threads: int | None = None,
    inplace: bool = False,
    fusion: bool = True,
    rounds: int = 5,
    samples: int = 10,
    warmup: int = 2,
    seed: int = 0,
    verify: Literal["auto", "full"] = "auto",
    label: str | None = None,
    results_dir: str | PathLike[str] | None = None,
) -> Run:
    """Time and verify a graph as the command line does, and return the run's record.

    Several backends take turns and are compared with the first. The record's attributes are the
    JSON fields. It is saved only if `results_dir` is given.
    Raises ValueError for bad input, and when no case can start.
    """
    from ggbench.backends.registry import find_backend
    from ggbench.harness.experiment import Case, Experiment
    from ggbench.harness.ledger import Ledger
    from ggbench.harness.listener import Listener
    from ggbench.harness.runner import Runner
    from ggbench.records.run import Settings
    from ggbench.records.store import Store

    graph = Graph.of(outputs)
    names = backend.split(",") if isinstance(backend, str) else backend
    device = None if device is None else str(device)
    cases = [Case(graph, find_backend(name), device, threads, inplace, fusion) for name in names]
    settings = Settings(rounds=rounds, samples=samples, warmup=warmup, seed=seed, verify=verify)
    experiment = Experiment(cases, settings, label)
    store = None if results_dir is None else Store.for_saving(Path(results_dir))
    return Runner(Ledger(experiment, Listener()), Listener(), store).run()
