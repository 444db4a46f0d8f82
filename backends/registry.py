"""The backends by name. Each is imported only when chosen."""

import pkgutil
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ggbench.backends import system
from ggbench.backends.protocol import Backend, UnavailableError
from ggbench.ops.errors import unknown


@dataclass(frozen=True)
class Entry:
    """How to make a backend, in a form that can be sent to a worker."""

    name: str
    factory: str  # module:class
    extra: str | None = None  # the pip extra that installs what it imports
    process_mib: int = 150  # what a worker takes before any tensor, for deciding what fits
    compile_s: float = 0  # that a worker may stay silent, beyond the usual time
    fuses: bool = False  # whether it takes fused graphs
    repacks: bool = False  # whether it may keep weights in a layout of its own
    needs_card: bool = False
    devices_of: str = ""  # a backend with the same devices and versions that is quicker to import
    # For a ggml build or a user's kernel: the user's name for it, and the factory's arguments.
    build: str | None = None
    arguments: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()  # for its workers

    @property
    def title(self) -> str:
        return f"{self.name}:{self.build}" if self.build else self.name

    @property
    def is_ours(self) -> bool:
        return self.fuses and not self.build

    @property
    def is_users_kernel(self) -> bool:
        return self.fuses and bool(self.build)

    def load(self) -> Backend:
        try:
            backend: Backend = pkgutil.resolve_name(self.factory)(*self.arguments)
        except ModuleNotFoundError as error:
            if self.extra is None:
                raise
            raise UnavailableError(
                f"the package {error.name} is not installed. {install_command(self.extra)}"
            ) from error
        return backend


BACKENDS = {
    entry.name: entry
    for entry in (
        Entry("cpu", "ggbench.backends.cpu.backend:CpuBackend", fuses=True),
        Entry("cuda", "ggbench.backends.cuda.backend:CudaBackend", fuses=True, needs_card=True),
        Entry("numpy", "ggbench.backends.peers.numpy_peer:NumpyBackend"),
        Entry(
            "torch",
            "ggbench.backends.peers.torch_peer:TorchBackend",
            "torch",
            process_mib=350,
            environment=system.KEEP_FREED_MEMORY,
        ),
        Entry(
            "torch-compile",
            "ggbench.backends.peers.torch_compile:TorchCompileBackend",
            "torch",
            process_mib=900,
            compile_s=240,
            devices_of="torch",
            environment=system.KEEP_FREED_MEMORY,
        ),
        Entry("cupy", "ggbench.backends.peers.cupy_peer:CupyBackend", needs_card=True),
        Entry("ggml", "ggbench.backends.ggml.backend:GgmlBackend", repacks=True),
    )
}
AUTO = "auto"
AUTO_ORDER = "cuda", "cpu", "ggml", "torch", "cupy", "numpy"  # it takes the first that can run
CPU_COPY = Entry("copy", "ggbench.backends.cpu.ceiling:CpuCopyBackend")
CUDA_COPY = Entry("copy", "ggbench.backends.cuda.ceiling:CudaCopyBackend")

# Whose arrays a user's kernel gets on each backend. Our own have no array type.
ARRAY_BACKENDS = {
    "cpu": "numpy",
    "numpy": "numpy",
    "cuda": "cupy",
    "cupy": "cupy",
    "torch": "torch",
}


def ggml_build(name: str, library: str) -> Entry:
    # Else the search path would swap in another build's base and CPU libraries.
    environment = tuple(system.search_path_preferring(Path(library)).items())
    return replace(BACKENDS["ggml"], build=name, arguments=(library,), environment=environment)


def user_kernel(name: str, path: str, backend: str) -> Entry:
    factory = "ggbench.backends.user_kernel:UserKernelBackend"
    arguments = path, ARRAY_BACKENDS[backend]
    return replace(BACKENDS[backend], factory=factory, fuses=True, build=name, arguments=arguments)


def find_backend(spelling: str) -> Entry | None:
    """Look a backend up by name. `auto` gives None."""
    name = re.sub("[._]", "-", str(spelling).strip().lower())
    if name != AUTO and name not in BACKENDS:
        raise unknown("backend", str(spelling), [AUTO, *BACKENDS])
    return BACKENDS.get(name)


def install_command(extra: str) -> str:
    return f'In the ggbench folder run: pip install ".[{extra}]"'
