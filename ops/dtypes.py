"""Element types."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Any, TypeAlias

from ggbench.ops.errors import unknown

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# `--help` reads the op definitions, so they import NumPy only where they use it.
Array: TypeAlias = "NDArray[Any]"


class Kind(Enum):
    FLOAT = auto()
    INTEGER = auto()


class DType(StrEnum):
    """A record of how values are stored, equal to its own name. Memory is counted in blocks."""

    F32 = "f32", Kind.FLOAT, 1, 4, "float32 fp32 float single"
    F16 = "f16", Kind.FLOAT, 1, 2, "float16 fp16 half"
    BF16 = "bf16", Kind.FLOAT, 1, 2, "bfloat16 bfloat"
    I32 = "i32", Kind.INTEGER, 1, 4, "int32"

    kind: Kind
    block_elements: int
    block_bytes: int
    other_names: str  # the first is NumPy's, CuPy's and torch's

    def __new__(cls, name: str, *record: Any) -> DType:
        dtype = str.__new__(cls, name)
        dtype._value_ = name
        dtype.kind, dtype.block_elements, dtype.block_bytes, dtype.other_names = record
        return dtype

    @classmethod
    def parse(cls, name: str) -> DType:
        """The dtype by any of its usual names, in any letter case."""
        spelling = str(name).strip().lower()
        for dtype in cls:
            if spelling in (dtype, *dtype.other_names.split()):
                return dtype
        raise unknown("dtype", str(name), [dtype.value for dtype in cls])

    def size_bytes(self, elements: int) -> int:
        return elements // self.block_elements * self.block_bytes

    @property
    def itemsize(self) -> int:
        """For code that addresses single elements."""
        assert self.block_elements == 1
        return self.block_bytes

    @property
    def long_name(self) -> str:
        return self.other_names.split()[0]

    @property
    def numpy(self) -> np.dtype[Any]:
        """Of one stored block."""
        import numpy as np

        if self is DType.BF16:
            import ml_dtypes  # only here: some releases take a second to import

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.long_name)

    def encoded(self, values: Array) -> Array:
        """As they are stored. A float rounds as in a kernel: to f32, then to this dtype."""
        import numpy as np

        with np.errstate(all="ignore"):
            if self.kind is Kind.FLOAT:
                values = values.astype(np.float32, copy=False)
            return values.astype(self.numpy, copy=False)

    @staticmethod
    def decoded(stored: Array) -> Array:
        """As f64."""
        import numpy as np

        with np.errstate(invalid="ignore"):  # signalling NaNs
            return stored.astype(np.float64)


FLOATS = tuple(dtype for dtype in DType if dtype.kind is Kind.FLOAT)


def bits(values: Array) -> Array:
    """The same memory as unsigned integers, for comparing and copying exactly."""
    return values.view(f"u{values.itemsize}")


def dtype_label(dtypes: Iterable[DType]) -> str:
    """As `--dtype` takes them: `f32`, or one each where they differ: `f16:f32`."""
    names = [dtype.value for dtype in dtypes]
    return ":".join(names) if len(set(names)) > 1 else names[0]
