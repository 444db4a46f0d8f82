"""An add of your own for the CPU: NumPy on one slice for each thread.

ggbench add --backend cpu --kernel-file mine=examples/kernel_cpu.py
ggbench check --op add --kernel-file mine=examples/kernel_cpu.py
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

pool = functools.cache(ThreadPoolExecutor)  # made on the first call, which is a warm-up


def kernel(out: np.ndarray, a: np.ndarray, b: np.ndarray, threads: int) -> None:
    if a.shape != b.shape or not (a.flags.c_contiguous and b.flags.c_contiguous):
        raise NotImplementedError("only contiguous tensors of one shape")  # so: unsupported
    if a.dtype != b.dtype:
        raise NotImplementedError("only one dtype")
    slices = (np.array_split(array.reshape(-1), threads) for array in (a, b, out))
    list(pool(threads).map(np.add, *slices))
