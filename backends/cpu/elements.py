"""Turns vectors of an element-wise op's stored operands into the stored result."""

from llvmlite import ir

from ggbench.backends.cpu.code import I16, I32, I64, Value, resized
from ggbench.backends.cpu.kernel import Kernel, padded_length, splat
from ggbench.ops.approximations import cost
from ggbench.ops.definitions.unary import Abs, Neg, Relu
from ggbench.ops.dtypes import DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.formula import Term, evaluate, operand, operands_of, rebuilt, terms
from ggbench.ops.tensors import Tensor

_KEYS = 1 << 16
_WORTH_A_TABLE = 12  # instructions
_FEWEST_FOR_A_TABLE = 4 * _KEYS  # elements, which must repay fetching it


class Elements:
    """Make this before a kernel's loops, because it may fill a table."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._code, self._node = kernel, kernel.code, kernel.node
        self._table = _Table.if_quicker(kernel)

    def __call__(self, operands: list[Value]) -> Value:
        code, op, lanes = self._code, self._node.op, operands[0].type.count
        if not isinstance(op, Elementwise):  # a plain copy
            return operands[0]
        if isinstance(op, Neg | Abs):  # only the sign bit changes, so nothing is widened
            (x,), builder = operands, code.builder
            sign = splat(x.type, 1 << x.type.element.width - 1)
            return builder.xor(x if isinstance(op, Neg) else builder.or_(x, sign), sign)
        padded = [resized(code, x, padded_length(lanes)) for x in operands]
        formula = op.formula_for(self._node.dtype)
        if self._table and lanes == self._kernel.width:
            return self._with_table(self._table, formula, operands)
        exact = isinstance(op, Relu)
        return resized(code, self._rounded(formula, padded, self._node.dtype, exact), lanes)

    def _with_table(self, table: "_Table", formula: Term, operands: list[Value]) -> Value:
        if table.key.primitive == "operand":
            keys = operands[int(table.key.literal)]
        else:
            keys = self._rounded(table.key.arguments[0], operands, table.key_dtype)
        if table.term is formula:
            return table.look_up(keys)
        rest = _replaced(formula, table.term, len(operands))
        return self._rounded(rest, [*operands, table.look_up(keys)], self._node.dtype)

    def _rounded(
        self, formula: Term, operands: list[Value], dtype: DType, exact: bool = False
    ) -> Value:
        lanes, dtypes = operands[0].type.count, [source.dtype for source in self._node.sources]
        if self._table and len(operands) > len(dtypes):
            dtypes.append(self._table.dtype)
        arithmetic = self._kernel.arithmetic(lanes)
        if {dtype, *dtypes} == {DType.BF16} and lanes > 1 and not exact:
            (value,) = arithmetic.evaluate([formula], [*map(arithmetic.widen_pairs, operands)])
            return arithmetic.narrow_pairs(value)
        widened = [*map(arithmetic.widen, operands, dtypes)]
        return arithmetic.narrow(arithmetic.evaluate([formula], widened)[0], dtype, exact)


class _Table:
    """The values of a costly term, for each value of the 16-bit key that it depends on.

    The term's own code fills it in the first call, so a result is the same with it or without.
    """

    def __init__(self, kernel: Kernel, term: Term, key: Term, dtype: DType) -> None:
        self.term, self.key, self.key_dtype = term, key, _dtype_of(key, kernel.node)
        self._kernel, self.dtype, code = kernel, dtype, kernel.code
        self._values = kernel.shared("values", _KEYS, dtype.itemsize)
        self._keys = kernel.scratch(kernel.width, 2)
        is_filled, builder = kernel.shared("is_filled", 1, 4).pointer, code.builder
        was_filled = builder.load_atomic(is_filled, "acquire", 4, typ=I32)
        with code.when(builder.icmp_signed("==", was_filled, I32(0))):
            self._fill()  # several threads may, which does no harm
            builder.atomic_rmw("xchg", is_filled, I32(1), "release")

    @classmethod
    def if_quicker(cls, kernel: Kernel) -> "_Table | None":
        """Only vectors of eight are known to be slower than looking each element up."""
        node, op = kernel.node, kernel.node.op
        is_large = node.elements >= _FEWEST_FOR_A_TABLE and node.dtype.itemsize == 2
        if not (isinstance(op, Elementwise) and is_large and kernel.target.lanes == 8):
            return None
        # A gate's activation is an argument. In a fused chain, a costly step ends in a rounding.
        formula = op.formula_for(node.dtype)
        for term in (formula, *formula.arguments, *filter(_is_rounded, terms(formula))):
            keys = _inputs(term)
            has_key = len(keys) == 1 and _dtype_of(keys[0], node).itemsize == 2
            if has_key and cost(_replaced(term, keys[0], 0)) >= _WORTH_A_TABLE:
                dtype = node.dtype if term is formula else _dtype_of(term, node)
                return cls(kernel, term, keys[0], dtype)
        return None

    def look_up(self, keys: Value) -> Value:
        """Fetch several keys as one word, which is quicker than fetching each, or a gather.

        The compiler takes an operand's words straight from the tensor, where wide ones are best.
        It extracts those of computed keys from a register, where narrow ones are.
        """
        code, builder = self._kernel.code, self._kernel.code.builder
        kind = ir.IntType(8 * self.dtype.itemsize)
        values = ir.Constant(ir.VectorType(kind, keys.type.count), ir.Undefined)
        per_word = 4 if self.key.primitive == "operand" else 2
        word_type = ir.IntType(16 * per_word)
        self._keys.store(keys)
        for lane in range(0, keys.type.count, per_word):
            # As plain loads, the compiler would turn them into extractions.
            place = (self._keys + lane).pointer
            word = builder.load_atomic(place, "monotonic", 2 * per_word, typ=word_type)
            for number in range(per_word):
                key = code.index(builder.zext(word, I64)) // _KEYS**number % _KEYS
                found = builder.load((self._values + key).pointer, typ=kind)
                values = builder.insert_element(values, found, I32(lane + number))
        return values

    def _fill(self) -> None:
        kernel, builder, lanes = self._kernel, self._kernel.code.builder, self._kernel.target.lanes
        arithmetic, shorts = kernel.arithmetic(lanes), ir.VectorType(I16, lanes)
        of_key = _replaced(self.term, self.key, 0)
        keys = kernel.code.cell(ir.Constant(shorts, [*range(lanes)]))
        with kernel.code.advance(kernel.code.variable(0), _KEYS, lanes) as first:
            widened = arithmetic.widen(keys.get(), self.key_dtype)
            (value,) = arithmetic.evaluate([of_key], [widened])
            (self._values + first).store(arithmetic.narrow(value, self.dtype))
            keys.set(builder.add(keys.get(), splat(shorts, lanes)))


def _inputs(formula: Term) -> list[Term]:
    """The operands and rounded values that the formula's last steps start from."""
    found: dict[object, Term] = {}
    seen, waiting = set(formula.arguments), [*formula.arguments]
    while waiting:
        term = waiting.pop()
        if term.primitive == "operand" or _is_rounded(term):
            found[term if term.arguments else term.literal] = term
        else:
            waiting += (new := set(term.arguments) - seen)
            seen |= new
    return [*found.values()]


def _replaced(formula: Term, old: Term, position: int) -> Term:
    """Put the operand of that position in the place of a term."""
    operands = [*map(operand, range(max(operands_of(formula)) + 1))]
    if old.primitive == "operand":
        operands[int(old.literal)] = operand(position)

    def visit(term: Term, arguments: list[Term]) -> Term:
        return operand(position) if term is old else rebuilt(term, arguments)

    return evaluate([formula], operands, visit)[0]


def _dtype_of(term: Term, node: Tensor) -> DType:
    if term.primitive == "operand":
        return node.sources[int(term.literal)].dtype
    return DType(term.primitive.removeprefix("round_")) if _is_rounded(term) else DType.F32


def _is_rounded(term: Term) -> bool:
    return term.primitive.startswith("round_")
