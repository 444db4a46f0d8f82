"""Loads one build of ggml, and declares the functions that we call.

Structs are avoided where a function will do, because their layouts change between versions.
"""

import ctypes
import itertools
import os
import re
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ggbench.backends import system
from ggbench.backends.ggml.locate import libraries_below
from ggbench.backends.protocol import UnavailableError
from ggbench.ops.dtypes import DType

_PLAIN_CODES = {DType.F32: 0, DType.F16: 1, DType.BF16: 30, DType.I32: 26}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


class _DeviceProperties(ctypes.Structure):
    """ggml's device properties. Releases without `device_id` end before it, and leave it null."""

    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("room_for_the_rest", ctypes.c_char * 512),
    )


_DEBUG_LEVEL = 1
_P = c_void_p
# The result, then the parameters. The ops' builders declare theirs in `lowerings`.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (_P, InitParams),
    "free": (None, _P),
    "version": (c_char_p,),
    "commit": (c_char_p,),
    "type_name": (c_char_p, c_int),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "build_forward_expand": (None, _P, _P),
    "graph_n_nodes": (c_int, _P),
    "graph_node": (_P, _P, c_int),
    "graph_add_node": (None, _P, _P),
    "threadpool_params_init": (None, _P, c_int),
    "new_tensor_4d": (_P, _P, c_int, *[c_int64] * 4),
    "permute": (_P, _P, _P, *[c_int] * 4),
    "nelements": (c_int64, _P),
    "get_data": (_P, _P),
    "set_input": (None, _P),
    "set_output": (None, _P),
    "prec_set_acc": (c_bool, _P, c_int),
    "flash_attn_ext_set_prec": (None, _P, c_int),
    "log_set": (None, _P, _P),
    "gallocr_new": (_P, _P),
    "gallocr_free": (None, _P),
    "gallocr_alloc_graph": (c_bool, _P, _P),
    "gallocr_get_buffer_size": (c_size_t, _P, c_int),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "backend_buft_get_alloc_size": (c_size_t, _P, _P),
    "backend_buft_get_max_size": (c_size_t, _P),
    "backend_buft_is_host": (c_bool, _P),
    "backend_buft_name": (c_char_p, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_clear": (None, _P, ctypes.c_uint8),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_set_usage": (None, _P, c_int),
    "backend_buffer_free": (None, _P),
    "backend_dev_count": (c_size_t,),
    "backend_dev_get": (_P, c_size_t),
    "backend_dev_name": (c_char_p, _P),
    "backend_dev_description": (c_char_p, _P),
    "backend_dev_type": (c_int, _P),
    "backend_dev_memory": (None, _P, _P, _P),
    "backend_dev_get_props": (None, _P, _P),
    "backend_dev_backend_reg": (_P, _P),
    "backend_dev_buffer_type": (_P, _P),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_get_default_buffer_type": (_P, _P),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_graph_compute_async": (c_int, _P, _P),
    "backend_synchronize": (None, _P),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_cpu_buffer_from_ptr": (_P, _P, c_size_t),
    "backend_free": (None, _P),
}


def _log(level: int, text: bytes, _: object) -> None:
    """Print ggml's log without debug lines, of which there is one for each repacked tensor."""
    if level != _DEBUG_LEVEL:
        os.write(2, text)


_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, _P)(_log)


class MissingFunctionError(UnavailableError, AttributeError):
    """The build is too old to have a function or a type."""


class Library:
    """`library.free(context)` calls `ggml_free`."""

    def __init__(self, path: Path, stem: str = "ggml") -> None:
        """`stem` starts the name of each of the build's libraries."""
        self.path, self._stem = path, stem
        os.environ["GGML_NO_BACKTRACE"] = "1"  # a failed assertion would start a debugger
        try:
            # By path and first, because a moved build tree still names its old folder.
            parts = [*self._own("base"), *self._linked_backends(), path]
            self._handles = [system.load_library(part) for part in parts]
            self.log_set(_LOG, None)
            if not self.backend_dev_count():
                self._load_modules()
            names = {dtype: self.type_name(code).decode() for dtype, code in _PLAIN_CODES.items()}
        except (OSError, AttributeError) as error:
            raise UnavailableError(
                f"{path} does not load as ggml: {error}. Rebuild it for this machine."
            ) from error
        if any(name != dtype for dtype, name in names.items()):
            raise UnavailableError(f"{path} numbers its types differently. Use a newer ggml.")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in SIGNATURES:
            raise AttributeError(f"ggml_{name} has no declared signature")
        setattr(self, name, function := self._function(name, *SIGNATURES[name]))
        return function

    def builder(
        self, name: str, operands: int, argument_types: Sequence[Any] = ()
    ) -> Callable[..., int]:
        """A function that adds an op to a context."""
        return self._function(name, _P, _P, *[_P] * operands, *argument_types)

    def _function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        symbol = f"ggml_{name}"
        for handle in self._handles:
            if hasattr(handle, symbol):
                function: Callable[..., Any] = ctypes.CFUNCTYPE(result, *parameters)(
                    (symbol, handle)
                )
                return function
        raise MissingFunctionError(f"this ggml has no function {symbol}")

    def optional(self, device: int, name: str, *signature: Any) -> Callable[..., Any] | None:
        """A function that only some of ggml's backends have."""
        registry = self.backend_dev_backend_reg(device)
        address = self.backend_reg_get_proc_address(registry, f"ggml_{name}".encode())
        return ctypes.CFUNCTYPE(*signature)(address) if address else None

    def type_code(self, dtype: DType) -> int:
        if not dtype.is_quantised:
            return _PLAIN_CODES[dtype]
        # Asking for the name of a number that it lacks would abort.
        is_known = any(hasattr(handle, f"dequantize_row_{dtype}") for handle in self._handles)
        if not is_known or self.type_name(int(dtype.in_gguf)).decode() != dtype:
            raise MissingFunctionError(f"this ggml has no {dtype}")
        return int(dtype.in_gguf)

    def extra_buffer_types(self, device: int) -> list[int]:
        """List the buffer types in which the device keeps weights in a layout of its own."""
        listing = self.optional(device, "backend_dev_get_extra_bufts", ctypes.POINTER(_P), _P)
        kinds = listing(device) if listing else None
        return list(itertools.takewhile(bool, kinds)) if kinds else []

    def features(self, device: int) -> list[str]:
        listing = self.optional(device, "backend_get_features", ctypes.POINTER(_Feature), _P)
        features = listing(self.backend_dev_backend_reg(device)) if listing else None
        found: list[str] = []
        while features and (feature := features[len(found)]).name:
            value = feature.value.decode()
            found.append(feature.name.decode() + ("" if value == "1" else f"={value}"))
        return found

    def pci_bus_id(self, device: int) -> str | None:
        properties = _DeviceProperties()
        self.backend_dev_get_props(device, ctypes.addressof(properties))
        text = (properties.device_id or b"").decode(errors="replace")
        return text if re.fullmatch(r"[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.\d", text, re.I) else None

    def _own(self, name: str) -> list[Path]:
        return libraries_below(self.path.parent, f"{self._stem}-{name}")[:1]

    def _linked_backends(self) -> list[Path]:
        """The backend libraries that libggml names, and so will load, such as libggml-cpu."""
        pattern = self._stem.encode() + rb"-(\w+)\.(?:so|dll|[\d.]*dylib)"
        names = set(re.findall(pattern, self.path.read_bytes())) - {b"base"}
        return [part for name in sorted(names) for part in self._own(name.decode())]

    def _load_modules(self) -> None:
        """Load dynamic backends from beside libggml, or from bin/ if it is in src/ or lib/."""
        for folder in (self.path.parent, self.path.parent.parent / "bin"):
            if not self.backend_dev_count() and any(folder.glob(f"*{self._stem}-cpu*")):
                self.backend_load_all_from_path(os.fsencode(folder))

    def loaded_files(self) -> list[Path]:
        """Refuses a mixture of builds, which would be measured under the wrong name."""
        files = [path for path in system.mapped_files() if re.match(r"(lib)?ggml[-.]", path.name)]
        homes = self.path.parent.parent.resolve(), self.path.resolve().parent.parent
        for file in files:
            if not any(file.is_relative_to(home) for home in homes):
                raise UnavailableError(
                    f"{self.path} loaded {file}, which is another build's. "
                    "Take its folder out of LD_LIBRARY_PATH."
                )
        return files
