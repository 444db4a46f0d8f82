"""A job is a case with its backend and its device. It is what a worker is given."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from msgspec import structs

from ggbench.backends import system
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Backend, Sharing
from ggbench.backends.registry import Entry
from ggbench.cases.case import Case
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance
from ggbench.records.case import Status
from ggbench.records.settings import Settings

_CACHES_PER_ROTATION = 4


@dataclass
class CaseError(Exception):
    """A job cannot be done. This costs one case, never the run."""

    status: Status
    reason: str

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True, eq=False)
class Job:
    """A case on a backend and a device. Only a job with a `refusal` may lack the device."""

    case: Case
    entry: Entry
    device: Device | None = None
    threads: int = 1
    refusal: CaseError | None = None
    # What the backend says of itself, and of this job.
    versions: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # with their SHA-256
    scratch_bytes: int = 0
    bytes_moved: int | None = None
    advice: str | None = None
    sharing: Sharing | str = "they were not asked"  # how it shares a process, or why not

    @property
    def graph(self) -> Graph:
        return self.case.work.graph

    @property
    def on(self) -> Device:
        assert self.device
        return self.device

    @cached_property
    def plan(self) -> Plan:
        return self.case.plan_on(self.entry)

    @property
    def shared_entry(self) -> Entry:
        """How to make the backend in a process that it shares."""
        if isinstance(self.sharing, Sharing) and self.sharing.factory:
            return replace(
                self.entry, factory=self.sharing.factory, arguments=self.sharing.arguments
            )
        return self.entry

    def tolerances(self, backend: Backend) -> dict[Tensor, Tolerance]:
        """The backend's tolerances for the graph before and after fusion.

        Fusion makes new nodes even of those that it leaves alone, so both graphs need theirs.
        """
        return backend.tolerances(self.plan.graph, self.on) | backend.tolerances(
            self.graph, self.on
        )

    @property
    def working_set_bytes(self) -> int:
        """The bytes that a call touches: fewer than planned if it reads only part of an input."""
        return min(self.plan.size_bytes, self.plan.graph.bytes_moved)

    @property
    def cache_bytes(self) -> int | None:
        """The size of the device's last-level cache."""
        return self.on.cache_bytes if self.on.is_card else system.last_level_bytes(self.threads)

    @property
    def copies(self) -> int:
        """How many extra copies of the tensors it takes to evict each one before its next turn."""
        if self.case.settings.cache == "warm":
            return 0
        cache_bytes = self.cache_bytes or self.on.cache_bytes_at_most
        # Above the cache's size, results may be streamed past it.
        displaced = self.working_set_bytes // (1 + (self.working_set_bytes > cache_bytes))
        wanted = _CACHES_PER_ROTATION * cache_bytes
        return 0 if displaced >= wanted else -(-wanted // displaced)

    @property
    def settings(self) -> Settings:
        """The case's settings, with the choices that were left to us filled in."""
        settings = structs.replace(self.case.settings, backend=self.entry.name)
        if self.device:
            settings.device = self.device.id
            settings.threads = None if self.device.is_card else self.threads
        if not self.entry.is_ours:
            settings.fusion = None
        if not self.entry.repacks:
            settings.repack = None
        return settings

    def __getstate__(self) -> dict[str, object]:
        # A fused formula can be too deep to pickle.
        return {name: value for name, value in vars(self).items() if name != "plan"}
