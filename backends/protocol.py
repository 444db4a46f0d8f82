"""What the harness asks of a backend."""

import copy
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias

from ggbench.backends.devices import Device
from ggbench.backends.lowering import Lowering, find, lowering_of
from ggbench.ops.declaration import Op
from ggbench.ops.dtypes import Array, DType, Kind
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan
from ggbench.ops.rowwise import RowOp
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance

Step: TypeAlias = Callable[[], object]

# These fill a result before a run, 16 bits at a time, and are NaNs in each dtype. A kernel's own
# NaN may equal either, but only what it never writes follows from one to the other.
POISONS = 0xFFEA, 0x7FD5


class UnavailableError(RuntimeError):
    """The backend cannot run on this machine. The message says what is missing."""


@dataclass(frozen=True)
class Sharing:
    """How a backend runs beside others in one process. Those with equal keys get along."""

    key: str
    factory: str | None = None  # with its arguments, if it is then made in another way
    arguments: tuple[str, ...] = ()


class Card(ABC):
    """What timing and metering need from the library that drives a card."""

    source: str  # where `free_bytes` comes from
    has_events = True

    @staticmethod
    def flush_bytes(device: Device) -> int:
        """The bytes that flush L2: at least its size, and slower to write than to queue."""
        return max(device.cache_bytes_at_most, 64 << 20)

    @abstractmethod
    def free_bytes(self) -> int:
        """The library's own figure, for when NVML cannot answer."""

    @abstractmethod
    def flush_cache(self) -> None:
        """Queue a write that fills the L2 cache."""

    def time_on_card(self, run: Step) -> float:
        """Seconds between events queued around `run`. Called only if the card `has_events`."""
        raise NotImplementedError


def time_between_events(
    run: Step, events: Sequence[Any], elapsed_ms: Callable[[Any, Any], float]
) -> float:
    """Time `run` in seconds, with a pair of CuPy's or torch's events."""
    start, stop = events
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return float(elapsed_ms(start, stop)) / 1e3


class Program(ABC):
    """A graph compiled for one device. It holds no tensor memory until `allocate`."""

    # Starts the graph once, and may return before the work is done. `allocate` sets it. As an
    # attribute it can be a native call itself, with no Python frame to show in a short timing.
    run: Step
    steps: Sequence[Step] = ()  # the parts of `run`, if it has one for each node
    plan: Plan
    card: Card | None = None
    form: str | None = None  # what `tune` chose
    repacked: Collection[Tensor] = ()  # in the library's own layout: written whole, and never read
    loaded_files: Callable[[], list[Path]] = list  # what a user's code has loaded so far
    weights_buffer: str | None = None  # the library's name for where it keeps the weights
    has_its_hosts_tensors = (
        False  # all of them, so each finds them in the cache as the other left them
    )

    @property
    def guards(self) -> Mapping[Tensor, Tensor]:
        """The guard tensors, valid once the program is allocated.

        `guards`, `guard_bytes` and `overwritten` are the plan's, unless the library places tensors
        itself.
        """
        return self.plan.guards

    @property
    def guard_bytes(self) -> int:
        return self.plan.guard_bytes

    @property
    def overwritten(self) -> Collection[Tensor]:
        return self.plan.overwritten

    @abstractmethod
    def allocate(self) -> None:
        """Take the tensors' memory and touch every page of it."""

    def join(self, host: "Program") -> None:
        """Use the tensors and threads of a program with the same plan, in place of new ones.

        This precedes `allocate`, and only in a backend that offers `sharing`.
        """
        raise NotImplementedError

    def twin(self, plan: Plan) -> "Program":
        """Copy this program onto memory of its own, sharing the code and threads.

        Release the copy, but close only the original.
        """
        twin = copy.copy(self)
        twin.plan = plan
        twin.allocate()
        return twin

    def record(self, calls: Sequence["Program"]) -> Step | None:
        """Record one step that runs these programs on a card, with no host work between them.

        They are this one or its twins. None if the library cannot record such a step.
        """
        return None

    def run_in_steps(self, steps: Sequence[Step]) -> None:
        self.run, self.steps = in_sequence(steps), steps

    def steps_by_node(self) -> Mapping[Tensor, Step]:
        """Give a step for each node, in the order that they run. One opaque call gives none."""
        return dict(zip(self.plan.graph.nodes, self.steps, strict=False))

    def tune(self) -> None:  # noqa: B027
        """Choose between ways to run, now that the inputs hold real values. It may run them."""

    def tune_cold(self, twins: Sequence[Self]) -> None:  # noqa: B027
        """Choose again, now that calls will rotate through these twins. It may run them."""

    @abstractmethod
    def write_bytes(self, tensor: Tensor, start: int, data: Array) -> None:
        """Write bytes into an input or a result."""

    @abstractmethod
    def read_bytes(self, tensor: Tensor, start: int, size: int) -> Array:
        """Read bytes of a tensor. They are valid until the next run or write."""

    def fill_bytes(self, tensor: Tensor, pattern: Array) -> None:
        done = min(len(pattern), tensor.size_bytes)
        self.write_bytes(tensor, 0, pattern[:done])
        while done < tensor.size_bytes:
            self.repeat_bytes(tensor, done, min(done, tensor.size_bytes - done))
            done *= 2

    def repeat_bytes(self, tensor: Tensor, start: int, size: int) -> None:
        """Copy the tensor's first `size` bytes to `start`. A card does this on its own."""
        self.write_bytes(tensor, start, self.read_bytes(tensor, 0, size))

    def write(self, tensor: Tensor, start: int, stored: Array) -> None:
        """Write flat, stored values from block `start` on."""
        self.write_bytes(tensor, start * tensor.dtype.block_bytes, stored.view("u1"))

    def read(self, tensor: Tensor, start: int, count: int) -> Array:
        dtype = tensor.dtype
        data = self.read_bytes(tensor, start * dtype.block_bytes, count * dtype.block_bytes)
        return data.view(dtype.numpy)

    def fill(self, tensor: Tensor, stored: Array) -> None:
        """Repeat flat, stored values through the whole tensor."""
        self.fill_bytes(tensor, stored.view("u1"))

    def zero_ids(self) -> None:
        """Make a run safe before the inputs are written. Leftover bytes, as ids, lead anywhere."""
        import numpy as np

        for ids in (t for t in self.plan.graph.inputs if t.dtype.kind is Kind.INTEGER):
            self.fill_bytes(ids, np.zeros(ids.size_bytes, np.uint8))

    def stored_dtype(self, tensor: Tensor) -> DType:
        """The dtype in memory. A library may keep a result narrower than it is read."""
        return tensor.dtype

    def synchronize(self) -> None:  # noqa: B027
        """Wait until all that `run` started is done."""

    @abstractmethod
    def release(self) -> None:
        """Give back the tensors' memory. `allocate` may follow."""

    def listings(self) -> dict[str, str]:
        """The generated code, by file extension."""
        return {}

    def close(self) -> None:
        """Give back everything."""
        self.release()


class Backend(ABC):
    title: ClassVar[str]  # in reasons
    lowerings: ClassVar[Mapping[type[Op], Lowering[Any]]]
    rounds_every_step: ClassVar[bool] = False  # else it may keep a chain's values wider
    quantised: ClassVar[Collection[DType]] = ()  # the types that it has

    @abstractmethod
    def devices(self) -> list[Device]:
        """List the devices. If there is none, raise UnavailableError."""

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """The libraries that decide this backend's speed."""

    def files(self) -> list[Path]:
        """The user's files that this backend has loaded, the main one first."""
        return []

    def explain(self, error: BaseException) -> str:
        """Why a case failed, for its row."""
        return one_line(error)

    def refuses(self, error: BaseException) -> bool:
        """Whether the error says that the case is unsupported, not that it failed."""
        return False

    def advice(self, graph: Graph, device: Device, threads: int) -> str | None:
        """A warning about a case that will run, but not at this backend's best."""
        return None

    def unsupported(self, graph: Graph, device: Device) -> str | None:
        """Why this backend cannot run `graph`, or None if it can."""
        for node in graph.nodes:
            dtypes = (tensor.dtype for tensor in (node, *node.sources))
            if any(dtype.is_quantised and dtype not in self.quantised for dtype in dtypes):
                own = f" but {', '.join(self.quantised)}" if self.quantised else ""
                return f"{self.title} has no quantised type{own}"
            if (lowering := find(self.lowerings, node)) is None:
                return f"{self.title} has no {op_of(node).name}"
            if reason := lowering.refusal(node, device):
                return reason
        return None

    def limits_to_try(self, node: Tensor, device: Device) -> list[str]:
        """What released versions cannot do with `node`, but a user's build may have learnt.

        Even asking `unsupported` may crash on these, so they are tried on small cases first.
        """
        return []

    def special_values_differ(self, graph: Graph, device: Device) -> str | None:
        reasons = (self._lowering(n).special_values_differ(n, device) for n in graph.nodes)
        return next(filter(None, reasons), None)

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        """Temporaries that a run allocates beyond the plan, for deciding what fits."""
        return sum(self._lowering(node).scratch_bytes(node, device) for node in graph.nodes)

    def bytes_moved(self, graph: Graph) -> int:
        return graph.bytes_moved

    def tolerances(self, graph: Graph, device: Device) -> dict[Tensor, Tolerance]:
        """This backend's own bounds, for the nodes that have one."""
        own = {node: self._tolerance(node, device) for node in graph.nodes}
        if not self.rounds_every_step:
            read = {source.storage for node in graph.nodes for source in node.sources}
            fusible = (t for t in read if isinstance(t.op, Elementwise | RowOp))
            for each in (*fusible, *(t for t in read if t.constant is not None)):
                usual = own.get(each) or getattr(each.op, "tolerance", None) or Tolerance()
                own[each] = replace(usual, may_stay_wide=True)
        return {node: tolerance for node, tolerance in own.items() if tolerance}

    def sharing(self, threads: int) -> Sharing | str:
        """Say how cases on the processor can share a process, or why they cannot."""
        return "their libraries could disturb each other"

    def threads_used(self, graph: Graph, requested: int) -> int:
        return requested

    @abstractmethod
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        """Compile a supported graph."""

    def _tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return self._lowering(node).tolerance(node, device)

    def _lowering(self, node: Tensor) -> Lowering[Any]:
        return lowering_of(self.lowerings, node)


def in_sequence(steps: Sequence[Step]) -> Step:
    """One call for all steps. A lone step is its own call, so that it pays for no wrapper."""

    def run() -> None:
        for step in steps:
            step()

    return steps[0] if len(steps) == 1 else run


def kernel_name(node: Tensor, number: int) -> str:
    """The name of a node's kernel, as profilers and dumped kernels show it."""
    return f"{op_of(node).name.replace('-', '_')}_{number}"


def one_line(error: BaseException) -> str:
    return " ".join("".join(traceback.format_exception_only(error)).split())
