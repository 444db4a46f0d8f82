"""Cards made of host memory, under the real CuPy.

CuPy links the CUDA runtime statically, so the only seam is the table of C functions that its
`runtime` and `driver` modules export. That is an internal of the pinned version. Source still
goes through the real NVRTC, but what runs is the host build of it.
"""

import ctypes
import hashlib
import json
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from tests.standin.emulator import HostModule, build

CONTEXT_BYTES = 300 << 20
L2_BYTES = 1 << 20
EXCLUSIVE_PROCESS = 3
GRANULE = int(os.environ.get("STANDIN_GRANULE", 2 << 20))
_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "float": ctypes.c_float,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "intptr_t": ctypes.c_ssize_t,
}
_keep_alive = []


def die(message):
    """A ctypes callback cannot raise."""
    print(message, file=sys.stderr, flush=True)
    os._exit(1)


class Machine:
    def __init__(self, error):
        self.error, self.root = error, Path(os.environ["STANDIN_CARDS"])
        every = ",".join(sorted(card.name for card in self.root.glob("[0-9]")))
        self.visible = [
            int(n) for n in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",") if n
        ]
        self.current, self.blocks, self.handles = 0, {}, [None]
        self.contexts = set()
        self.recording = {}  # the launches so far, by the stream that is being captured

    def fact(self, name, ordinal=None):
        path = self.folder(ordinal) / name
        return int(path.read_text()) if path.exists() else 0

    def folder(self, ordinal=None):
        return self.root / str(self.visible[self.current if ordinal is None else ordinal])

    def users(self):
        files = (self.folder() / "used").iterdir()
        return [file for file in files if Path("/proc", file.name).exists()]

    def set_device(self, ordinal):
        """Since CUDA 12 this makes a context, which an exclusive card gives to one process."""
        self.current = ordinal
        if ordinal not in self.contexts:
            if self.fact("compute_mode") == EXCLUSIVE_PROCESS and self.users():
                die("cudaErrorDevicesUnavailable: the card is busy or unavailable")
            self.contexts.add(ordinal)
            self.log(f"context on {self.visible[ordinal]}")
            self.publish()

    def publish(self):
        self.set_device(self.current)
        taken = sum(-(-block.size // GRANULE) * GRANULE for block in self.blocks.values())
        (self.folder() / "used" / str(os.getpid())).write_text(str(CONTEXT_BYTES + taken))

    def capability(self, ordinal=None):
        return self.fact("capability", ordinal) or 86

    def source_file(self, binary):
        """On disk, because a later worker loads what an earlier one compiled."""
        return self.root / f"source-{hashlib.sha256(binary).hexdigest()}"

    def load_module(self, binary):
        """Machine code runs within its own generation; the driver compiles PTX for any later."""
        text, (kind, architecture) = json.loads(self.source_file(binary).read_text())
        other_generation = int(architecture) // 10 != self.capability() // 10
        if int(architecture) > self.capability() or (kind == "sm" and other_generation):
            die("CUDA_ERROR_NO_BINARY_FOR_GPU: no kernel image is available")
        return self.handle(text)

    def log(self, event):
        with (self.root / "events").open("a") as file:
            print(event, file=file)

    def handle(self, thing):
        self.handles.append(thing)
        return len(self.handles) - 1

    def require_on_card(self, address, size):
        assert any(0 <= address - start <= b.size - size for start, b in self.blocks.items())

    def runtime_functions(self):
        def nothing(*_):
            return None

        return {
            "getDeviceCount": self.count,
            "getDevice": lambda: self.current,
            "setDevice": self.set_device,
            "driverGetVersion": lambda: int(os.environ.get("STANDIN_DRIVER", 12090)),
            "deviceGetAttribute": lambda which, ordinal: dict(
                zip((75, 76), divmod(self.capability(ordinal), 10), strict=True)
            ).get(which, 1024),
            "deviceGetPCIBusId": lambda ordinal: f"0000:{0xA0 + self.visible[ordinal]:X}:00.0",
            "getDeviceProperties": self.properties,
            "memGetInfo": self.memory_info,
            "malloc": self.malloc,
            "free": self.free,
            "memcpy": self.memcpy,
            "memcpyAsync": lambda to, source, size, kind, stream: self.enqueue(
                stream, partial(self.memcpy, to, source, size, kind)
            ),
            "streamCreateWithPriority": lambda flags, priority: self.handle(None),
            "streamBeginCapture": lambda stream: self.recording.__setitem__(stream, []),
            "streamEndCapture": lambda stream: self.handle(self.recording.pop(stream)),
            "graphInstantiate": lambda graph: graph,
            "graphLaunch": self.replay,
            **dict.fromkeys(["streamDestroy", "graphDestroy", "graphExecDestroy"], nothing),
            "memsetAsync": self.memset,
            "eventCreateWithFlags": lambda flags: self.handle(None),
            "eventRecord": lambda event, stream: self.handles.__setitem__(
                event, time.perf_counter()
            ),
            "eventElapsedTime": lambda start, stop: (
                1e3 * (self.handles[stop] - self.handles[start])
            ),
            "streamIsCapturing": lambda stream: stream in self.recording,
            "deviceSynchronize": lambda: self.log("synchronize"),
            **dict.fromkeys(["_ensure_context", "eventSynchronize", "eventDestroy"], nothing),
        }

    def driver_functions(self):
        return {
            "moduleLoadData": self.load_module,
            "ctxGetCurrent": lambda: int(self.current in self.contexts),
            "moduleUnload": lambda module: None,
            "moduleGetFunction": self.function,
            "funcGetAttribute": lambda which, function: 1024,
            "launchKernel": self.launch,
        }

    def count(self):
        if int(os.environ.get("STANDIN_DRIVER", 12090)) < 12000:
            raise self.error(35)
        if not self.visible:
            raise self.error(100)
        return len(self.visible)

    def properties(self, ordinal):
        name = f"Stand-in {self.visible[ordinal]}".encode()
        return {
            "name": name,
            "totalGlobalMem": self.fact("total", ordinal),
            "multiProcessorCount": 4,
            "l2CacheSize": L2_BYTES,
            "major": self.capability(ordinal) // 10,
            "minor": self.capability(ordinal) % 10,
            "integrated": self.fact("integrated", ordinal),
        }

    def memory_info(self):
        self.publish()
        return self.unused_bytes() - self.fact("page_cache"), self.fact("total")

    def unused_bytes(self):
        """An integrated card counts the host's page cache as used, but can allocate in it."""
        return self.fact("total") - sum(int(file.read_text()) for file in self.users())

    def malloc(self, size):
        self.publish()
        if size > min(self.unused_bytes(), self.fact("largest_block") or size):
            return 0
        memory = np.zeros(size + 256, np.uint8)
        block = memory[-memory.ctypes.data % 256 :][:size]
        block[: 4 << 20] = 0xA5  # a process gets back what it freed, with whatever it held
        self.blocks[block.ctypes.data] = block
        self.publish()
        return block.ctypes.data

    def free(self, address):
        del self.blocks[address]
        self.publish()

    def memcpy(self, to, source, size, kind):
        for address in {1: [to], 2: [source], 3: [to, source]}[kind]:
            self.require_on_card(address, size)
        self.log(f"memcpy {kind} {size}")
        ctypes.memmove(to, source, size)

    def memset(self, address, value, size, stream):
        self.require_on_card(address, size)
        self.log("flush")

    def function(self, module, name):
        text = self.handles[module]
        return self.handle((name, text, None if "cupy/" in text else HostModule(text, self.root)))

    def launch(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        name, text, module = self.handles[function]
        declared = re.search(rf"\b{name}\((.*?)\) *{{", text, re.S)[1]
        slots = ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
        if module is None:
            work = stock_ufunc(name, declared, slots)
        else:
            assert (by, bz) == (1, 1)
            arguments = [slots[i][0] for i in range(declared.count(",") + 1)]
            work = partial(module.launch, name, (gx, gy, gz), bx, shared, arguments)
        self.log("recorded" if stream in self.recording else "launch")
        self.enqueue(stream, work)

    def enqueue(self, stream, work):
        if stream in self.recording:
            self.recording[stream].append(work)
        else:
            work()

    def replay(self, graph, stream):
        self.log(f"replay {len(self.handles[graph])}")
        for work in self.handles[graph]:
            work()


def stock_ufunc(name, declared, slots):
    """CuPy's own kernels do not build on the host, so NumPy acts on the arguments they got."""
    operation, dtypes = name.removeprefix("cupy_").split("__")
    arrays = []
    for position, axes in enumerate(map(int, re.findall(r"CArray<[\w:]+, (\d)", declared))):
        address, _, *layout = slots[position][: 2 + 2 * axes]
        first = np.frombuffer(
            (ctypes.c_char * 4).from_address(address), dtypes.split("_")[position]
        )
        arrays.append(np.lib.stride_tricks.as_strided(first, layout[:axes], layout[axes:]))
    return partial(getattr(np, operation), *arrays, casting="unsafe")


def exported(module, name):
    """The signature and address of a function that Cython modules call."""
    get_name, get = ctypes.pythonapi.PyCapsule_GetName, ctypes.pythonapi.PyCapsule_GetPointer
    get_name.restype, get_name.argtypes = ctypes.c_char_p, [ctypes.py_object]
    get.restype, get.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    signature = get_name(module.__pyx_capi__[name])
    return signature, get(module.__pyx_capi__[name], signature)


def export(module, name, function):
    new = ctypes.pythonapi.PyCapsule_New
    new.restype, new.argtypes = (
        ctypes.py_object,
        [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p],
    )
    signature, _ = exported(module, name)
    _keep_alive.append((function, signature))
    module.__pyx_capi__[name] = new(ctypes.cast(function, ctypes.c_void_p), signature, None)


def replace(module, name, function):
    """For callers in Python and for callers in Cython."""
    setattr(module, name, function)
    result, parameters = re.fullmatch(
        r"(.*?) ?\((.*)\)", exported(module, name)[0].decode()
    ).groups()
    types = [_C_TYPES[p] for p in parameters.split(", ") if p != "void" and "__pyx" not in p]
    export(module, name, ctypes.PYFUNCTYPE(_C_TYPES[result], *types)(function))


def raise_on_null(runtime, folder):
    """A ctypes callback cannot raise, so C turns malloc's null into CuPy's own error."""
    shim = """
        long (*allocate)(long);
        void (*check_status)(int, int);
        extern "C" long checked(long size) {
            const long address = allocate(size);
            if (!address) check_status(2, 0);
            return address;
        }
    """
    library = ctypes.CDLL(build(shim, folder, "-shared", "-fPIC"))
    for variable, name in (("allocate", "malloc"), ("check_status", "check_status")):
        ctypes.c_void_p.in_dll(library, variable).value = exported(runtime, name)[1]
    export(runtime, "malloc", library.checked)


def install():
    if os.environ.get("STANDIN_NO_CUPY"):
        raise ModuleNotFoundError("No module named 'cupy'", name="cupy")
    from cupy_backends.cuda.api import driver, runtime

    machine = Machine(runtime.CUDARuntimeError)
    for module, functions in (
        (runtime, machine.runtime_functions()),
        (driver, machine.driver_functions()),
    ):
        for name, function in functions.items():
            replace(module, name, function)
    raise_on_null(runtime, machine.root)
    note_sources(machine)


def note_sources(machine):
    """Which source each binary came from, and for which architecture."""
    from cupy_backends.cuda.libs import nvrtc

    texts, targets = {}, {}
    real = {name: getattr(nvrtc, name) for name in dir(nvrtc)}

    def create(text, *rest):
        texts[program := real["createProgram"](text, *rest)] = text
        return program

    def compile_program(program, options):
        targets[program] = re.search(r"-arch=(sm|compute)_(\d+)", " ".join(options)).groups()
        real["compileProgram"](program, options)

    def get(name, program):
        binary = real[name](program)
        machine.source_file(binary).write_text(json.dumps([texts[program], targets[program]]))
        return binary

    nvrtc.createProgram, nvrtc.compileProgram = create, compile_program
    nvrtc.getCUBIN, nvrtc.getPTX = partial(get, "getCUBIN"), partial(get, "getPTX")
