"""Backends with one fault each. `python -m tests.fakes ARGS` is ggbench with them registered."""

import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np

from ggbench.backends import registry
from ggbench.backends.ggml.backend import GgmlBackend
from ggbench.backends.ggml.library import Library
from ggbench.backends.ggml.locate import default_library, find_library
from ggbench.backends.ggml.lowerings import LOWERINGS, Builder
from ggbench.backends.peers.numpy_peer import NumpyBackend, NumpyProgram
from ggbench.ops.definitions.unary import Neg, Silu


class FaultyProgram(NumpyProgram):
    def __init__(self, plan, fault):
        super().__init__(plan, threads=1)
        self.fault = fault

    def allocate(self):
        super().allocate()
        out = self.plan.graph.results[0]
        correct, result = self.run, self.read(out, 0, out.elements)
        self.run = lambda: self.fault(correct, result)


class Faulty(NumpyBackend):
    def prepare(self, plan, device, threads):
        return FaultyProgram(plan, self.fault)


class OffByOneBit(Faulty):
    def fault(self, correct, result):
        correct()
        result.view(np.uint8)[-result.itemsize] ^= 1


class Idle(Faulty):
    def fault(self, correct, result):
        pass


class Killed(Faulty):
    def fault(self, correct, result):
        os.kill(os.getpid(), signal.SIGKILL)


class Aborts(Faulty):
    def fault(self, correct, result):
        os.write(2, b"assertion failed: rows are contiguous\n")
        os.abort()


class AbortsWhenLarge(Faulty):
    def fault(self, correct, result):
        correct() if len(result) < 10_000 else os.abort()


class Overruns(Faulty):
    def fault(self, correct, result):
        correct()
        ctypes.memset(result.ctypes.data + result.nbytes, 0, 1)


class RecklessGgml(GgmlBackend):
    def unsupported(self, graph, device):
        return None


class VulkanOnACard(GgmlBackend):
    """Its Vulkan device has the PCI id that the library `props.so` gives."""

    def __init__(self):
        get_props = ctypes.CDLL("./props.so").get_props
        get_props.argtypes = [ctypes.c_void_p] * 2
        Library.backend_dev_get_props = get_props
        super().__init__(str(find_library(Path(os.environ["GGBENCH_TEST_VULKAN_GGML"]))))


class GgmlWithoutF16(GgmlBackend):
    """As if released versions had no f16 silu, which the installed one does have."""

    def __init__(self, path=None):
        class Limited(type(LOWERINGS[Silu])):
            def limits(self, node, device):
                yield from super().limits(node, device)
                if node.dtype == "f16":
                    yield "ggml has no silu of f16"

        LOWERINGS[Silu] = Limited("silu")
        super().__init__(path)


class GgmlThatLearntF16(GgmlWithoutF16):
    def __init__(self):
        super().__init__(str(default_library()))


class OlderGgml(GgmlBackend):
    def __init__(self):
        LOWERINGS[Neg] = Builder("not_yet_written")
        super().__init__()


class Raises(Faulty):
    def fault(self, correct, result):
        raise ZeroDivisionError("no lanes")


class Hangs(Faulty):
    """On large tensors only, so that a sweep gets some way first."""

    def fault(self, correct, result):
        correct()
        if len(result) > 1000:
            Path("hanging.pid").write_text(str(os.getpid()))
            time.sleep(600)


class Chatty(Faulty):
    def prepare(self, plan, device, threads):
        os.write(1, b"native chatter\n")
        return NumpyProgram(plan, threads)


class Greedy(Faulty):
    def fault(self, correct, result):
        np.ones(64 << 20, np.uint8)
        correct()


class Logs(Faulty):
    def fault(self, correct, result):
        with Path("calls.log").open("a") as log:
            print(os.getpid(), "start", file=log, flush=True)
            time.sleep(0.025)
            correct()
            print(os.getpid(), "end", file=log, flush=True)


class Refuses(NumpyBackend):
    def unsupported(self, graph, device):
        return "it only does convolutions"


ENTRIES = [
    registry.Entry(kind.__name__.lower(), f"tests.fakes:{kind.__name__}")
    for kind in (
        *Faulty.__subclasses__(),
        Refuses,
        RecklessGgml,
        VulkanOnACard,
        GgmlWithoutF16,
        OlderGgml,
    )
] + [
    registry.Entry("ggmlthatlearntf16", "tests.fakes:GgmlThatLearntF16", build="branch"),
    registry.Entry("absent", "no_such_package:Backend", extra="absent"),
]

if __name__ == "__main__":
    from ggbench.cli.main import main

    registry.BACKENDS.update({entry.name: entry for entry in ENTRIES})
    main()
