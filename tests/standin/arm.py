"""Runs our CPU kernels for 64-bit Arm under qemu-user. Nothing timed here means anything."""

import subprocess
from pathlib import Path

import numpy as np

from ggbench.backends.cpu.backend import CpuBackend, generate
from ggbench.backends.cpu.threads import Task
from ggbench.backends.host import HostProgram
from ggbench.ops.graph import op_of

TOOLS = ASSEMBLER, LINKER, QEMU = "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"
START = Path(__file__).with_name("arm_start.s").read_text()


class ArmBackend(CpuBackend):
    def __init__(self, target, tuning, emulated_cpu):
        self.target, self.tuning, self.emulated_cpu = target, tuning, emulated_cpu

    def prepare(self, plan, device, threads):
        module, kernels = generate(plan, self.target, self.tuning)
        calls = [
            f".quad {name}, {begin}, {end}"
            for node, stages in kernels.items()
            for name, work in stages.items()
            for begin, end in self._ranges(node, work)
        ]
        table = [f".set size_bytes, {plan.size_bytes}", ".data", "calls:", *calls, ".quad 0"]
        text = "\n".join([START, self.target.assembly(module), *table, ""])
        _run([ASSEMBLER, "-march=armv8.4-a+fp16", "-o", "kernels.o"], input=text.encode())
        _run([LINKER, "-o", "kernels", "kernels.o"])
        return ArmProgram(plan, [QEMU, "-cpu", self.emulated_cpu, Path("kernels").resolve()])

    def _ranges(self, node, work):
        """The chunks that the pool's threads would take.

        The last comes first, so that a write past a chunk's end is not mended by the next.
        """
        size_bytes = op_of(node).bytes_moved(node)
        task = Task.split(0, 0, work, size_bytes, self.tuning.threads_for(size_bytes))
        return [
            (begin, min(begin + task.chunk, share + task.share, task.units))
            for share in range(0, task.units, task.share)
            for begin in range(share, min(share + task.share, task.units), task.chunk)
        ][::-1]


class ArmProgram(HostProgram):
    def __init__(self, plan, command):
        super().__init__(plan, threads=1)
        self._command = command

    def run(self):
        self.buffer.tofile("tensors")
        with Path("tensors").open("r+b") as file:
            _run(self._command, stdin=file)
        self.buffer[:] = np.fromfile("tensors", np.uint8)


def _run(command, **options):
    done = subprocess.run(command, capture_output=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr.decode()[:2000]
