"""Control flow and 64-bit index arithmetic in LLVM IR, written as Python."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any  # llvmlite has no type annotations
I1, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()


@dataclass(frozen=True, eq=False)
class Index:
    """A signed 64-bit value at run time. Only values that are not negative may be divided."""

    builder: ir.IRBuilder
    value: Value

    def __add__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.add(self.value, raw(other)))

    def __sub__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.sub(self.value, raw(other)))

    def __mul__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.mul(self.value, raw(other)))

    def __floordiv__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.udiv(self.value, raw(other)))

    def __mod__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.urem(self.value, raw(other)))

    def __lt__(self, other: Index | int) -> Value:
        return self.builder.icmp_signed("<", self.value, raw(other))

    def __le__(self, other: Index | int) -> Value:
        return self.builder.icmp_signed("<=", self.value, raw(other))

    def equals(self, other: Index | int) -> Value:
        return self.builder.icmp_signed("==", self.value, raw(other))

    def at_most(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.select(self < other, self.value, raw(other)))

    def at_least(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.select(self < other, raw(other), self.value))

    def rounded_up(self, multiple: int) -> Index:
        return (self + (multiple - 1)) // multiple * multiple


def raw(index: Index | int) -> Value:
    return index.value if isinstance(index, Index) else I64(index)


@dataclass(frozen=True)
class Variable:
    """An index that changes."""

    builder: ir.IRBuilder
    slot: Value

    def get(self) -> Index:
        return Index(self.builder, self.builder.load(self.slot, typ=I64))

    def set(self, value: Index | int) -> None:
        self.builder.store(raw(value), self.slot)


@dataclass(frozen=True)
class Cell:
    """Any other value that changes."""

    builder: ir.IRBuilder
    slot: Value
    kind: ir.Type

    def get(self) -> Value:
        return self.builder.load(self.slot, typ=self.kind)

    def set(self, value: Value) -> None:
        self.builder.store(value, self.slot)


class Code:
    """A function that returns nothing, under construction."""

    def __init__(self, module: ir.Module, name: str, parameters: Sequence[ir.Type]) -> None:
        self.function = ir.Function(module, ir.FunctionType(VOID, parameters), name)
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block("entry"))
        self.builder = ir.IRBuilder(self.function.append_basic_block("start"))
        self._entry.position_before(self._entry.branch(self.builder.block))

    def index(self, value: Value) -> Index:
        return Index(self.builder, I64(value) if isinstance(value, int) else value)

    def stack(self, kind: ir.Type) -> Value:
        """Room for one value, reserved on entry so that a loop does not grow the stack."""
        slot = self._entry.alloca(kind)
        slot.type = POINTER
        return slot

    def variable(self, initial: Index | int) -> Variable:
        variable = Variable(self.builder, self.stack(I64))
        variable.set(initial)
        return variable

    def cell(self, initial: Value) -> Cell:
        cell = Cell(self.builder, self.stack(initial.type), initial.type)
        cell.set(initial)
        return cell

    def offset(self, pointer: Value, size_bytes: Index | int) -> Value:
        return self.builder.gep(pointer, [raw(size_bytes)], source_etype=I8)

    def when(self, condition: Value) -> AbstractContextManager[object]:
        block: AbstractContextManager[object] = self.builder.if_then(condition)
        return block

    @contextmanager
    def forever(self) -> Iterator[Exit]:
        """A loop that runs until its body takes the exit."""
        body, after = (self.function.append_basic_block(name) for name in ("loop", "after"))
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield Exit(self.builder, after)
        self.builder.branch(body)
        self.builder.position_at_end(after)

    @contextmanager
    def advance(self, cursor: Variable, stop: Index | int, step: int = 1) -> Iterator[Index]:
        """Move `cursor` towards `stop` for as long as a whole step fits."""
        with self.forever() as leave:
            position = cursor.get()
            leave.unless(position + step <= stop)
            yield position
            cursor.set(position + step)

    def count(self, start: Index | int, stop: Index | int) -> AbstractContextManager[Index]:
        return self.advance(self.variable(start), stop)

    @contextmanager
    def cover(self, start: Index, stop: Index, step: int) -> Iterator[Index]:
        """Step over a range. The last step moves back, so that it ends at `stop`."""
        with self.advance(self.variable(start), stop + (step - 1), step) as position:
            yield position.at_most(stop - step)

    def intrinsic(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        module = self.function.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(function, arguments)

    def keep_order(self) -> None:
        """Stop the compiler from moving loads across this point. It costs no instruction."""
        self.builder.fence("seq_cst", "singlethread")

    def call_address(self, address: Index, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.builder.inttoptr(address.value, signature.as_pointer())
        return self.builder.call(function, arguments)

    def finish(self) -> None:
        self.builder.ret_void()


@dataclass(frozen=True)
class Exit:
    builder: ir.IRBuilder
    after: ir.Block

    def unless(self, condition: Value) -> None:
        onward = self.builder.append_basic_block("onward")
        self.builder.cbranch(condition, onward, self.after)
        self.builder.position_at_end(onward)

    def when(self, condition: Value) -> None:
        self.unless(self.builder.not_(condition))


def shuffle(code: Code, first: Value, second: Value, lanes: Sequence[int]) -> Value:
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), [I32(lane) for lane in lanes])
    return code.builder.shuffle_vector(first, second, mask)


def joined(code: Code, vectors: Sequence[Value]) -> Value:
    """Concatenate the vectors, whose number must be a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(code, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]


def resized(code: Code, vector: Value, lanes: int) -> Value:
    """Cut a vector to `lanes`, or pad it with zeros."""
    count, zeros = vector.type.count, ir.Constant(vector.type, None)
    if count == lanes:
        return vector
    return shuffle(code, vector, zeros, [min(lane, count) for lane in range(lanes)])


def fenced(code: Code, floats: Value) -> Value:
    """Give the same vector of f32, but hide from the compiler how it was made."""
    return code.intrinsic(f"llvm.arithmetic.fence.v{floats.type.count}f32", floats.type, floats)
