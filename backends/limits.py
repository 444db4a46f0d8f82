"""The memory and cores that this process may really use, container limits included."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from ggbench.backends import system

ROOT = Path("/")


@dataclass(frozen=True)
class HostMemory:
    total_bytes: int
    available_bytes: int
    container_limit_bytes: int | None


def host_memory() -> HostMemory:
    host = psutil.virtual_memory()
    available, tightest = host.available, None
    for group in _control_groups("memory"):
        limit = _words(group, "memory.max", "memory.limit_in_bytes")
        if not limit or limit[0] == "max" or int(limit[0]) >= host.total:
            continue
        used = int((_words(group, "memory.current", "memory.usage_in_bytes") or ["0"])[0])
        stat = _words(group, "memory.stat")
        counters = dict(zip(stat[::2], map(int, stat[1::2]), strict=True))
        # The kernel drops cached files before it kills anything.
        cached = sum(
            counters.get(f"total_{name}", counters.get(name, 0))
            for name in ("inactive_file", "active_file")
        )
        available = min(available, max(0, int(limit[0]) - max(0, used - cached)))
        tightest = min(int(limit[0]), tightest or host.total)
    return HostMemory(host.total, available, tightest)


def cpu_quota() -> float | None:
    """The container's share of processor time, in CPUs."""
    quotas = []
    for group in _control_groups("cpu"):
        words = _words(group, "cpu.max", "cpu.cfs_quota_us") + _words(group, "cpu.cfs_period_us")
        if words and words[0] not in ("max", "-1"):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def default_threads() -> int:
    return _within_quota(system.physical_cores())


def usable_cpus() -> int:
    """How many threads can run at once."""
    return _within_quota(system.logical_cpus())


def _within_quota(cpus: int) -> int:
    return max(1, min(cpus, math.floor(cpu_quota() or cpus)))


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup folders, v1 and v2, and their ancestors: any can set a limit."""
    membership = ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _words(group: Path, *names: str) -> list[str]:
    """The words in the first of the named files that exists."""
    return next(((group / n).read_text().split() for n in names if (group / n).exists()), [])
