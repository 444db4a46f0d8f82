"""A case: what was asked for, before anything is known of the machine."""

from dataclasses import dataclass
from typing import Any

from ggbench.backends.registry import AUTO, Entry
from ggbench.ops.fusion import fuse
from ggbench.ops.planner import Plan, plan_memory
from ggbench.ops.work import Work
from ggbench.records.settings import Settings


@dataclass(frozen=True, eq=False)
class Case:
    work: Work
    entry: Entry | None  # None is `auto`
    settings: Settings
    name: str | None = None  # from a suite or a model
    count: int | None = None  # how often a model runs it
    is_replaceable: bool = False  # we chose its backend, as the baseline of a user's kernel

    @classmethod
    def of(cls, work: Work, entry: Entry | None, **chosen: Any) -> "Case":
        backend, build = (entry.name, entry.build) if entry else (AUTO, None)
        open_choices: dict[str, Any] = {"device": None, "threads": None, "inplace": False}
        settings = Settings(dtype=work.dtype, backend=backend, build=build, **open_choices | chosen)
        return cls(work, entry, settings)

    def plan_on(self, entry: Entry | None) -> Plan:
        fuses = self.settings.fusion is not False and (entry is None or entry.fuses)
        graph = fuse(self.work.graph) if fuses else self.work.graph
        return plan_memory(graph, self.settings.inplace, self.settings.repack is not False)
