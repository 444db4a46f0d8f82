"""An f32 add of your own for a card: a CuPy raw kernel with a thread for each element.

ggbench add --backend cuda --kernel-file mine=examples/kernel_cuda.py
"""

import cupy

THREADS = 256
add = cupy.RawKernel(
    r"""
    extern "C" __global__ void add(float* out, const float* a, const float* b, long long count) {
        const long long i = (long long)blockIdx.x * 256 + threadIdx.x;
        if (i < count) out[i] = a[i] + b[i];
    }
    """,
    "add",
)


def kernel(out: cupy.ndarray, a: cupy.ndarray, b: cupy.ndarray) -> None:
    if any(
        x.dtype != "float32" or x.shape != out.shape or not x.flags.c_contiguous for x in (a, b)
    ):
        raise NotImplementedError("only contiguous f32 tensors of one shape")  # so: unsupported
    blocks = (out.size + THREADS - 1) // THREADS
    add((blocks,), (THREADS,), (out, a, b, out.size))
