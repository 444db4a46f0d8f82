"""Runs the f32 and f16 add at 500M, or at the largest size at which both fit."""

import subprocess
import sys

from ggbench.backends.limits import host_memory
from ggbench.units import MIB, format_mib

FULL_SIZE_M = 500
BYTES_PER_ELEMENT = 3 * 4 + 3 * 2  # three tensors in each dtype, alive together


def size_in_m(available_bytes: int) -> int:
    usable_bytes = 0.9 * available_bytes - 400 * MIB
    return max(1, min(FULL_SIZE_M, int(usable_bytes / BYTES_PER_ELEMENT / MIB)))


def main() -> int:
    available_bytes = host_memory().available_bytes
    size = size_in_m(available_bytes)
    if size < FULL_SIZE_M:
        print(f"Only {format_mib(available_bytes)} MiB is free, so the size is {size}M, not 500M.")
    command = ["ggbench", "add", "--dtype", "f32,f16", "--size", f"{size}M"]
    print("$", *command, flush=True)
    return subprocess.call([sys.executable, "-m", *command])


if __name__ == "__main__":
    sys.exit(main())
