"""The kernel for timestep embeddings: a thread writes the cosines and sines of a few angles."""

from ggbench.backends.cuda.source import (
    KernelSource,
    formula_lines,
    indented,
    table,
    thread_kernel,
    unrolled,
)
from ggbench.ops.approximations import cosine_and_sine
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.formula import operand
from ggbench.ops.tensors import Tensor


def embedding_kernel(name: str, node: Tensor) -> KernelSource:
    op = node.op
    assert isinstance(op, TimestepEmbedding)
    frequencies = table(f"{name}_frequencies", op.frequencies())
    lanes = 1 if op.dim % 8 else 4
    operands = ["widen_f32(in0[timestep])", "widen_f32(frequencies.lanes[lane])"]
    lines, (cosine, sine) = formula_lines(cosine_and_sine(operand(0) * operand(1)), operands)
    keep = [
        f"cosines.lanes[lane] = narrow_f32({cosine});",
        f"sines.lanes[lane] = narrow_f32({sine});",
    ]
    angles = [
        f"Pack<u32, {lanes}> frequencies, cosines, sines;",
        f"frequencies.load({name}_frequencies + j);",
        *unrolled("lane", lanes, [*lines, *keep]),
        "cosines.store(out + j);",
        f"sines.store(out + {op.half} + j);",
    ]
    per_row = (op.dim - op.half) // lanes  # with an odd dim, one more thread writes the zero
    body = [
        f"const index timestep = thread / {per_row}, j = thread % {per_row} * {lanes};",
        f"out += timestep * {op.dim};",
        f"if (j == {op.half}) {{",
        f"    out[{op.dim - 1}] = 0;",
        "} else {",
        *indented(angles),
        "}",
    ]
    return thread_kernel(name, node, per_row * node.shape[1], body, frequencies)
