"""A run's machine and versions, in words."""

from collections.abc import Sequence

from ggbench.records.run import Environment, Run
from ggbench.units import MIB, format_bytes, format_ranges, plural


def machine_sentence(environment: Environment) -> str:
    parts = [
        environment.processor,
        plural(environment.physical_cores, "core"),
        _caches(environment),
    ]
    parts.append(f"{_gib(environment.memory_total_bytes)} of memory")
    if limit := environment.container_limit_bytes:
        parts.append(f"container limit {_gib(limit)}")
    if environment.cpu_quota:
        parts.append(f"quota of {environment.cpu_quota:g} CPUs")
    return f"Machine: {', '.join(filter(None, parts))}; {environment.system}."


def facts(run: Run) -> dict[str, str]:
    """What could make one run's figures differ from another's."""
    environment, settings = run.environment, run.settings
    cards = {case.device_name for case in run.cases if case.device_name and case.device != "cpu"}
    limit = environment.container_limit_bytes
    known = {
        "processor": environment.processor,
        "cards": ", ".join(sorted(cards)),
        "cores": f"{environment.physical_cores} ({environment.logical_cpus} logical)",
        "CPU quota": environment.cpu_quota,
        "caches": _caches(environment),
        "memory": _gib(environment.memory_total_bytes),
        "container limit": limit and _gib(limit),
        "huge pages": environment.huge_pages,
        "system": environment.system,
        "affinity": format_ranges(environment.affinity or []),
        **(environment.variables or {}),
        **all_versions(run),
        **_hashes(run),
        **{name: str(getattr(settings, name)) for name in ("rounds", "samples", "warmup", "seed")},
        **({"rounds": "auto", "samples": "auto"} if settings.max_time_s else {}),
        "fill": settings.fill,
    }
    return {name: str(value) for name, value in known.items() if value}


def differences(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Find the facts that differ between the runs, and give each one's value in every run."""
    each = [facts(run) for run in runs]
    values = {name: [one.get(name) for one in each] for one in each for name in one}
    # A library that one run did not use is no difference between the machines.
    libraries = {name for run in runs for name in (*all_versions(run), *_hashes(run))}
    if any(run.environment.variables is None for run in runs):  # it was not yet recorded
        libraries |= {
            "affinity",
            *(name for run in runs for name in run.environment.variables or ()),
        }
    differing = {
        name: found
        for name, found in values.items()
        if len(set(found) - ({None} if name in libraries else set())) > 1
    }
    loads = [next(iter(run.environment.load_average), 0) for run in runs]
    if max(loads) - min(loads) > max(2, runs[0].environment.logical_cpus / 2):
        differing["load average"] = [str(load) for load in loads]
    return differing


def all_versions(run: Run) -> dict[str, str]:
    versions = dict(run.environment.versions)
    for case in run.cases:
        owner = f"{case.build} " if case.build else ""
        versions |= {owner + name: version for name, version in case.versions.items()}
    return versions


def _hashes(run: Run) -> dict[str, str]:
    return {
        f"{case.build or case.backend} {name} sha256": digest[:12]
        for case in run.cases
        for name, digest in case.file_hashes.items()
    }


def versions_text(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _caches(environment: Environment) -> str:
    return ", ".join(
        f"L{c.level} {f'{c.instances} x ' * (c.instances > 1)}{format_bytes(c.size_bytes)}"
        for c in environment.caches
    )


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 1024 / MIB:.1f} GiB"
