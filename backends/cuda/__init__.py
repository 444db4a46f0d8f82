"""Kernels generated as CUDA source, compiled by NVRTC and launched through CuPy."""
