"""Our ops in the array functions that NumPy and CuPy share."""

import operator
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ggbench.backends.peers.layout import Layout, broadcast_layouts
from ggbench.backends.protocol import Step, in_sequence
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.embedding import TimestepEmbedding
from ggbench.ops.formula import Term, evaluate
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.pooling import Pool
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance

_UFUNCS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negative",
    "abs": "absolute",
    "sqr": "square",
    "sqrt": "sqrt",
    "exp": "exp",
    "log": "log",
    "tanh": "tanh",
}
_COMPOSED = ("sigmoid", "silu", "gelu")  # no ufunc: users write the formula out


def unsupported(library: str, graph: Graph) -> str | None:
    pools = any(isinstance(node.op, Pool) for node in graph.nodes)
    return f"{library} has no pooling operator" if pools else None


def scratch_bytes(graph: Graph) -> int:
    per_element = dict.fromkeys(_COMPOSED, 3 * 4) | {TimestepEmbedding.name: 2}
    return max(node.elements * per_element.get(op_of(node).name, 0) for node in graph.nodes)


def tolerance(node: Tensor) -> Tolerance | None:
    name = op_of(node).name
    if name in _COMPOSED:
        return Tolerance(ulps=8, absolute=1e-36, per_input=2**-23 * (name == "gelu"))
    return Tolerance() if name == "relu" else None  # the sign of a zero is not checked


def ufunc_step(xp: ModuleType, array: Callable[[Layout], Any], node: Tensor) -> Step:
    if isinstance(node.op, TimestepEmbedding):
        return _embedding(xp, node.op, array(Layout.of(node)), array(Layout.of(node.sources[0])))
    result, layouts = broadcast_layouts(node)
    out, operands, name = array(result), [array(layout) for layout in layouts], op_of(node).name
    if not isinstance(node.op, Elementwise):
        return partial(xp.copyto, out, *operands)
    if name in _COMPOSED:
        return partial(_compose, xp, node.op.formula, out, *operands)
    if name == "relu":
        return partial(xp.maximum, *operands, xp.zeros((), out.dtype), out=out)
    call = partial(getattr(xp, _UFUNCS[name]), *operands, out)
    if any(source.dtype is not node.dtype for source in node.sources):
        return partial(call, dtype=xp.float32, casting="unsafe")
    return call


def _compose(xp: ModuleType, formula: Term, out: Any, x: Any) -> None:
    """Only temporaries that are still needed stay alive, as in a line of NumPy."""

    def apply(term: Term, arguments: list[Callable[[], Any]]) -> Callable[[], Any]:
        if term.primitive == "constant":
            return lambda: term.literal
        if term.primitive == "logistic_divisor":
            return lambda: 1 + xp.exp(arguments[0]())
        function = getattr(operator, term.primitive.replace("div", "truediv"))
        return lambda: function(*(argument() for argument in arguments))

    widened = x.astype(xp.float32, copy=False)
    out[...] = evaluate([formula], [lambda: widened], apply)[0]()


def _embedding(xp: ModuleType, op: TimestepEmbedding, out: Any, t: Any) -> Step:
    cosines, sines = out[0, 0, :, : op.half], out[0, 0, :, op.half : 2 * op.half]
    frequencies = xp.asarray(op.frequencies().astype("float32"))
    angles = xp.empty(cosines.shape, "float32")
    steps = [
        partial(xp.multiply, t.reshape(-1, 1), frequencies, angles),
        partial(xp.cos, angles, cosines),
        partial(xp.sin, angles, sines),
    ]
    return in_sequence(steps + [partial(out[..., -1].fill, 0)] * (op.dim % 2))
