"""What the harness asks of a backend."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance

Step: TypeAlias = Callable[[], object]

# These fill a result before a run, 16 bits at a time, and are NaNs in each dtype. A kernel's own
# NaN may equal either, but only what it never writes follows from one to the other.
POISONS = 0xFFEA, 0x7FD5
_LARGEST_CARD_CACHE_BYTES = 256 << 20


class UnavailableError(RuntimeError):
    """The backend cannot run on this machine. The message says what is missing."""


@dataclass(frozen=True)
class Device:
    id: str  # what --device takes
    name: str
    is_card: bool = False
    total_bytes: int | None = None
    free_bytes: int | None = None
    cache_bytes: int | None = None  # a card's L2
    pci_bus_id: str | None = None
    busy: bool = False  # whether another process is computing on it
    nominal_bandwidth_gbs: float | None = None
    shares_host_memory: bool = False  # an integrated card
    exclusive: bool = False  # only one process at a time may have a context

    @property
    def is_cuda(self) -> bool:
        return self.id.startswith("cuda:")

    @property
    def cache_bytes_at_most(self) -> int:
        return self.cache_bytes or _LARGEST_CARD_CACHE_BYTES

    @property
    def ordinal(self) -> int:
        return int(self.id.removeprefix("cuda:"))

    @property
    def identity(self) -> str:
        """Equal for one piece of hardware, whichever backend lists it."""
        return self.pci_bus_id.lower()[-10:] if self.pci_bus_id else self.id

    def is_same(self, other: "Device") -> bool:
        return self.identity == other.identity


def best_device(devices: Sequence[Device]) -> Device:
    """The first idle card; failing that any card, and then the processor."""
    return min(devices, key=lambda device: (not device.is_card, device.busy))


def find_device(devices: Sequence[Device], spelling: str) -> Device | None:
    """By id in any letter case. `0` is `cuda:0`, and `cuda` or `gpu` is the best card."""
    wanted, cards = str(spelling).strip().lower(), [device for device in devices if device.is_card]
    if wanted in ("cuda", "gpu") and cards:
        return best_device(cards)
    spellings = wanted, f"cuda:{wanted}", wanted.replace("cuda", "cuda:")  # ggml says CUDA0
    return next((device for device in devices if device.id.lower() in spellings), None)


class Card(ABC):
    """What timing and metering need from the library that drives a card."""

    source: str  # where `free_bytes` comes from
    has_events = True

    @staticmethod
    def flush_bytes(device: Device) -> int:
        """At least L2's size, and enough that writing it takes longer than queueing the write."""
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


class Program(ABC):
    """A graph compiled for one device. It holds no tensor memory until `allocate`."""

    # Starts the graph once, and may return before the work is done. `allocate` sets it. As an
    # attribute it can be a native call itself, with no Python frame to show in a short timing.
    run: Step
    card: Card | None = None
    follows_plan = True  # False if the library places the tensors itself
    form: str | None = None  # what `tune` chose

    @abstractmethod
    def allocate(self) -> None:
        """Take the tensors' memory and touch every page of it."""

    def tune(self) -> None:  # noqa: B027
        """Choose between ways to run, now that the inputs hold real values. It may run them."""

    @abstractmethod
    def write(self, tensor: Tensor, start: int, values: Array) -> None:
        """Store flat `values` from element `start` of an input or a result."""

    def fill(self, tensor: Tensor, block: Array) -> None:
        """Repeat flat `block` through the whole of an input or a result."""
        done = min(len(block), tensor.elements)
        self.write(tensor, 0, block[:done])
        while done < tensor.elements:
            self.repeat(tensor, done, min(done, tensor.elements - done))
            done *= 2

    def repeat(self, tensor: Tensor, start: int, count: int) -> None:
        """Copy the tensor's first `count` elements to `start`. A card does this on its own."""
        self.write(tensor, start, self.read(tensor, 0, count))

    @abstractmethod
    def read(self, tensor: Tensor, start: int, count: int) -> Array:
        """Flat elements of an input or a result, valid until the next run or write."""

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
    @abstractmethod
    def devices(self) -> list[Device]:
        """At least one device; raises UnavailableError rather than return none."""

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """The libraries that decide this backend's speed."""

    def files(self) -> list[Path]:
        """The user's files that this backend has loaded, the main one first."""
        return []

    def explain(self, error: BaseException) -> str:
        """Why a case failed, for its row."""
        return one_line(error)

    def advice(self, graph: Graph, device: Device, threads: int) -> str | None:
        """A warning about a case that will run, but not at this backend's best."""
        return None

    def unsupported(self, graph: Graph, device: Device) -> str | None:
        """Why this backend cannot run `graph`, or None if it can."""
        return None

    def special_values_differ(self, graph: Graph, device: Device) -> str | None:
        """How this peer is known to differ from the ops' definitions on special values."""
        return None

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        """Temporaries that a run allocates beyond the plan, for deciding what fits."""
        return 0

    def bytes_moved(self, graph: Graph) -> int:
        return graph.bytes_moved

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        """A peer's own bound, where it rounds differently from the op's definition."""
        return None

    def threads_used(self, requested: int) -> int:
        return requested

    @abstractmethod
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        """Compile a supported graph."""


def in_sequence(steps: Sequence[Step]) -> Step:
    """One call for all steps. A lone step is its own call, so that it pays for no wrapper."""

    def run() -> None:
        for step in steps:
            step()

    return steps[0] if len(steps) == 1 else run


def kernel_name(node: Tensor, number: int) -> str:
    """As profilers and dumped kernels show it."""
    return f"{op_of(node).name.replace('-', '_')}_{number}"


def one_line(error: BaseException) -> str:
    return " ".join("".join(traceback.format_exception_only(error)).split())
