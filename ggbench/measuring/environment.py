"""The facts about this machine that someone needs to repeat a run."""

import os
import platform
import re

import numpy as np
import psutil

import ggbench
from ggbench.backends import limits, system
from ggbench.records.run import Cache, Environment

_CHANGES_SPEED = re.compile(
    r"(G?OMP|KMP|MKL|DNNL|ONEDNN|ATEN|PYTORCH|TORCHINDUCTOR|NPY|NUMBA|GGML|MALLOC|CUPY)_[A-Z_]+"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_\w+|LAUNCH_BLOCKING|MODULE_LOADING|MPS_\w+)"
    r"|GLIBC_TUNABLES|LD_PRELOAD|LP_NUM_THREADS"
)
_MAY_BE_SECRET = re.compile("TOKEN|KEY|SECRET|PASS")  # runs are shared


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
        variables={
            name: value.encode(errors="replace").decode()
            for name, value in sorted(os.environ.items())
            if _CHANGES_SPEED.match(name) and not _MAY_BE_SECRET.search(name)
        },
        affinity=system.affinity(),
    )
