"""The kernel for pools: a thread for each result, with the window's size as constants."""

from ggbench.backends.cuda.source import KernelSource, float_literal, indented, thread_kernel
from ggbench.ops.definitions.pooling import Pool, Window
from ggbench.ops.tensors import Tensor

_MAX_UNROLLED_TAPS = 8  # along one axis


def pool_kernel(name: str, node: Tensor) -> KernelSource:
    op, (source,) = node.op, node.sources
    assert isinstance(op, Pool)
    (width, height, depth, _), strides = node.shape, source.strides
    take = "total + x" if op.mode == "avg" else "x > total || x != x ? x : total"
    tap = [
        f"const index at = (index)r * {strides[1]} + (index)c * {strides[0]};",
        f"const float x = widen_{source.dtype}(in0[at]);",
        f"total = {take};",
        "++count;",
    ]
    divisor = (
        "(count ? count : 1)" if op.is_1d else float_literal(op.columns.kernel * op.rows.kernel)
    )
    body = [
        f"const index column = thread % {width}, row = thread / {width} % {height};",
        f"const index plane = thread / {width * height};",
        f"in0 += plane % {depth} * {strides[2]} + plane / {depth} * {strides[3]};",
        f"float total = {float_literal(op.start)};",
        "[[maybe_unused]] index count = 0;",
        *_taps(
            "r",
            "row",
            op.rows,
            source.shape[1],
            _taps("c", "column", op.columns, source.shape[0], tap),
        ),
        f"out[thread] = narrow_f32({f'total / {divisor}' if op.mode == 'avg' else 'total'});",
    ]
    return thread_kernel(name, node, node.elements, body)


def _taps(position: str, output: str, window: Window, length: int, body: list[str]) -> list[str]:
    """Runs `body` at each `position` of the window that is not padding."""
    kind = "index" if length + 2 * window.padding <= 2**30 else "i64"
    start = f"{position}_start"
    lines = [f"const {kind} {start} = ({kind}){output} * {window.stride} - {window.padding};"]
    if window.kernel <= _MAX_UNROLLED_TAPS:
        lines += [
            "#pragma unroll",
            f"for (int {position}_tap = 0; {position}_tap < {window.kernel}; ++{position}_tap) {{",
            f"    const {kind} {position} = {start} + {position}_tap;",
        ]
        if window.padding:
            lines.append(f"    if ({position} < 0 || {position} >= {length}) continue;")
    else:
        lines.append(
            f"for ({kind} {position} = {start} < 0 ? 0 : {start}; "
            f"{position} < {start} + {window.kernel} && {position} < {length}; ++{position}) {{"
        )
    return [*lines, *indented(body), "}"]
