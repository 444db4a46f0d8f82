"""Element types."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Any, TypeAlias

from ggbench.ops.errors import unknown

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# `--help` reads the op definitions, so they import NumPy only where they use it.
Array: TypeAlias = "NDArray[Any]"


class DType(StrEnum):
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"

    @classmethod
    def parse(cls, name: str) -> DType:
        """The dtype by any of its usual names, in any letter case."""
        spelling = str(name).strip().lower()
        for dtype, spellings in _SPELLINGS.items():
            if spelling in spellings:
                return dtype
        raise unknown("dtype", str(name), [dtype.value for dtype in cls])

    @property
    def itemsize(self) -> int:
        return 4 if self is DType.F32 else 2

    @property
    def long_name(self) -> str:
        """The name that NumPy, CuPy and torch use."""
        return _SPELLINGS[self][0]

    @property
    def numpy(self) -> np.dtype[Any]:
        import numpy as np

        if self is DType.BF16:
            import ml_dtypes  # only here: some releases take a second to import

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.long_name)

    def narrow(self, values: Array) -> Array:
        """Round as a kernel does: to f32, then to this dtype."""
        import numpy as np

        with np.errstate(all="ignore"):
            return values.astype(np.float32, copy=False).astype(self.numpy, copy=False)


def bits(values: Array) -> Array:
    """The same memory as unsigned integers, for comparing and copying exactly."""
    return values.view(f"u{values.itemsize}")


_SPELLINGS = {
    DType.F32: ("float32", "f32", "fp32", "float", "single"),
    DType.F16: ("float16", "f16", "fp16", "half"),
    DType.BF16: ("bfloat16", "bf16", "bfloat"),
}
