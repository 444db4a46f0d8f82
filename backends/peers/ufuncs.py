"""Our ops in the array functions that NumPy and CuPy share."""

import operator
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, TypeAlias

from ggbench.backends.devices import Device
from ggbench.backends.lowering import Lowering, lowering_of
from ggbench.backends.peers.layout import Layout, broadcast_layouts, product_layouts, row_layouts
from ggbench.backends.protocol import Backend, Step, in_sequence
from ggbench.ops.declaration import Op
from ggbench.ops.definitions import binary, unary
from ggbench.ops.definitions.casting import Cast
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.definitions.gates import Geglu, Swiglu
from ggbench.ops.definitions.products import MulMat
from ggbench.ops.definitions.reductions import SumRows
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import Term, evaluate
from ggbench.ops.graph import Graph
from ggbench.ops.rowwise import RowOp
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import EITHER_ZERO, Tolerance

Arrays: TypeAlias = Callable[[Layout], Any]
Build: TypeAlias = Callable[[ModuleType, Arrays, Tensor], Step]  # from NumPy or CuPy itself
_ALIASES = {"div": "truediv", "decay": "exp", "rough_decay": "exp"}  # of a formula's primitives


def _broadcast(array: Arrays, node: Tensor) -> list[Any]:
    """Make arrays that broadcast together: the result, and then the operands."""
    result, operands = broadcast_layouts(node)
    return [array(layout) for layout in (result, *operands)]


def _ufunc(name: str) -> Lowering[Build]:
    def build(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
        out, *operands = _broadcast(array, node)
        call = partial(getattr(xp, name), *operands, out)
        if any(source.dtype is not node.dtype for source in node.sources):
            return partial(call, dtype=xp.float32, casting="unsafe")
        return call

    return Lowering(build)


def _copy(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
    return partial(xp.copyto, *_broadcast(array, node))


def _relu(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
    out, x = _broadcast(array, node)
    return partial(xp.maximum, x, xp.zeros((), out.dtype), out=out)


def _written_out(per_input: float = 0) -> Lowering[Build]:
    """Lower an op that has no ufunc as users would: by writing its formula out, in f32."""

    def build(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
        op = node.op
        assert isinstance(op, Elementwise)
        out, *operands = _broadcast(array, node)
        return lambda: out.__setitem__(..., _compose(xp, op.formula, *operands))

    bound = Tolerance(ulps=8, absolute=1e-36, per_input=per_input)
    return Lowering(build, bound, scratch_per_element=3 * 4)


def _compose(xp: ModuleType, formula: Term, *operands: Any) -> Any:
    """Evaluate a formula, keeping only the temporaries still needed, as a line of NumPy does."""

    def apply(term: Term, arguments: list[Callable[[], Any]]) -> Callable[[], Any]:
        if term.primitive == "constant":
            return lambda: term.literal
        if term.primitive.endswith("logistic_divisor"):
            return lambda: 1 + xp.exp(arguments[0]())
        if holds := {"below": operator.lt, "at_most": operator.le}.get(term.primitive):
            a, b, x, y = arguments
            return lambda: xp.where(holds(a(), b()), x(), y())
        name = _ALIASES.get(term.primitive, term.primitive)
        function = getattr(operator, name, None) or getattr(xp, name)
        return lambda: function(*(argument() for argument in arguments))

    widened: list[Callable[[], Any]] = [
        cache(partial(x.astype, xp.float32, copy=False)) for x in operands
    ]
    return evaluate([formula], widened, apply)[0]()


def _rows(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
    assert isinstance(node.op, RowOp)
    formula, (out, *operands) = node.op.formula(node), map(array, row_layouts(node))

    def run() -> None:
        value = _compose(xp, formula.before, *operands)
        for each in formula.reductions:
            total = getattr(xp, each.kind)(_compose(xp, each.term, value), axis=-1, keepdims=True)
            value = _compose(xp, each.update, value, _compose(xp, each.factor, total))
        out[...] = value

    return run


def _sum(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
    out, x = map(array, row_layouts(node))
    total = partial(xp.sum, x, axis=-1, dtype=xp.float32, keepdims=True)
    return lambda: out.__setitem__(..., total())


def _cast(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
    return partial(xp.copyto, *_broadcast(array, node), casting="unsafe")


def _get_rows(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
    out, table, ids = (array(Layout.of(each))[0, 0] for each in (node, *node.sources))
    if table.dtype != out.dtype:
        return lambda: out.__setitem__(..., table[ids[0]])
    unbuffered = {"mode": "clip"} if xp.__name__ == "numpy" else {}
    return partial(table.take, ids[0], axis=0, out=out, **unbuffered)


def _embedding(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
    op, out, t = node.op, array(Layout.of(node))[0, 0], array(Layout.of(node.sources[0]))
    assert isinstance(op, TimestepEmbedding)
    cosines, sines = out[:, : op.half], out[:, op.half : 2 * op.half]
    frequencies = xp.asarray(op.frequencies().astype("float32"))
    angles = xp.empty(cosines.shape, "float32")
    steps = [
        partial(xp.multiply, t.reshape(-1, 1), frequencies, angles),
        partial(xp.cos, angles, cosines),
        partial(xp.sin, angles, sines),
    ]
    if op.dim % 2:
        steps.append(partial(out[:, -1].fill, 0))
    return in_sequence(steps)


def _product(xp: ModuleType, array: Arrays, node: Tensor) -> Step:
    """Multiply matrices. NumPy's BLAS has only f32, so each call widens others. cuBLAS has f16."""
    out, weights, x = map(array, product_layouts(node))
    turned = weights.swapaxes(-1, -2)
    if xp.__name__ == "cupy" and node.sources[0].dtype is DType.F16:
        return lambda: out.__setitem__(..., xp.matmul(x.astype(weights.dtype), turned))
    return lambda: xp.matmul(x, turned.astype(xp.float32, copy=False), out=out)


class _Product(Lowering[Build]):
    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        in_f16 = device.is_card and node.sources[0].dtype is DType.F16
        return Tolerance(per_input=2**-10, precision=DType.F16) if in_f16 else None

    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        weights, x = node.sources
        is_plain = weights.dtype is DType.F32 and weights.is_contiguous
        return x.size_bytes + node.size_bytes + (0 if is_plain else 4 * weights.elements)


LOWERINGS: dict[type[Op], Lowering[Build]] = {
    binary.Add: _ufunc("add"),
    binary.Sub: _ufunc("subtract"),
    binary.Mul: _ufunc("multiply"),
    binary.Div: _ufunc("divide"),
    unary.Neg: _ufunc("negative"),
    unary.Abs: _ufunc("absolute"),
    unary.Sqr: _ufunc("square"),
    unary.Sqrt: _ufunc("sqrt"),
    unary.Exp: _ufunc("exp"),
    unary.Log: _ufunc("log"),
    unary.Tanh: _ufunc("tanh"),
    unary.Relu: Lowering(_relu, EITHER_ZERO),
    unary.Sigmoid: _written_out(),
    unary.Silu: _written_out(),
    unary.Gelu: _written_out(per_input=2**-23),
    Swiglu: _written_out(),
    Geglu: _written_out(per_input=2**-23),
    RowOp: Lowering(_rows, scratch_per_element=3 * 4),
    SumRows: Lowering(_sum),
    Cast: Lowering(_cast),
    GetRows: Lowering(_get_rows, scratch_per_element=2),
    MulMat: _Product(_product),
    Cont: Lowering(_copy),
    TimestepEmbedding: Lowering(_embedding, scratch_per_element=2),
}


class UfuncBackend(Backend):
    lowerings = LOWERINGS

    def scratch_bytes(self, graph: Graph, device: Device) -> int:
        """The most that any step needs, since its temporaries are gone before the next step."""
        return max((self._lowering(n).scratch_bytes(n, device) for n in graph.nodes), default=0)


def stock_steps(xp: ModuleType, array: Arrays, graph: Graph) -> list[Step]:
    return [lowering_of(LOWERINGS, node).build(xp, array, node) for node in graph.nodes]
