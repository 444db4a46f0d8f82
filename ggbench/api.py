"""The Python interface. Imports wait until a call, so that each function loads only its own."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias, overload

from ggbench.listener import LoggingListener
from ggbench.ops.dtypes import Array
from ggbench.ops.errors import InputError
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor
from ggbench.ops.work import Work

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ggbench.records.archive import Archive
    from ggbench.records.run import Run
    from ggbench.reports.shown import ShownComparison, ShownRun

Outputs: TypeAlias = Tensor | Sequence[Tensor]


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
    of one, and is rounded to its tensor's dtype. A result has all four axes. A quantised
    tensor's array is uint8, with a row's bytes as its last axis.
    Raises ValueError for bad input, and for a graph that the backend cannot run.
    """
    from ggbench.direct import run_once

    results = run_once(
        Graph.of(outputs), inputs, {"backend": backend, "device": device, "threads": threads}
    )
    return results[0] if isinstance(outputs, Tensor) else results


def measure(
    outputs: Outputs | None = None,
    backend: str | Sequence[str] | None = None,
    *,
    graphs: Sequence[Outputs] | Mapping[str, Outputs] = (),
    name: str | None = None,
    device: str | Sequence[str] | None = None,
    threads: int | Sequence[int] | None = None,
    inplace: bool | Sequence[bool] = False,
    fusion: bool | Sequence[bool] = True,
    rounds: int | Literal["auto"] = "auto",
    samples: int | None = None,
    warmup: int = 2,
    seed: int = 0,
    verify: Literal["auto", "full"] = "auto",
    label: str | None = None,
    results_dir: str | PathLike[str] | None = None,
    **options: object,
) -> ShownRun:
    """Time and verify a graph as the command line does, and return the run.

    A list of outputs is one graph; `graphs` races several, and as a dict it names them. `name`
    names a single one. Lists multiply out into cases.
    `options` are the command line's others: ggml_lib, kernel_file and baseline as dicts, fill,
    cache, repack, ceiling, breakdown, head, max_time and timeout. The run is saved only if
    `results_dir` is given. Raises ValueError for bad input, and when no case can start.
    """
    from ggbench.cases.expand import expand
    from ggbench.cases.options import NAME, RUN_OPTIONS, place_options
    from ggbench.cases.request import read_request
    from ggbench.cases.works import require_case_count
    from ggbench.measuring.measurement import Measurement
    from ggbench.planning.schedule import Schedule
    from ggbench.records.settings import AXES
    from ggbench.records.store import Store
    from ggbench.reports.shown import ShownRun

    known = {*AXES, *(option.name for option in (*place_options(None), *RUN_OPTIONS))}
    for keyword in options.keys() - (known - {"dtype", "build"}):  # a graph has its own dtypes
        raise TypeError(f"measure() got an unexpected keyword argument {keyword!r}")
    if isinstance(graphs, Mapping):
        names: list[str | None] = [*graphs]
        graphs = [*graphs.values()]
    else:
        names = []
    if isinstance(graphs, Tensor) or (outputs is None) == (not (graphs := list(graphs))):
        raise InputError("pass one graph's outputs, or a list of graphs as graphs=[...].")
    given = options | {"backend": backend, "threads": threads, "label": label}
    given["device"] = None if isinstance(device, str) and not device else device
    given |= {"inplace": inplace, "fusion": fusion, "seed": seed, "verify": verify}
    given |= {"rounds": rounds, "samples": samples, "warmup": warmup}
    chosen = graphs if outputs is None else [outputs]
    cases = [
        replace(case, name=NAME.value({NAME.name: own_name or name}))
        for each, own_name in zip_longest(chosen, names)
        for case in expand([Work.of(Graph.of(each))], given)
    ]
    require_case_count(len(cases))
    request = read_request(cases, given)
    store = None if results_dir is None else Store.for_saving(Path(results_dir))
    listener = LoggingListener()
    measurement = Measurement(Schedule.of(request, listener), listener, store)
    run = measurement.run()
    if measurement.saving.error:
        run.warnings.append(f"the run is not saved in full: {measurement.saving.error}")
        listener.warning(run.warnings[-1])
    return ShownRun.of(run)


def load(
    run: str | PathLike[str] = "latest", *, results_dir: str | PathLike[str] | None = None
) -> ShownRun:
    """A saved run, by its path, id, label or the start of its id."""
    from ggbench.reports.shown import ShownRun

    return ShownRun.of(_archive(results_dir).find(os.fspath(run)))


def compare(
    *runs: Run | str | PathLike[str],
    baseline: Mapping[str, object] | None = None,
    drift: str | None = None,
    results_dir: str | PathLike[str] | None = None,
) -> ShownComparison:
    """Compare runs as `ggbench compare` does: each with the first, by default the two latest."""
    from ggbench.reports.shown import ShownComparison

    if any(isinstance(run, list | tuple) for run in runs):
        raise InputError("compare takes each run as an argument. Write compare(*runs).")
    named = [os.fspath(run) if isinstance(run, PathLike) else run for run in runs]
    given = {"baseline": baseline or None, "drift": drift}
    return ShownComparison(_archive(results_dir).match(named, given))


def _archive(folder: str | PathLike[str] | None) -> Archive:
    from ggbench.records.archive import Archive

    return Archive(
        Path(folder or os.environ.get("GGBENCH_RESULTS_DIR") or "results"), warnings.warn
    )
