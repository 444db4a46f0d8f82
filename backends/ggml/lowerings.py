"""Our ops in ggml's builders, with what ggml cannot do and how exact it is."""

import math
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int, c_void_p
from typing import Any, ClassVar

from ggbench.backends import system
from ggbench.backends.devices import Device
from ggbench.backends.ggml.library import Library
from ggbench.backends.lowering import Lowering
from ggbench.ops.declaration import Op
from ggbench.ops.definitions import binary, reductions, unary
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.definitions.casting import Cast, Dequantise, Quantise
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.definitions.gates import Gated, Geglu, Swiglu
from ggbench.ops.definitions.pooling import Pool, Pool1d, Pool2d
from ggbench.ops.definitions.products import FOUR_BIT_FLOATS, MulMat
from ggbench.ops.definitions.reductions import SoftMax
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import FLOATS, QUANTISED, DType
from ggbench.ops.graph import op_of
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import EITHER_ZERO, Tolerance

_FAST_MATHS = Tolerance(ulps=32, absolute=2**-21)  # as its card kernels are built
_PRECISION_F32 = 10
_POOL_MODES = {"max": 0, "avg": 1}
_ROPE_MODES = {"normal": 0, "neox": 2}


class Builder(Lowering[str]):
    """Calls `ggml_BUILD(context, *operands, *arguments)`."""

    argument_types: ClassVar[Sequence[Any]] = ()

    def arguments(self, op: Any) -> Sequence[object]:
        return ()

    def call(self, library: Library, context: int, node: Tensor, operands: list[int]) -> int:
        absent = [None] * (len(op_of(node).operands) - len(operands))
        function = library.builder(self.build, len([*operands, *absent]), self.argument_types)
        return int(function(context, *operands, *absent, *self.arguments(node.op)))

    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        """What released versions accept, and then abort on or misread."""
        return iter(())

    def special_values_differ(self, node: Tensor, device: Device) -> str | None:
        if device.is_cuda:
            return "ggml's CUDA kernels are built with fast maths, which flushes subnormals"
        if device.is_card:
            return f"ggml's shaders on {device.id} need not keep subnormals, infinities or NaN"
        return self.specials


class _BinaryBuilder(Builder):
    """Builds a binary op. Only ggml's second operand tiles, so a smaller first one is repeated."""

    def call(self, library: Library, context: int, node: Tensor, operands: list[int]) -> int:
        if node.sources[0].shape != node.shape:
            operands = [library.builder("repeat", 2)(context, *operands), operands[1]]
        return super().call(library, context, node, operands)

    def refusal(self, node: Tensor, device: Device) -> str | None:
        whole, _ = self._whole_and_tile(node)
        if {whole.dtype, node.sources[0].dtype} != {node.dtype}:
            return "ggml's result takes the dtype of its first operand"
        return None

    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        whole, tile = self._whole_and_tile(node)
        if device.is_cuda and (whole.dtype, tile.dtype) == (DType.F32, DType.F16):
            yield "ggml's CUDA does not combine f32 with f16"
        if not device.is_card and tile.dtype not in (whole.dtype, DType.F32):
            yield f"ggml's CPU does not combine {whole.dtype} with {tile.dtype}"
        if not device.is_card and whole.strides[0] != 1:
            yield "ggml's CPU needs the first operand's rows contiguous"

    @staticmethod
    def _whole_and_tile(node: Tensor) -> tuple[Tensor, ...]:
        return node.sources if node.sources[0].shape == node.shape else node.sources[::-1]


class _CommutingBuilder(_BinaryBuilder):
    def call(self, library: Library, context: int, node: Tensor, operands: list[int]) -> int:
        swapped = node.sources[0].shape != node.shape
        return Builder.call(self, library, context, node, operands[::-1] if swapped else operands)


class _DivisionBuilder(_BinaryBuilder):
    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return _FAST_MATHS if device.is_card else None


class _UnaryBuilder(Builder):
    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        (x,) = node.sources
        if device.is_cuda and x.dtype is DType.BF16:
            yield "ggml's CUDA has no unary ops of bf16"
        if device.is_cuda and not x.is_contiguous:
            yield "ggml's CUDA has no unary ops of a view"
        # sqr, sqrt and log are ops of their own in ggml, whose builders take any view.
        elif x.strides[0] != 1 and not (device.is_card and self.build in ("sqr", "sqrt", "log")):
            yield "ggml's unary ops need contiguous rows"


class _InexactBuilder(_UnaryBuilder):
    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return _FAST_MATHS if device.is_card else None


class _ExpBuilder(_InexactBuilder):
    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        # CUDA's fast exponential loses more than an ulp for each unit of its argument.
        return Tolerance(128, 2**-21) if device.is_cuda else super().tolerance(node, device)


class _TanhBuilder(_InexactBuilder):
    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        # CUDA's fast tanh is one instruction, which promises 11 bits.
        return Tolerance(2**13, 2**-21) if device.is_cuda else super().tolerance(node, device)


class _ActivationBuilder(_InexactBuilder):
    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        yield from super().limits(node, device)
        if not device.is_card and node.dtype is DType.BF16:
            yield f"ggml's CPU has no {self.build} of bf16"


class _GeluBuilder(_ActivationBuilder):
    def tolerance(self, node: Tensor, device: Device) -> Tolerance:
        # On the CPU it comes from a table indexed by f16 and holding f16. CUDA uses its fast tanh.
        on_a_card = 2**-12 if device.is_cuda else 2**-19
        return Tolerance(ulps=4, absolute=2**-23, per_input=on_a_card if device.is_card else 2**-9)


class _PoolBuilder(Builder):
    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        (x,) = node.sources
        if device.is_cuda and x.dtype is DType.F16:
            yield "ggml's CUDA pools take only f32"
        if x.dtype is DType.BF16:
            yield "ggml's pools read bf16 as f16"
        if not x.is_contiguous:
            yield "ggml's pools misread permuted inputs"

    def special_values_differ(self, node: Tensor, device: Device) -> str | None:
        if isinstance(node.op, Pool) and node.op.mode == "max" and not device.is_card:
            return "ggml's max keeps a NaN only when it comes last"
        return super().special_values_differ(node, device)


class _Pool1dBuilder(_PoolBuilder):
    argument_types = (c_int,) * 4

    def arguments(self, op: Pool1d) -> Sequence[object]:
        return _POOL_MODES[op.mode], op.kernel, op.stride, op.padding


class _Pool2dBuilder(_PoolBuilder):
    argument_types = (c_int,) * 5 + (c_float,) * 2

    def arguments(self, op: Pool2d) -> Sequence[object]:
        return _POOL_MODES[op.mode], *op.kernel, *op.stride, *op.padding


class _EmbeddingBuilder(Builder):
    argument_types = c_int, c_int

    def arguments(self, op: TimestepEmbedding) -> Sequence[object]:
        return op.dim, op.max_period

    def refusal(self, node: Tensor, device: Device) -> str | None:
        assert isinstance(node.op, TimestepEmbedding)
        fits = isinstance(node.op.max_period, int) and node.op.max_period < 2**31
        return None if fits else "ggml's period is a 32-bit integer"

    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        if device.is_card and node.shape[1] > 65535:  # one block or workgroup for each
            yield "ggml's card kernels take at most 65,535 timesteps"

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return Tolerance(per_input=2**-21) if device.is_cuda else None


class _RowsBuilder(Builder):
    """Builds the ops that walk the rows of their first operand."""

    dtypes: ClassVar[Sequence[DType]] = FLOATS

    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        x = node.sources[0]
        if x.dtype not in self.dtypes:
            yield f"ggml's {self.build} takes only {' and '.join(self.dtypes)}"
        if x.strides[0] != 1:
            yield f"ggml's {self.build} needs contiguous rows"


class _SumBuilder(_RowsBuilder):
    dtypes = (DType.F32,)


class _NormBuilder(_SumBuilder):
    argument_types = (c_float,)

    def arguments(self, op: Any) -> Sequence[object]:
        return (op.eps,)

    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        yield from super().limits(node, device)
        if device.is_card and not device.is_cuda and max(node.shape[1:]) > 65535:
            yield "ggml's shaders take at most 65,535 rows of a norm on each axis"

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        # Its card kernels subtract the squared mean from the mean square.
        return Tolerance(ulps=32, per_input=2**-19) if device.is_card else None


class _SoftMaxBuilder(_SumBuilder):
    argument_types = c_float, c_float

    def arguments(self, op: SoftMax) -> Sequence[object]:
        no_alibi = 0
        return op.scale, no_alibi

    def refusal(self, node: Tensor, device: Device) -> str | None:
        for mask in node.sources[1:]:
            if mask.dtype is DType.BF16 or mask.shape[1] != node.shape[1]:
                return "ggml's mask is f16 or f32, with the first two lengths of x"
        if not all(source.is_contiguous for source in node.sources):
            return "ggml's soft_max takes no view"
        return None

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return Tolerance(ulps=32, absolute=1e-37) if device.is_card else None


class _RopeBuilder(_RowsBuilder):
    dtypes = DType.F32, DType.F16
    argument_types = c_void_p, *[c_int] * 3, *[c_float] * 6

    def arguments(self, op: Rope) -> Sequence[object]:
        no_factors, unscaled = None, (1, 0, 1, 0, 0)
        return no_factors, op.n_dims, _ROPE_MODES[op.mode], 0, op.freq_base, *unscaled

    def refusal(self, node: Tensor, device: Device) -> str | None:
        return "ggml's rope needs an even head size" if node.shape[0] % 2 else None

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return Tolerance(per_input=2**-18) if device.is_card else None


class _GateBuilder(_RowsBuilder):
    dtypes = DType.F32, DType.F16

    def refusal(self, node: Tensor, device: Device) -> str | None:
        if any(s.shape != node.shape or s.dtype is not node.dtype for s in node.sources):
            return "ggml's gates take operands of one shape and dtype"
        if not all(source.is_contiguous for source in node.sources):
            return "ggml's gates take no permuted view"
        return None

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        assert isinstance(node.op, Gated)
        return LOWERINGS[node.op.activation].tolerance(node, device)


class _GetRowsBuilder(_RowsBuilder):
    dtypes = FLOATS + QUANTISED

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return _decoding(node)


class _CastBuilder(Builder):
    def call(self, library: Library, context: int, node: Tensor, operands: list[int]) -> int:
        return library.builder("cast", 1, [c_int])(
            context, *operands, library.type_code(node.dtype)
        )

    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        (x,) = node.sources
        if x.dtype.is_quantised and node.dtype is not DType.F32:
            yield "ggml casts a quantised type only to f32"
        if node.dtype.is_quantised and x.strides[0] != 1:
            yield "ggml quantises only contiguous rows"

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        # Its vector code divides otherwise than its reference does, and rounds a tie to even.
        return Tolerance() if node.dtype.is_quantised else _decoding(node)


def _decoding(node: Tensor) -> Tolerance | None:
    """Allow for decoding a quantised source, whose scales may be applied in any order."""
    return Tolerance(ulps=2) if node.sources[0].dtype.is_quantised else None


class _ProductBuilder(Builder):
    def refusal(self, node: Tensor, device: Device) -> str | None:
        weights = node.sources[0]
        if weights.strides[0] > weights.strides[1]:  # its builder aborts
            return "ggml's mul_mat takes no transposed weights"
        return None

    def limits(self, node: Tensor, device: Device) -> Iterator[str]:
        if any(source.strides[0] != 1 for source in node.sources):
            yield "ggml's mul_mat needs contiguous rows"

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        weights, x = node.sources
        if not device.is_card:
            if weights.dtype is not DType.F16 or not system.has_f16_arithmetic():
                return None
            # It then keeps at least 32 running sums, each in f16.
            return Tolerance(per_input=max(2, math.sqrt(weights.shape[0] / 32)) * 2**-10)
        # Card kernels may multiply, and even add, in f16. One column's sum is split among many
        # threads. For several, cuBLAS may keep one running sum, whose error grows with the row.
        running_sum = math.sqrt(weights.shape[0]) * 2**-10 if x.shape[1] > 1 else 0
        on_blackwell = device.is_cuda and weights.dtype in FOUR_BIT_FLOATS and x.shape[1] > 1
        return Tolerance(per_input=max(2**-6, running_sum), four_bit_activations=on_blackwell)

    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        """Count the converted activations, and for a prompt on a card the converted weights too."""
        weights, x = node.sources
        return x.size_bytes + (4 * weights.elements if device.is_card and x.shape[1] > 8 else 0)


class _AttentionBuilder(Builder):
    argument_types = (c_float,) * 3

    def arguments(self, op: FlashAttn) -> Sequence[object]:
        no_alibi = no_soft_cap = 0
        return op.scale, no_alibi, no_soft_cap

    def call(self, library: Library, context: int, node: Tensor, operands: list[int]) -> int:
        made = super().call(library, context, node, operands)
        set_precision = getattr(library, "prec_set_acc", None) or library.flash_attn_ext_set_prec
        set_precision(made, _PRECISION_F32)  # as llama.cpp does; the function was renamed in 1.0
        return made

    def refusal(self, node: Tensor, device: Device) -> str | None:
        if any(source.strides[0] != 1 for source in node.sources[:3]):
            return "ggml's flash_attn needs contiguous rows"
        if not all(mask.is_contiguous for mask in node.sources[3:]):
            return "ggml's flash_attn takes no view as its mask"
        return None

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        if device.is_card:  # its kernels round the scaled queries and the decoded keys to f16
            return Tolerance(per_input=2**-7, per_logit=2**-9, precision=DType.F16)
        return Tolerance(precision=DType.F16) if node.sources[2].dtype is DType.F16 else None


LOWERINGS: dict[type[Op], Builder] = {
    binary.Add: _CommutingBuilder("add"),
    binary.Sub: _BinaryBuilder("sub"),
    binary.Mul: _CommutingBuilder("mul"),
    binary.Div: _DivisionBuilder("div"),
    unary.Neg: _UnaryBuilder("neg", EITHER_ZERO),
    unary.Abs: _UnaryBuilder("abs", EITHER_ZERO),
    unary.Sqr: _UnaryBuilder("sqr"),
    unary.Sqrt: _InexactBuilder("sqrt"),
    unary.Exp: _ExpBuilder("exp"),
    unary.Log: _InexactBuilder("log"),
    unary.Tanh: _TanhBuilder("tanh"),
    unary.Relu: _UnaryBuilder("relu", EITHER_ZERO, "ggml's relu turns NaN into 0"),
    unary.Sigmoid: _InexactBuilder("sigmoid"),
    unary.Silu: _ActivationBuilder("silu"),
    unary.Gelu: _GeluBuilder("gelu", specials="ggml's gelu of -inf is 0"),
    Cont: Builder("cont"),
    Pool1d: _Pool1dBuilder("pool_1d"),
    Pool2d: _Pool2dBuilder("pool_2d"),
    TimestepEmbedding: _EmbeddingBuilder("timestep_embedding"),
    GetRows: _GetRowsBuilder("get_rows"),
    reductions.RmsNorm: _NormBuilder("rms_norm"),
    reductions.Norm: _NormBuilder("norm"),
    reductions.SumRows: _SumBuilder("sum_rows"),
    SoftMax: _SoftMaxBuilder("soft_max_ext"),
    Rope: _RopeBuilder("rope_ext"),
    Swiglu: _GateBuilder("swiglu_split"),
    Geglu: _GateBuilder("geglu_split", specials="ggml's gelu of -inf is 0"),
    **dict.fromkeys((Cast, Quantise, Dequantise), _CastBuilder("cast")),
    MulMat: _ProductBuilder("mul_mat"),
    FlashAttn: _AttentionBuilder("flash_attn_ext"),
}
