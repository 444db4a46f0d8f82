"""The backends by name. Each is imported only when chosen."""

import pkgutil
from dataclasses import dataclass

from ggbench.backends.protocol import Backend, UnavailableError
from ggbench.ops.errors import unknown


@dataclass(frozen=True)
class Entry:
    """How to make a backend, in a form that can be sent to a worker."""

    name: str
    factory: str  # module:class
    extra: str | None = None  # the pip extra that installs what it imports
    process_mib: int = 150  # what a worker takes before any tensor, for deciding what fits

    def load(self) -> Backend:
        try:
            backend: Backend = pkgutil.resolve_name(self.factory)()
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
        Entry("cpu", "ggbench.backends.cpu.backend:CpuBackend"),
        Entry("cuda", "ggbench.backends.cuda.backend:CudaBackend"),
        Entry("numpy", "ggbench.backends.peers.numpy_peer:NumpyBackend"),
        Entry("torch", "ggbench.backends.peers.torch_peer:TorchBackend", "torch", process_mib=350),
        Entry("cupy", "ggbench.backends.peers.cupy_peer:CupyBackend"),
    )
}
AUTO = "auto"


def backend_name(spelling: str) -> str:
    name = str(spelling).strip().lower()
    if name != AUTO and name not in BACKENDS:
        raise unknown("backend", str(spelling), [AUTO, *BACKENDS])
    return name


def install_command(extra: str) -> str:
    return f'In the ggbench folder run: pip install ".[{extra}]"'
