"""Writes stand-ins: a model's header, followed by made-up weights or by a hole."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from ggbench.files import create_folder
from ggbench.model.header import Header, StoredTensor, StoredType
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError
from ggbench.ops.repetition import prime_from
from ggbench.units import format_bytes
from ggbench.worker.inputs import blocks_of_size

_PATTERN_BYTES = 8 << 20
_SPARE_DISK_BYTES = 1 << 30
_MATRIX_PEAK, _EMBEDDING_PEAK = 2**-4, 1.0


class ModelFile:
    """An open file, with the path by which llama.cpp's programs are to open it."""

    def __init__(self, file: IO[bytes], path: str, folder: Path | None = None) -> None:
        """`path` is relative to `folder`."""
        self.file, self.path, self.folder = file, path, folder

    @classmethod
    def of_user(cls, path: Path) -> "ModelFile":
        """Open a user's file. llama-bench splits a path at commas, so it gets the shortest one."""
        file = path.open("rb")
        if "," in path.name and sys.platform != "win32":
            return cls(file, f"/dev/fd/{file.fileno()}")
        return cls(file, f"./{path.name}", path.parent)

    def close(self) -> None:
        self.file.close()


class Scratch:
    """Makes temporary files without names, so none is left behind however this process ends."""

    def __init__(self, folder: Path, seed: int = 0) -> None:
        create_folder(folder, "Choose another --scratch folder.")
        self._folder, self._seed = folder.absolute(), seed

    @property
    def free_bytes(self) -> int:
        return max(0, shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES)

    def empty(self) -> ModelFile:
        if sys.platform == "win32":  # other programs cannot open a file that is due to be deleted
            named = tempfile.NamedTemporaryFile(dir=self._folder, delete=False)  # noqa: SIM115
            atexit.register(os.unlink, named.name)
            return ModelFile(named, Path(named.name).name, self._folder)
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        return ModelFile(file, f"/dev/fd/{file.fileno()}")

    def sparse(self, header: Header) -> ModelFile:
        """Write a sparse file, enough to ask for sizes. It takes no more disk than its header."""
        made = self.empty()
        made.file.write(header.encoded())
        made.file.truncate(header.file_bytes)
        made.file.flush()
        return made

    def filled(self, header: Header, on_progress: Callable[[float], None]) -> ModelFile:
        """Write a file with random weights, for timing.

        With zeros, every token would go to the same experts.
        """
        if (size_bytes := header.file_bytes) > self.free_bytes:
            raise InputError(
                f"a stand-in of {format_bytes(size_bytes)} does not fit in {self._folder}, which "
                f"can spare {format_bytes(self.free_bytes)}. Free some, or name another --scratch."
            )
        made, chance = self.empty(), np.random.default_rng(self._seed)
        made.file.write(header.encoded())
        for name, tensor in header.tensors.items():
            pattern, left = _weights(name, tensor, self._seed), tensor.size_bytes
            # Each tensor starts at another place, so that no two layers or experts are alike.
            start = tensor.kind.size_bytes * int(
                chance.integers(len(pattern) // tensor.kind.size_bytes)
            )
            while left:
                left -= made.file.write(pattern[start : start + left])
                start = 0
                on_progress(made.file.tell() / size_bytes)
            made.file.write(bytes(header.padded(tensor.size_bytes) - tensor.size_bytes))
        made.file.flush()
        os.fsync(made.file.fileno())  # else the system would write it out while we time
        return made


def _weights(name: str, tensor: StoredTensor, seed: int) -> memoryview:
    """Bytes to repeat, which keep the activations finite and of ordinary size."""
    kind = tensor.kind
    if kind.name in ("i8", "i16", "i32", "i64"):  # indexes
        return np.arange(tensor.shape[0], dtype=f"i{kind.size_bytes}").view(np.uint8).data
    constant = None
    if name.endswith(".ssm_a"):  # a state must decay
        constant = -1.0
    elif name.endswith(".bias"):
        constant = 0.01
    elif tensor.elements == tensor.shape[0] or "norm" in name:
        constant = 1.0
    if constant and kind.name in ("f32", "f16", "bf16"):
        return DType(kind.name).encoded(np.full(4096, constant)).view(np.uint8).data
    # A token's own embedding stands out from what the layers add, so tokens choose other experts.
    return _random_weights(kind, _EMBEDDING_PEAK if "embd" in name else _MATRIX_PEAK, seed)


@functools.cache
def _random_weights(kind: StoredType, peak: float, seed: int) -> memoryview:
    chance = np.random.default_rng(seed)
    count = prime_from(_PATTERN_BYTES // kind.size_bytes)
    dtype = next((each for each in DType if each.lower() == kind.name), None)
    if dtype is None:  # any two of these bytes are a small f16, wherever a block keeps its scale
        return chance.integers(0x10, 0x24, count * kind.size_bytes, np.uint8).data
    if dtype.is_quantised:
        some = blocks_of_size(dtype, 499, (peak / 2, peak * 2), chance)
        return some[chance.integers(len(some), size=count)].view(np.uint8).data
    return dtype.encoded(chance.normal(0, peak / 3, count)).view(np.uint8).data
