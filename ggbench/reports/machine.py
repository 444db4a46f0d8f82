"""A run's machine and versions, in words."""

from ggbench.records.run import Environment, Run
from ggbench.units import MIB, plural


def machine_sentence(environment: Environment) -> str:
    caches = [
        f"L{cache.level} {f'{cache.instances} x ' * (cache.instances > 1)}{_size(cache.size_bytes)}"
        for cache in environment.caches
    ]
    parts = [environment.processor, plural(environment.physical_cores, "core"), *caches]
    parts.append(f"{environment.memory_total_bytes / 1024 / MIB:.1f} GiB of memory")
    if limit := environment.container_limit_bytes:
        parts.append(f"container limit {limit / 1024 / MIB:.1f} GiB")
    if environment.cpu_quota:
        parts.append(f"quota of {environment.cpu_quota:g} CPUs")
    return f"Machine: {', '.join(parts)}; {environment.system}."


def all_versions(run: Run) -> dict[str, str]:
    versions = dict(run.environment.versions)
    for case in run.cases:
        owner = f"{case.build} " if case.build else ""
        versions |= {owner + name: version for name, version in case.versions.items()}
    return versions


def versions_text(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _size(size_bytes: int) -> str:
    return f"{size_bytes / MIB:g} MiB" if size_bytes >= MIB else f"{size_bytes // 1024} KiB"
