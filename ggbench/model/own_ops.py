"""What ggbench measures itself beside llama.cpp: the read ceiling, and for --ops the matrices."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ggbench.backends import registry
from ggbench.cases.case import Case
from ggbench.cases.expand import expand
from ggbench.cases.request import read_request
from ggbench.listener import Listener
from ggbench.measuring.measurement import Measurement
from ggbench.model.header import Header, layer_of
from ggbench.model.scenarios import Scenario, matrix_reads
from ggbench.ops import mul_mat, sum_rows, tensor
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError
from ggbench.ops.graph import Graph
from ggbench.ops.work import Work
from ggbench.planning.schedule import Schedule
from ggbench.records.run import Run

_READ_SHAPE = 1 << 16, 1 << 11  # 512 MiB, which no cache holds
_FEWEST_COLD_BYTES = 64 << 10  # less would need many thousands of copies, and counts for little


class _Renaming(Listener):
    """A listener that names `subject` in the progress as what is being timed."""

    def __init__(self, listener: Listener, subject: str) -> None:
        self._listener, self._subject = listener, subject

    def warning(self, text: str) -> None:
        self._listener.warning(text)

    def progress(self, share_done: float, activity: str) -> None:
        self._listener.progress(share_done, f"timing {self._subject}")


def device_of(scenario: Scenario) -> str | None:
    """ggbench's name for the device that holds the model, or None if it lies on several."""
    *cards, _ = (each for each in scenario.memory if each.total_bytes or each.device == "Host")
    if not cards:
        return "cpu"
    if len(cards) > 1 or scenario.placement.split:
        return None
    return cards[0].device.replace("CUDA", "cuda:")


def read_ceiling(device: str, threads: int, listener: Listener) -> Run | None:
    """Time a plain read of the device's memory, or give None if we have no kernel for that."""
    if device != "cpu" and not device.startswith("cuda:"):
        return None
    entry = registry.CPU_COPY if device == "cpu" else registry.CUDA_COPY
    work = Work.of(Graph.of(sum_rows(tensor("f32", _READ_SHAPE))))
    case = Case.of(work, entry, device=device, threads=threads if device == "cpu" else None)
    with suppress(InputError):  # it cannot run, as without CuPy
        return _measure([case], _Renaming(listener, "a plain read"), rounds=2, samples=8)
    return None


def race_matrices(scenario: Scenario, peers: list[str], listener: Listener) -> Run:
    """Time the model's matrix products on each backend, with the build's ggml as the baseline."""
    device = device_of(scenario) or "cpu"
    ours = "cuda" if device.startswith("cuda:") else "cpu"
    given = {
        "backend": ["ggml", *(peers or [ours])],
        "ggml_lib": {scenario.llama.name or "llama.cpp": scenario.llama.ggml},
        "cache": "cold",
        "device": device,
        "threads": scenario.placement.threads if device == "cpu" else None,
    }
    cases = [
        replace(case, name=name, count=count)
        for work, name, count in matrices(scenario.header)
        for case in expand([work], given)
    ]
    return _measure(cases, _Renaming(listener, "the matrices"), rounds=3, samples=8)


def matrices(header: Header) -> Iterator[tuple[Work, str, int]]:
    """Yield each distinct product for one token, with its tensors' names and number of calls."""
    dtypes = {dtype.lower(): dtype for dtype in DType if dtype is not DType.I32}
    calls: dict[tuple[DType, tuple[int, ...]], dict[str, int]] = defaultdict(dict)
    for name, (count, size_bytes) in matrix_reads(header).items():
        kind, shape = header.tensors[name]
        is_a_matrix = len(shape) == 2 or (
            len(shape) == 3 and size_bytes < header.tensors[name].size_bytes
        )
        if is_a_matrix and kind.name in dtypes and size_bytes >= _FEWEST_COLD_BYTES:
            alike, role = (
                calls[dtypes[kind.name], shape[:2]],
                layer_of(name)[1].removesuffix(".weight"),
            )
            alike[role] = alike.get(role, 0) + count
    for (dtype, shape), roles in calls.items():
        product = mul_mat(tensor(dtype, shape), tensor("f32", shape[:1]))
        yield Work.of(Graph.of(product)), " ".join(roles), sum(roles.values())


def _measure(cases: list[Case], listener: Listener, rounds: int, samples: int) -> Run:
    request = read_request(cases, {"rounds": rounds, "samples": samples})
    return Measurement(Schedule.of(request, listener), listener, None).run()
