"""What the harness asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from ggbench.ops.dtypes import Array
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor


class UnavailableError(RuntimeError):
    """The backend cannot run on this machine. The message says what is missing."""


@dataclass(frozen=True)
class Device:
    id: str  # what --device takes
    name: str
    is_card: bool = False  # whether it has memory of its own
    total_bytes: int | None = None
    free_bytes: int | None = None
    cache_bytes: int | None = None  # of the last level


class Program(ABC):
    """A graph compiled for one device. It holds no tensor memory until `allocate`."""

    # Starts the graph once, and may return before the work is done. `allocate` sets it. As an
    # attribute it can be a native call itself, with no Python frame to show in a short timing.
    run: Callable[[], object]

    @abstractmethod
    def allocate(self) -> None:
        """Take the tensors' memory and touch every page of it."""

    @abstractmethod
    def write(self, tensor: Tensor, start: int, values: Array) -> None:
        """Store flat `values` from element `start` of an input or a result."""

    def fill(self, tensor: Tensor, block: Array) -> None:
        """Repeat flat `block` through the whole of an input or a result."""
        for start in range(0, tensor.elements, len(block)):
            self.write(tensor, start, block[: tensor.elements - start])

    @abstractmethod
    def read(self, tensor: Tensor, start: int, count: int) -> Array:
        """Flat elements of an input or a result, valid until the next run or write."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait until all that `run` started is done."""

    def close(self) -> None:  # noqa: B027
        """Give back memory and threads."""


class Backend(ABC):
    @abstractmethod
    def devices(self) -> list[Device]:
        """At least one device; raises UnavailableError rather than return none."""

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """The libraries that decide this backend's speed."""

    def unsupported(self, graph: Graph, device: Device) -> str | None:
        """Why this backend cannot run `graph`, or None if it can."""
        return None

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        """Temporaries that a run allocates beyond the plan, for deciding what fits."""
        return 0

    def threads_used(self, requested: int) -> int:
        return requested

    @abstractmethod
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        """Compile a supported graph."""
