"""What every kernel generator starts from: the function, its tensors, and vector memory access."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from llvmlite import ir

from ggbench.backends.cpu.arithmetic import F32, Arithmetic
from ggbench.backends.cpu.code import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Code,
    Index,
    Value,
    fenced,
    joined,
    shuffle,
)
from ggbench.backends.cpu.target import CACHE_LINE_BYTES, Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor

# Elements that lie this close together are loaded at once and shuffled, not fetched one by one.
_MAX_SHUFFLED_SPREAD = 4
_INTERLEAVED_REGISTERS = 4  # independent vectors per step, to hide latency
_PAGE_BYTES = 4096  # a processor's own prefetching stops at this boundary, even in a huge page
_MAX_PAGES_IN_FIRST_LEVEL = 4  # the cache must hold the group in use and the next one
_MIN_BYTES_ACROSS_PAGES = 32  # a shorter stretch would not repay working out the addresses
MIN_STREAMED_ROW_BYTES = 16 * CACHE_LINE_BYTES  # shorter rows, unless aligned, are mostly edges


@dataclass(frozen=True)
class Units:
    """What a kernel counts in: threads get ranges of units, in multiples of `granule`."""

    count: int
    granule: int = 1


@dataclass(frozen=True)
class Memory:
    """Elements of one width, from some address on."""

    code: Code
    pointer: Value
    itemsize: int
    constant: bool = False  # nothing writes here during the kernel, so loads may be hoisted
    alignment: int = 0  # if not the itemsize
    hides_halves: bool = False  # with AVX512-FP16, LLVM streams nothing that it knows to be f16
    pages_at_once: int = 1  # that `sweep` fetches from

    def __add__(self, elements: Index | int) -> "Memory":
        pointer = self.code.offset(self.pointer, elements * self.itemsize)
        return replace(self, pointer=pointer)

    def load(self, count: int) -> Value:
        loaded = self.code.builder.load(self.pointer, typ=self._vector(count), align=self._align)
        if self.constant:
            loaded.set_metadata("invariant.load", self.code.function.module.add_metadata([]))
        return loaded

    def load_padded(self, count: int) -> Value:
        """Load a vector whose other lanes are masked off. They are zero, and touch no memory."""
        kind, mask = self._vector(padded_length(count)), _first_lanes(count)
        name = f"llvm.masked.load.v{kind.count}{kind.element}.p0"
        zeros = ir.Constant(kind, None)
        return self.code.intrinsic(name, kind, self.pointer, I32(self._align), mask, zeros)

    def store_first(self, vector: Value, count: int) -> None:
        name = f"llvm.masked.store.v{vector.type.count}{vector.type.element}.p0"
        self.code.intrinsic(name, VOID, vector, self.pointer, I32(self._align), _first_lanes(count))

    def of(self, itemsize: int) -> "Memory":
        """The same address, as elements of another width."""
        return replace(self, itemsize=itemsize, alignment=min(itemsize, self._align))

    def gather(self, offsets: Sequence[int]) -> Value:
        """Load the elements at `offsets`, touching nothing outside their span."""
        builder, first = self.code.builder, min(offsets)
        span = max(offsets) - first + 1
        if span <= _MAX_SHUFFLED_SPREAD * len(offsets):
            loaded = (self + first).load(span)
            return shuffle(self.code, loaded, loaded, [offset - first for offset in offsets])
        gathered = ir.Constant(self._vector(len(offsets)), ir.Undefined)
        for lane, offset in enumerate(offsets):
            element = builder.extract_element((self + offset).load(1), I32(0))
            gathered = builder.insert_element(gathered, element, I32(lane))
        return gathered

    def store(self, vector: Value) -> None:
        self.code.builder.store(vector, self.pointer, align=self._align)

    def stream(self, vector: Value) -> None:
        """Store whole, aligned cache lines without reading them into the cache first."""
        if self.hides_halves and self.itemsize == 2:
            floats = ir.VectorType(F32, vector.type.count // 2)
            vector = fenced(self.code, self.code.builder.bitcast(vector, floats))
        store = self.code.builder.store(vector, self.pointer, align=CACHE_LINE_BYTES)
        store.set_metadata("nontemporal", self.code.function.module.add_metadata([I32(1)]))

    def prefetch(self, ahead_bytes: int, level: int = 2) -> None:
        """Prefetch memory, by default into the second-level cache.

        The first level is too small to hold a row that is fetched while another is worked on.
        """
        address = self.code.offset(self.pointer, ahead_bytes)
        for_reading, locality, as_data = I32(0), I32(4 - level), I32(1)
        self.code.intrinsic("llvm.prefetch.p0", VOID, address, for_reading, locality, as_data)

    def sweep(self, size_bytes: int, ahead_bytes: int = 0, level: int = 2) -> None:
        """Prefetch a coming stretch of a tensor that is read in order.

        Across several pages, as many bytes are fetched from further on, at a level of their own.
        """
        for offset in range(0, size_bytes, self.pages_at_once * CACHE_LINE_BYTES):
            if self.pages_at_once == 1 or size_bytes < _MIN_BYTES_ACROSS_PAGES:
                self.prefetch(ahead_bytes + offset, level)
            else:
                self._prefetch_across_pages(ahead_bytes + offset)

    def _prefetch_across_pages(self, ahead_bytes: int) -> None:
        """Prefetch a line from each page of the next group of pages.

        The line lies as far through its page as the address lies through its own group. So the
        next group is whole by the time that the kernel gets there.
        """
        code, pages = self.code, self.pages_at_once
        group_bytes = pages * _PAGE_BYTES
        address = code.index(code.builder.ptrtoint(self.pointer, I64)) + ahead_bytes
        within_group = address % group_bytes
        next_group = address - within_group + group_bytes
        first_line = code.builder.inttoptr((next_group + within_group // pages).value, POINTER)
        level = 1 if pages <= _MAX_PAGES_IN_FIRST_LEVEL else 2
        for page in range(pages):
            replace(self, pointer=first_line).prefetch(page * _PAGE_BYTES, level)

    @property
    def _align(self) -> int:
        return self.alignment or self.itemsize

    def _vector(self, count: int) -> ir.VectorType:
        return ir.VectorType(ir.IntType(8 * self.itemsize), count)


def _first_lanes(count: int) -> Value:
    lanes = padded_length(count)
    return ir.Constant(ir.VectorType(I1, lanes), [I1(lane < count) for lane in range(lanes)])


def spread(code: Code, vector: Value, lanes: int, lane: int = 0) -> Value:
    return shuffle(code, vector, vector, [lane] * lanes)


def splat(kind: ir.VectorType, value: int) -> Value:
    return ir.Constant(kind, [kind.element(value)] * kind.count)


def fold_each(code: Code, vectors: Sequence[Value], combine: Callable[..., Value]) -> Value:
    """Reduce vector n into lane n of one vector. Folding them together shares the shuffles."""

    def halved(a: Value, b: Value, lanes: int) -> Value:
        return combine(*(shuffle(code, a, b, range(odd, lanes, 2)) for odd in (0, 1)))

    count = padded_length(len(vectors))
    vectors = [*vectors, *[vectors[-1]] * (count - len(vectors))]
    while len(vectors) > max(1, count // vectors[0].type.count):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [halved(a, b, 2 * a.type.count) for a, b in pairs]
    folded = joined(code, vectors)
    while folded.type.count > count:
        folded = halved(folded, folded, folded.type.count)
    return folded


def padded_length(count: int) -> int:
    """Round up to a power of two. LLVM compiles other lengths slowly, and splits them badly."""
    return 1 << (count - 1).bit_length()


class Kernel:
    """`void name(byte *buffer, i64 begin, i64 end)`: computes a range of one node's units."""

    def __init__(
        self, module: ir.Module, name: str, node: Tensor, plan: Plan, target: Target, tuning: Tuning
    ) -> None:
        self.node, self.target, self.tuning = node, target, tuning
        self._number = plan.graph.nodes.index(node)
        # A generator may name another, whose function starts once all threads have ended this one.
        self.next_stage: Callable[[Kernel], Units] | None = None
        self.code = code = Code(module, name, [POINTER, I64, I64])
        buffer, begin, end = code.function.args
        self.begin, self.end = code.index(begin), code.index(end)

        def memory(tensor: Tensor) -> Memory:
            pointer = code.offset(buffer, plan.offset(tensor))
            is_constant = not plan.overwrites(node, tensor)
            pages = tuning.pages_for(tensor)
            return Memory(code, pointer, tensor.dtype.itemsize, is_constant, pages_at_once=pages)

        self.result = replace(memory(node), hides_halves=target.has("avx512fp16"))
        self.sources = [memory(source) for source in node.sources]
        in_place = any(plan.overwrites(node, source) for source in node.sources)
        # In place the lines are in the cache already, so streaming has nothing to save.
        self.streams = not in_place and tuning.streams(node)

    @property
    def width(self) -> int:
        """The lanes of one step, which fills whole lines of the result."""
        line = CACHE_LINE_BYTES // self.node.dtype.itemsize
        return max(_INTERLEAVED_REGISTERS * self.target.lanes, line)

    def arithmetic(self, lanes: int) -> Arithmetic:
        floats = {source.dtype for source in self.node.sources} - {DType.I32}  # ids hold no NaN
        is_from_bf16 = floats == {DType.BF16}
        return Arithmetic(self.code, self.target, lanes, is_from_bf16)

    def scratch(self, elements: int, itemsize: int) -> Memory:
        """Reserve memory on the stack, so that each thread has its own."""
        pointer = self.code.stack(ir.ArrayType(I8, elements * itemsize))
        pointer.align = CACHE_LINE_BYTES
        return Memory(self.code, pointer, itemsize)

    def shared(self, name: str, elements: int, itemsize: int) -> Memory:
        """Give memory that a node's threads and stages share. It is zeros until it is written."""
        zeros = ir.Constant(ir.ArrayType(I8, elements * itemsize), None)
        return Memory(self.code, self._global(name, zeros), itemsize)

    def table(self, values: Array) -> Memory:
        data = ir.Constant(ir.ArrayType(I8, values.nbytes), bytearray(values.tobytes()))
        table = self._global("table", data)
        table.global_constant = True
        return Memory(self.code, table, values.itemsize, constant=True)

    def _global(self, name: str, content: Value) -> Value:
        module, own_name = self.code.function.module, f"node_{self._number}.{name}"
        if own_name in module.globals:
            return module.globals[own_name]
        variable = ir.GlobalVariable(module, content.type, own_name)
        variable.initializer, variable.align = content, CACHE_LINE_BYTES
        variable.linkage, variable.type = "private", POINTER
        return variable

    @contextmanager
    def staged(
        self, unit: int, batch: int, margin: int = 0
    ) -> Iterator[tuple[Memory, Index, Index]]:
        """Yield batches of this call's units, each written to a buffer that leaves in whole lines.

        That lets a kernel store at any alignment, and up to `margin` elements around its batch.
        A unit is `unit` elements, and `batch` of them fill whole lines. The buffer is indexed as
        the result is.
        """
        code, itemsize = self.code, self.result.itemsize
        line = CACHE_LINE_BYTES // itemsize
        buffer = self.scratch(unit * batch + 2 * margin, itemsize) + margin
        with code.advance(code.variable(self.begin), self.end + (batch - 1), batch) as first:
            stop = (first + batch).at_most(self.end)
            staging = buffer + first * -unit
            yield staging, first, stop
            cursor = code.variable(first * unit)
            for count in (line, 1):
                with code.advance(cursor, stop * unit, count) as position:
                    destination = self.result + position
                    write = destination.stream if self.streams and count > 1 else destination.store
                    write((staging + position).load(count))

    def finish(self) -> None:
        if self.streams and self.target.is_x86:  # streamed stores are weakly ordered
            self.code.intrinsic("llvm.x86.sse.sfence", VOID)
        self.code.finish()
