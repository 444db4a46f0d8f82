"""Element types. The `gguf` package knows the quantised ones, and is imported only for those."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from ggbench.ops.errors import InputError, quoted, unknown

if TYPE_CHECKING:
    import numpy as np
    from gguf import GGMLQuantizationType
    from numpy.typing import NDArray

# `--help` reads the op definitions, so they import NumPy only where they use it.
Array: TypeAlias = "NDArray[Any]"

# llama.cpp's names for whole files, and the types of their matrices, the commonest first.
_FILE_TYPES = {
    "q2_k_s": "q2_K q4_K q6_K",
    "q3_k_m": "q3_K q4_K q5_K q6_K",
    "q3_k_l": "q3_K q5_K q6_K",
    "q4_k_s": "q4_K q5_K q6_K",
    "iq2_m": "iq2_s iq3_s q4_K q5_K",
    "iq3_xs": "iq3_s iq3_xxs q4_K q6_K",
    "iq3_m": "iq3_s q4_K q6_K",
    "mxfp4_moe": "mxfp4 q8_0",
}


class Kind(Enum):
    FLOAT = auto()
    INTEGER = auto()
    QUANTISED = auto()


class DType(StrEnum):
    """A record of how values are stored, equal to its own name. Memory is counted in blocks."""

    F32 = "f32", Kind.FLOAT, 4, "float32 fp32 float single"
    F16 = "f16", Kind.FLOAT, 2, "float16 fp16 half"
    BF16 = "bf16", Kind.FLOAT, 2, "bfloat16 bfloat"
    I32 = "i32", Kind.INTEGER, 4, "int32"
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"
    Q4_1 = "q4_1"
    Q5_0 = "q5_0"
    Q5_1 = "q5_1"
    Q2_K = "q2_K"
    Q3_K = "q3_K"
    Q4_K = "q4_K"
    Q5_K = "q5_K"
    Q6_K = "q6_K"
    IQ1_S = "iq1_s"
    IQ1_M = "iq1_m"
    IQ2_XXS = "iq2_xxs"
    IQ2_XS = "iq2_xs"
    IQ2_S = "iq2_s"
    IQ3_XXS = "iq3_xxs"
    IQ3_S = "iq3_s"
    IQ4_NL = "iq4_nl"
    IQ4_XS = "iq4_xs"
    TQ1_0 = "tq1_0"
    TQ2_0 = "tq2_0"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"

    kind: Kind
    itemsize: int  # of what kernels and arrays address: an element, or a byte of a block
    other_names: str  # the first is NumPy's, CuPy's and torch's

    def __new__(cls, name: str, *record: Any) -> DType:
        dtype = str.__new__(cls, name)
        dtype._value_ = name
        dtype.kind, dtype.itemsize, dtype.other_names = record or (Kind.QUANTISED, 1, "")
        return dtype

    @classmethod
    def parse(cls, name: str, offered: Collection[DType] = ()) -> DType:
        """The dtype by any of its usual names, in any letter case.

        An error suggests only the `offered` ones, by default all.
        """
        spelling = str(name).strip().lower()
        for dtype in cls:
            if spelling in (dtype.lower(), *dtype.other_names.split()):
                return dtype
        names = [dtype.value for dtype in offered or cls]
        if (mixed := _types_of_file(spelling)) and {*mixed} <= {*names}:
            raise InputError(
                f"{quoted(str(name))} names a model file's mix of types: mostly {mixed[0]}, with "
                f"some {' and '.join(mixed[1:])}. A tensor has one, so try {','.join(mixed)}."
            )
        raise unknown("dtype", str(name), names)

    @property
    def is_quantised(self) -> bool:
        return self.kind is Kind.QUANTISED

    @property
    def in_gguf(self) -> GGMLQuantizationType:
        """The `gguf` package's name for this type. Its value is ggml's number for the type."""
        import gguf

        return gguf.GGMLQuantizationType[self.name]

    @cached_property
    def _block(self) -> tuple[int, int]:
        if not self.is_quantised:
            return 1, self.itemsize
        import gguf

        return gguf.GGML_QUANT_SIZES[self.in_gguf]

    @property
    def block_elements(self) -> int:
        return self._block[0]

    @property
    def block_bytes(self) -> int:
        return self._block[1]

    @property
    def bits_per_element(self) -> float:
        return 8 * self.block_bytes / self.block_elements

    def size_bytes(self, elements: int) -> int:
        return elements // self.block_elements * self.block_bytes

    def items(self, elements: int) -> int:
        return self.size_bytes(elements) // self.itemsize

    @property
    def long_name(self) -> str:
        return "uint8" if self.is_quantised else self.other_names.split()[0]

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype of one stored block.

        For a quantised type it is a record whose only field has the type's name.
        """
        import numpy as np

        if self.is_quantised:
            return np.dtype([(self.value, f"V{self.block_bytes}")])
        if self is DType.BF16:
            import ml_dtypes  # only here: some releases take a second to import

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.long_name)

    def encoded(self, values: Array) -> Array:
        """Convert values to storage. A float rounds as in a kernel: to f32, then to this dtype."""
        import numpy as np

        with np.errstate(all="ignore"):
            if self.kind is not Kind.INTEGER:
                values = values.astype(np.float32, copy=False)
            if not self.is_quantised:
                return values.astype(self.numpy, copy=False)
            import gguf

            return gguf.quantize(values.ravel(), self.in_gguf).view(self.numpy)

    @staticmethod
    def decoded(stored: Array) -> Array:
        """Convert stored values to f64. Each quantised block becomes a row of the array."""
        import numpy as np

        with np.errstate(all="ignore"):  # signalling NaNs, and scales that are not finite
            if stored.dtype.names:
                import gguf

                dtype = DType(stored.dtype.names[0])
                flat = gguf.dequantize(np.ascontiguousarray(stored).view(np.uint8), dtype.in_gguf)
                stored = flat.reshape(len(stored), dtype.block_elements)
            return stored.astype(np.float64)


FLOATS = tuple(dtype for dtype in DType if dtype.kind is Kind.FLOAT)
QUANTISED = tuple(dtype for dtype in DType if dtype.is_quantised)


def bits(values: Array) -> Array:
    """The same memory as unsigned integers, or raw blocks, for comparing and copying exactly."""
    return values.view(f"{'V' if values.dtype.names else 'u'}{values.itemsize}")


def dtype_label(dtypes: Iterable[DType]) -> str:
    """Spell dtypes as `--dtype` takes them: `f32`, or `f16:f32` where they differ."""
    names = [dtype.value for dtype in dtypes]
    return ":".join(names) if len(set(names)) > 1 else names[0]


def any_of(dtypes: Collection[DType]) -> str:
    """Join the dtypes with "or", for a message."""
    if set(QUANTISED) <= set(dtypes):
        return " or ".join([*(d for d in dtypes if not d.is_quantised), "a quantised type"])
    return " or ".join(dtypes)


def _types_of_file(name: str) -> list[str]:
    if sized := re.fullmatch(r"(?:ud-)?q([2-6])_k_(?:s|m|l|xl)", name):
        usual = f"q{sized[1]}_K {'q8_0' if sized[1] == '6' else 'q6_K'}"
        return _FILE_TYPES.get(name, usual).split()
    return _FILE_TYPES.get(name, "").split()
