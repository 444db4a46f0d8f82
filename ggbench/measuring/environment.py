"""The facts about this machine that someone needs to repeat a run."""

import platform

import numpy as np
import psutil

import ggbench
from ggbench.backends import limits, system
from ggbench.records.run import Cache, Environment


def capture_environment() -> Environment:
    memory = limits.host_memory()
    return Environment(
        processor=system.processor_name(),
        physical_cores=system.physical_cores(),
        logical_cpus=system.logical_cpus(),
        cpu_quota=limits.cpu_quota(),
        caches=[Cache(cache.level, cache.size_bytes, cache.instances) for cache in system.caches()],
        memory_total_bytes=memory.total_bytes,
        memory_available_bytes=memory.available_bytes,
        container_limit_bytes=memory.container_limit_bytes,
        huge_pages=system.huge_page_mode(),
        system=platform.platform(),
        load_average=[round(load, 2) for load in psutil.getloadavg()],
        versions={
            "ggbench": ggbench.__version__,
            "python": platform.python_version(),
            "numpy": np.__version__,
        },
    )
