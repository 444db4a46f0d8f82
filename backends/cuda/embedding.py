"""The kernel for timestep embeddings: a thread for each angle, writing its cosine and sine."""

from ggbench.backends.cuda.source import KernelSource, formula_lines, indented, table, thread_kernel
from ggbench.ops.approximations import cosine_and_sine
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.formula import operand
from ggbench.ops.tensors import Tensor


def embedding_kernel(name: str, node: Tensor) -> KernelSource:
    op = node.op
    assert isinstance(op, TimestepEmbedding)
    frequencies = table(f"{name}_frequencies", op.frequencies())
    operands = ["widen_f32(in0[timestep])", f"widen_f32({name}_frequencies[j])"]
    lines, (cosine, sine) = formula_lines(cosine_and_sine(operand(0) * operand(1)), operands)
    stores = [f"out[j] = narrow_f32({cosine});", f"out[{op.half} + j] = narrow_f32({sine});"]
    per_row = op.dim - op.half  # with an odd dim, one more thread writes the zero
    body = [
        f"const index timestep = thread / {per_row}, j = thread % {per_row};",
        f"out += timestep * {op.dim};",
        f"if (j == {op.half}) {{",
        f"    out[{op.dim - 1}] = 0;",
        "} else {",
        *indented([*lines, *stores]),
        "}",
    ]
    return thread_kernel(name, node, per_row * node.shape[1], body, frequencies)
