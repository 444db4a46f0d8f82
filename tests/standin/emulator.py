"""Runs our CUDA source on the host. Nothing timed here means anything."""

import ctypes
import hashlib
import os
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggbench.backends.blocks import FORMATS
from ggbench.backends.cuda import source
from ggbench.backends.cuda.kernels import LOWERINGS, all_kernels, generate
from ggbench.backends.host import HostProgram, host_device
from ggbench.backends.protocol import Backend

HERE = Path(__file__).parent
MAX_ARGUMENTS = 10
# So few that small products take both ways: whole rows in a block, and rows that blocks share.
CARD = replace(host_device(), multiprocessors=2, capability=86)


def three_axes(grid):
    return (*grid, 1, 1)[:3]


def has_barriers(text):
    return "_sync" in text or "spread_sums" in text


def build(text, folder, *flags):
    text = '#include "host_cuda.h"\n' + text.replace(source.INTRINSICS, "")
    built = Path(folder, hashlib.sha256(repr((text, flags)).encode()).hexdigest()[:16]).resolve()
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{HERE}"]
        command += ["-march=native"] * (platform.machine() == "x86_64")
        subprocess.run(
            [*command, *flags, "-xc++", "-", "-o", partial], input=text.encode(), check=True
        )
        partial.replace(built)
    return built


class HostModule:
    """Kernels in a shared library, working on this process's memory."""

    def __init__(self, text, folder):
        self._library = ctypes.CDLL(build(text, folder, "-O1", "-shared", "-fPIC"))
        self._has_barriers = has_barriers(text.replace(source.PRELUDE, ""))

    def launch(self, name, grid, threads, shared_bytes, addresses, first_block=0):
        arguments = (ctypes.c_void_p * MAX_ARGUMENTS)(*addresses)
        sizes = *three_axes(grid), threads, shared_bytes
        kernel = self._library[name]
        self._library.launch(kernel, first_block, *sizes, self._has_barriers, arguments)

    def run(self, kernel, addresses, first_block=0):
        sizes = kernel.grid, kernel.threads, kernel.shared_bytes
        self.launch(kernel.name, *sizes, addresses, first_block)


class SanitizedBackend(Backend):
    """Runs the given graphs under the address and alignment sanitizers, from one build."""

    title, lowerings, quantised = "cuda", LOWERINGS, tuple(FORMATS)
    rounds_every_step = True

    def __init__(self, graphs):
        kernels = {k.text: k for graph in graphs for k in all_kernels(graph, CARD)}.values()
        self._names = {kernel.text: f"k{n}_{kernel.name}" for n, kernel in enumerate(kernels)}
        renamed = [replace(k, text=k.text.replace(k.name, self._names[k.text])) for k in kernels]
        text = source.module_text(renamed)
        checks = "-fsanitize=address,alignment,bounds,signed-integer-overflow"
        text += '#include "sanitized_main.cpp"\n'
        self._program = build(text, ".", checks, "-fno-sanitize-recover=all", "-rdynamic")

    def devices(self):
        return [host_device()]

    def versions(self):
        return {}

    def prepare(self, plan, device, threads):
        kernels = {
            node: [replace(k, name=self._names[k.text]) for k in own]
            for node, own in generate(plan.graph, CARD).items()
        }
        return SanitizedProgram(plan, self._program, kernels)


class SanitizedProgram(HostProgram):
    def __init__(self, plan, executable, kernels):
        super().__init__(plan, threads=1)
        self._executable, self._kernels = executable, kernels

    def run(self):
        for node, kernels in self._kernels.items():
            files = [Path(f"at_{self.plan.offset(tensor)}") for tensor in (node, *node.sources)]
            for tensor, file in zip((node, *node.sources), files, strict=True):
                file.write_bytes(self.memory(tensor).tobytes())
            if scratch_bytes := kernels[0].scratch_bytes:
                files.append(Path("scratch"))
                files[-1].write_bytes(b"\xff" * scratch_bytes)
            for kernel in kernels:
                self._launch(kernel, files)
            self.write_bytes(node, 0, np.frombuffer(files[0].read_bytes(), np.uint8))

    def _launch(self, kernel, files):
        waits = int(has_barriers(kernel.text))
        numbers = *three_axes(kernel.grid), kernel.threads, kernel.shared_bytes, waits
        done = subprocess.run(
            [self._executable, kernel.name, *map(str, numbers), *files],
            capture_output=True,
            text=True,
            env={"ASAN_OPTIONS": "detect_leaks=0"},
        )
        assert done.returncode == 0, done.stderr[:2000]
