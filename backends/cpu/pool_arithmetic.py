"""The arithmetic of a pool, on vectors with a lane for each window."""

from llvmlite import ir

from ggbench.backends.cpu.code import I32, Value, fenced
from ggbench.backends.cpu.kernel import Kernel
from ggbench.ops.definitions.pooling import Pool


class Pooler:
    def __init__(self, kernel: Kernel) -> None:
        assert isinstance(kernel.node.op, Pool)
        self.kernel, self.code, self.op = kernel, kernel.code, kernel.node.op
        (self.source,) = kernel.node.sources

    def widen(self, stored: Value) -> Value:
        wide = self.kernel.arithmetic(stored.type.count).widen(stored, self.source.dtype)
        # Without the fence LLVM would take maximums in 16 bits, and convert again after each.
        return fenced(self.code, wide)

    def combine(self, a: Value, b: Value) -> Value:
        builder = self.code.builder
        if self.op.mode == "avg":
            return builder.fadd(a, b)
        larger = builder.select(builder.fcmp_ordered(">", b, a), b, a)  # keeps a NaN in a
        words = ir.VectorType(I32, a.type.count)
        nan_of_b = builder.sext(builder.fcmp_unordered("uno", b, b), words)  # all ones are a NaN
        return builder.bitcast(builder.or_(builder.bitcast(larger, words), nan_of_b), a.type)

    def finish(self, total: Value, columns_in_bounds: Value) -> Value:
        builder, constant = self.code.builder, self.kernel.arithmetic(total.type.count).constant
        if self.op.mode == "max":
            floor = constant(self.op.start)
            return builder.select(builder.fcmp_ordered("<", total, floor), floor, total)
        area = constant(self.op.columns.kernel * self.op.rows.kernel)
        return builder.fdiv(total, columns_in_bounds if self.op.is_1d else area)
