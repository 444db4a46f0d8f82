"""A catalogue of planted faults, and a backend that is right but for one of them.

A fault is one call of a kernel. It applies to every op unless it says otherwise, so a new op
meets the whole catalogue.
"""

from dataclasses import dataclass, replace

import numpy as np

from ggbench.backends.blocks import FORMATS
from ggbench.backends.host import HostProgram
from ggbench.backends.lowering import Lowering
from ggbench.backends.peers.numpy_peer import NumpyBackend
from ggbench.ops.declaration import OPS, Op
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.definitions.binary import Binary
from ggbench.ops.definitions.gates import Gated
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.definitions.products import MulMat
from ggbench.ops.definitions.reductions import Norm, RmsNorm, SoftMax, SumRows
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.dtypes import FLOATS, QUANTISED, DType, bits
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.reference import Reference
from ggbench.ops.tensors import contiguous_strides

FAULTS = {}
DTYPES = *FLOATS, *FORMATS
NEVER_NEGATIVE = "abs", "sqr", "sqrt", "exp", "relu", "sigmoid", "soft-max"
EXACT_ROUNDING = "add", "sub", "mul", "div", "sqr", "sqrt"


@dataclass(frozen=True)
class Fault:
    kind: str
    call: object
    applies: object  # to an op's class and a dtype
    whole_row: bool  # whether it spoils a whole row of any ordinary case, as measuring must see


def fault(kind, applies=lambda op, dtype: True, whole_row=True):
    def register(call):
        FAULTS[call.__name__] = Fault(kind, call, applies, whole_row)

    return register


def of(family):
    return lambda op, dtype: issubclass(op, family)


def applicable(name):
    op = OPS[name]
    return [
        (f, d)
        for f, one in FAULTS.items()
        for d in op.main_dtypes()
        if d in DTYPES and one.applies(op, d)
    ]


class Call:
    """One node's memory, and its right result."""

    def __init__(self, program, node):
        self.program, self.node, self.threads, self.memory = program, node, program.threads, {}
        self.out = program.read(node, 0, node.blocks)
        self.rows = self.out.reshape(node.elements // node.shape[0], -1)
        self.inputs = [program.read(s.storage, 0, s.blocks) for s in node.sources]

    def right(self, node=None, inputs=None):
        node = node or self.node
        blocks = dict(
            zip((s.storage for s in self.node.sources), inputs or self.inputs, strict=True)
        )
        return Reference(blocks).stored(node, np.arange(node.blocks)).value

    def write(self, values, but=None):
        before = self.out.copy()
        self.out[:] = values if values.dtype == self.out.dtype else self.node.dtype.encoded(values)
        if but is not None:
            self.rows[but] = before.reshape(self.rows.shape)[but]

    def wide(self):
        return DType.decoded(self.right())

    def beside(self, tensor, start, count):
        size = tensor.dtype.block_bytes
        first = self.program.plan.offset(tensor) + start * size
        return self.program.buffer[first:][: count * size].view(tensor.dtype.numpy)


class PlantedProgram(HostProgram):
    def allocate(self):
        super().allocate()
        calls = [Call(self, node) for node in self.plan.graph.nodes]

        @np.errstate(all="ignore")
        def run():
            for call in calls:
                self.fault(call)

        self.run = run


class Planted(NumpyBackend):
    lowerings = {Op: Lowering(None)}  # noqa: RUF012
    quantised = QUANTISED

    def __init__(self, name=None):
        self.fault = FAULTS[name].call if name else lambda call: call.write(call.right())

    def prepare(self, plan, device, threads):
        program = PlantedProgram(plan, threads)
        program.fault = self.fault
        return program


def has_ragged_rows(op, dtype):
    return op not in (SumRows, FlashAttn) and (op is MulMat or not dtype.is_quantised)


@fault("tails", has_ragged_rows, whole_row=False)
def skips_one_element_of_rows_7_modulo_8(call):
    length = call.node.shape[0]
    call.write(call.right(), but=np.s_[:, -1] if length > 8 and length % 8 == 7 else None)


@fault("tails", has_ragged_rows, whole_row=False)
def zeroes_a_tail_of_one_past_two_vectors(call):
    call.write(call.right())
    if call.node.shape[0] == 33:
        call.rows[:, -1] = np.where(call.rows[:, -1] == 0, 1, 0)


@fault("tails")
def skips_the_last_row(call):
    call.write(call.right(), but=np.s_[-1])


@fault("tails", lambda op, dtype: op is not FlashAttn, whole_row=False)
def loses_the_rows_left_over_by_three_threads(call):
    left_over = len(call.rows) % 3 if call.threads == 3 else 0
    call.write(call.right(), but=np.s_[-left_over:] if left_over else None)


@fault("indexes")
def is_shifted_by_one(call):
    call.write(np.roll(call.right(), 1))


@fault("indexes")
def repeats_a_middle_row(call):
    call.write(call.right())
    middle = len(call.rows) // 2
    call.rows[middle] = call.rows[middle - 1]


def has_a_small_case_past_16_bits(op, dtype):
    """The study tries only small cases, and 66,000 rows of 256 weights are not."""
    return op is not FlashAttn and not (op is MulMat and dtype.block_elements == 256)


@fault("indexes", has_a_small_case_past_16_bits, whole_row=False)
def wraps_at_16_bits(call):
    call.write(call.right()[np.arange(call.node.blocks) % 65536])


@fault(
    "indexes",
    lambda op, d: (
        op.name != "timestep-embedding" and (op.name, d.is_quantised) != ("get-rows", True)
    ),
    whole_row=False,
)
def takes_a_view_for_contiguous(call):
    first, *others = call.node.sources
    packed = replace(first, strides=contiguous_strides(first.shape), base=first.storage)
    call.write(call.right(replace(call.node, sources=(packed, *others))))


def wrong_broadcast(axis):
    def plant(call):
        a, b = call.node.sources
        if 1 < b.shape[axis] < a.shape[axis]:  # it forgets to wrap, and stays at the start
            b = replace(
                b, strides=tuple(s * (n != axis) for n, s in enumerate(b.strides)), base=b.storage
            )
        call.write(call.right(replace(call.node, sources=(a, b))))

    plant.__name__ = f"tiles_wrongly_on_axis_{axis}"
    return plant


for _axis in range(4):
    fault("indexes", of(Binary), whole_row=False)(wrong_broadcast(_axis))


@fault("indexes", of(Binary), whole_row=False)
def confuses_a_broadcast_on_axes_1_and_3(call):
    a, b = call.node.sources
    only_those = [m < n for m, n in zip(b.shape, a.shape, strict=True)] == [0, 1, 0, 1]
    inputs = [call.inputs[0], call.inputs[1][::-1]] if only_those else None
    call.write(call.right(inputs=inputs))


def with_windows(call, **windows):
    """The result of other windows, cut or repeated to the right number."""
    op = call.node.op
    other = op.over(op.mode, windows.get("columns", op.columns), windows.get("rows", op.rows))
    call.write(call.right(replace(call.node, op=other)))


@fault("indexes", of(Pool))
def takes_half_of_each_window(call):
    window = call.node.op.columns
    with_windows(call, columns=replace(window, kernel=max(1, window.kernel // 2)))


@fault("indexes", of(Pool))
def drops_each_windows_last_column(call):
    window = call.node.op.columns
    with_windows(call, columns=replace(window, kernel=max(1, window.kernel - 1)))


def with_op(call, **changes):
    call.write(call.right(replace(call.node, op=replace(call.node.op, **changes))))


def rows_of(call):
    """The first operand in f32, with one line for each row."""
    x = call.node.sources[0]
    offsets = x.offsets(np.arange(x.elements), x.shape)
    return call.inputs[0][offsets].astype("f4").reshape(-1, x.shape[0])


@fault("tails", of((RmsNorm, SumRows)), whole_row=False)
def leaves_the_last_element_out_of_the_sum(call):
    x = rows_of(call)
    if isinstance(call.node.op, SumRows):
        call.write(x[:, :-1].sum(axis=1))
    else:
        squares = (x[:, :-1] ** 2).sum(axis=1, keepdims=True) / x.shape[1]
        call.write((x / np.sqrt(squares + call.node.op.eps)).ravel())


@fault("indexes", of(RmsNorm))
def scales_by_the_last_rows_factor(call):
    x = rows_of(call)
    roots = np.sqrt((x * x).mean(axis=1, keepdims=True) + call.node.op.eps)
    call.write((x / np.roll(roots, 1)).ravel())


@fault("indexes", of(Rope))
def pairs_as_the_other_mode_does(call):
    with_op(call, mode="neox" if call.node.op.mode == "normal" else "normal")


@fault("indexes", of(Rope))
def takes_the_token_for_its_position(call):
    call.write(call.right(inputs=[call.inputs[0], np.arange(len(call.inputs[1]), dtype="i4")]))


@fault("constants", of((RmsNorm, Norm)), whole_row=False)
def ignores_eps(call):
    with_op(call, eps=1e-5)


@fault("constants", of(SoftMax), whole_row=False)
def takes_the_mask_for_a_switch(call):
    masks = [np.where(np.isfinite(mask), 0, mask).astype(mask.dtype) for mask in call.inputs[1:]]
    call.write(call.right(inputs=[call.inputs[0], *masks]))


@fault("precision", lambda op, dtype: op is Norm and dtype is DType.F32, whole_row=False)
def takes_the_variance_in_one_pass(call):
    x, op = rows_of(call), call.node.op
    mean = x.mean(axis=1, keepdims=True)
    variance = (x * x).mean(axis=1, keepdims=True) - mean * mean
    is_offset = (np.isfinite(variance) & (np.abs(mean) > 50) & (mean < 200)).repeat(x.shape[1])
    call.write(np.where(is_offset, ((x - mean) / np.sqrt(variance + op.eps)).ravel(), call.wide()))


def of_blocks(*dtypes):
    """To the ops whose first operand is quantised."""
    return lambda op, dtype: op is not FlashAttn and dtype in (dtypes or FORMATS)


def with_blocks(call, spoil):
    """`spoil` changes a copy of the first operand's bytes, which has a line for each block."""
    dtype = call.node.sources[0].dtype
    blocks = call.inputs[0].copy()
    spoil(blocks.view("u1").reshape(-1, dtype.block_bytes), FORMATS[dtype])
    call.write(call.right(inputs=[blocks, *call.inputs[1:]]))


@fault("blocks", of_blocks(DType.Q4_0, DType.Q4_K, DType.Q6_K))
def swaps_the_nibbles(call):
    def spoil(blocks, layout):
        levels = blocks[:, layout.runs[0].level[0].byte :][:, :16]
        levels[:] = levels << 4 | levels >> 4

    with_blocks(call, spoil)


@fault("blocks", of_blocks())
def takes_the_scale_of_the_block_before(call):
    def spoil(blocks, layout):
        scales = blocks[:, layout.scale_byte :][:, :2]
        scales[:] = np.roll(scales, 1, axis=0)

    with_blocks(call, spoil)


@fault("blocks", of_blocks())
def loses_the_last_bit_of_each_scale(call):
    def spoil(blocks, layout):
        blocks[:, layout.scale_byte] &= 0xFE

    with_blocks(call, spoil)


@fault("blocks", of_blocks())
def leaves_out_each_rows_last_block(call):
    x = call.node.sources[0]
    with_blocks(call, lambda blocks, _: blocks[:: -x.shape[0] // x.dtype.block_elements].fill(0))


def truncation(length):
    def plant(call):
        weights, x = call.node.sources
        groups = call.inputs[1].astype("f8").reshape(-1, min(length, weights.dtype.block_elements))
        step = abs(groups).max(axis=1, keepdims=True) / 127
        if x.is_contiguous:
            groups = np.nan_to_num(np.trunc(groups / step) * step)
        with_operand(call, 1, groups)

    plant.__name__ = f"truncates_the_activations_in_blocks_of_{length}"
    fault("blocks", lambda op, dtype: op is MulMat and dtype.is_quantised, whole_row=False)(plant)


truncation(32)
truncation(256)


@fault("blocks", lambda op, dtype: op is MulMat and dtype.is_quantised)
def gives_all_activations_the_first_scale(call):
    groups = call.inputs[1].reshape(-1, 32)
    peaks = abs(groups).max(axis=1, keepdims=True)
    call.write(call.right(inputs=[call.inputs[0], (groups / peaks * peaks[0]).ravel()]))


@fault("blocks", lambda op, dtype: op.name == "cast" and dtype in FLOATS, whole_row=False)
def quantises_a_rows_last_block_as_its_first(call):
    call.write(call.right())
    if call.node.dtype.is_quantised:
        call.rows[:, -1] = call.rows[:, 0]


@fault("indexes", of((MulMat, FlashAttn)), whole_row=False)
def takes_another_groups_matrix(call):
    which = int(isinstance(call.node.op, FlashAttn))
    inputs, matrices = list(call.inputs), call.node.sources[which].storage.shape[2]
    inputs[which] = np.roll(inputs[which].reshape(matrices, -1), 1, axis=0).ravel()
    call.write(call.right(inputs=inputs))


@fault("tails", of(FlashAttn))
def sees_one_token_too_many(call):
    masks = [np.maximum(mask, np.roll(mask, 1)) for mask in call.inputs[3:]]
    call.write(call.right(inputs=[*call.inputs[:3], *masks]))


@fault("constants")
def writes_zeros(call):
    call.out[:] = 0


@fault("constants")
def writes_its_first_result_everywhere(call):
    call.out[:] = call.right()[0]


@fault("constants")
def is_2_percent_too_large(call):
    call.write(call.wide() * 1.02)


@fault("constants", of(Pool), whole_row=False)
def starts_a_maximum_from_zero(call):
    call.write(np.maximum(call.wide(), 0 if call.node.op.mode == "max" else -np.inf))


@fault("signs")
def negates(call):
    call.write(-call.wide())


@fault("signs", lambda op, dtype: op.name not in NEVER_NEGATIVE)
def drops_the_results_sign(call):
    call.write(np.abs(call.wide()))


@fault("signs", of(Binary))
def drops_the_second_operands_sign(call):
    call.write(call.right(inputs=[call.inputs[0], np.abs(call.inputs[1])]))


@fault("precision", lambda op, dtype: dtype is DType.F32 and op is not FlashAttn)
def reads_f32_through_f16(call):
    call.write(call.right(inputs=[call.inputs[0].astype("f2").astype("f4"), *call.inputs[1:]]))


@fault("precision", lambda op, dtype: dtype is not DType.BF16)
def writes_through_bf16(call):
    call.write(DType.decoded(DType.BF16.encoded(call.wide())))


@fault("precision", lambda op, dtype: op.name in EXACT_ROUNDING and dtype is not DType.F32)
def truncates_instead_of_rounding(call):
    rounded, exact = call.right(), call.right(replace(call.node, dtype=DType.F32))
    call.write((bits(rounded) - (np.abs(rounded.astype("f4")) > np.abs(exact))).view(rounded.dtype))


@fault(
    "precision",
    lambda op, d: op.name in ("add", "mul", "div", "sqrt", "neg", "cont"),
    whole_row=False,
)
def flushes_subnormals(call):
    smallest = 2**-14 if call.node.sources[0].dtype is DType.F16 else 2**-126
    first = call.inputs[0]
    flushed = np.where(np.abs(DType.decoded(first)) < smallest, first.dtype.type(0), first)
    call.write(call.right(inputs=[flushed, *call.inputs[1:]]))


@fault("stale results")
def works_only_once(call):
    if not call.memory:
        call.memory["done"] = True
        call.write(call.right())


# New activations change a product's first result too, so there it would do all its work.
@fault("stale results", lambda op, dtype: not op.multiplies)
def returns_if_the_first_result_is_right(call):
    if bits(call.out)[0] != bits(right := call.right())[0]:
        call.write(right)


@fault("stale results")
def replays_its_first_answer(call):
    call.write(call.memory.setdefault("answer", call.right()))


@fault("stale results")
def works_on_every_other_call(call):
    call.memory["calls"] = call.memory.get("calls", 0) + 1
    if call.memory["calls"] % 2:
        call.write(call.right())


def stale_operand(number):
    def plant(call):
        inputs = list(call.inputs)
        if number < len(inputs):
            inputs[number] = call.memory.setdefault("first", inputs[number].copy())
        call.write(call.right(inputs=inputs))

    def changes_in_a_model(op, dtype):
        return number < len(op.operands) and op.operands[number].changes != "nothing"

    plant.__name__ = f"keeps_its_first_operand_{number}"
    fault("stale inputs", changes_in_a_model)(plant)


for _number in range(4):
    stale_operand(_number)


@fault("stale inputs", of(MulMat), whole_row=False)
def takes_a_cache_for_constant_weights(call):
    call.write(
        call.right(inputs=[call.memory.setdefault("k", call.inputs[0].copy()), call.inputs[1]])
    )


def mask_rows(call):
    """A copy of the mask, with a line for each row, in a list that is empty if there is none."""
    first = 3 if isinstance(call.node.op, FlashAttn) else 1
    masks = zip(call.inputs[first:], call.node.sources[first:], strict=True)
    return [values.reshape(-1, mask.shape[0]).copy() for values, mask in masks]


def with_masks(call, masks):
    others = call.inputs[: len(call.inputs) - len(masks)]
    call.write(call.right(inputs=[*others, *(mask.ravel() for mask in masks)]))


@fault("tails", of(FlashAttn))
def drops_the_last_key(call):
    for mask in (masks := mask_rows(call)):
        mask[:, -1] = -np.inf
    with_masks(call, masks)


@fault("legal values", of((SoftMax, FlashAttn)), whole_row=False)
def hides_the_upper_triangle_whatever_the_mask_says(call):
    for mask in (masks := mask_rows(call)):
        length, rows, _, _ = call.node.sources[-1].shape
        last_seen = np.arange(len(mask))[:, None] % rows + max(0, length - rows)
        mask[np.arange(length) > last_seen] = -np.inf
    with_masks(call, masks)


@fault("legal values", of((SoftMax, FlashAttn)), whole_row=False)
def stops_at_the_first_hidden_column(call):
    for mask in (masks := mask_rows(call)):
        mask[np.isinf(mask).cumsum(axis=1) > 0] = -np.inf
    with_masks(call, masks)


@fault("legal values", of((SoftMax, FlashAttn)), whole_row=False)
def gives_nan_if_a_rows_first_tile_is_hidden(call):
    """As a running softmax does, that subtracts a maximum of minus infinity from itself."""
    for mask in (masks := mask_rows(call)):
        mask[np.isinf(mask[:, :64]).all(axis=1)] = np.nan
    with_masks(call, masks)


def largest_logits(call):
    """Of each row of the result."""
    if isinstance(call.node.op, SoftMax):
        return (rows_of(call) * call.node.op.scale).max(axis=1)
    (q, k, *_), inputs = (
        call.node.sources,
        Reference(dict(zip((s.storage for s in call.node.sources), call.inputs, strict=True))),
    )
    queries, keys = (
        inputs.rows(each, np.arange(each.elements // each.shape[0]))[0].reshape(each.shape[2::-1])
        for each in (q, k)
    )
    logits = queries @ keys.repeat(len(queries) // len(keys), axis=0).mT * call.node.op.scale
    return (logits + sum(mask.astype("f8") for mask in mask_rows(call))).max(axis=2).T.ravel()


@fault("legal values", of((SoftMax, FlashAttn)), whole_row=False)
def does_not_subtract_the_maximum(call):
    overflows = (largest_logits(call) > 89).repeat(call.node.shape[0])
    call.write(np.where(overflows, np.nan, call.wide()))


@fault("legal values", of((SoftMax, FlashAttn)), whole_row=False)
def starts_the_maximum_from_zero(call):
    underflows = (largest_logits(call) < -104).repeat(call.node.shape[0])
    call.write(np.where(underflows, np.nan, call.wide()))


def with_operand(call, number, values):
    inputs = list(call.inputs)
    inputs[number] = values.astype(inputs[number].dtype).ravel()
    call.write(call.right(inputs=inputs))


def rounds_activations(op, dtype):
    return op.multiplies and dtype.is_quantised


@fault("legal values", rounds_activations, whole_row=False)
def divides_by_the_scale_of_a_block_of_zeros(call):
    number = int(isinstance(call.node.op, MulMat))
    groups = call.inputs[number].reshape(-1, 32)
    with_operand(call, number, np.where(groups.any(axis=1, keepdims=True), groups, np.inf))


@fault("legal values", lambda op, dtype: op.name == "cast" and dtype in FLOATS, whole_row=False)
def quantises_a_block_of_zeros_to_nan(call):
    call.write(call.right())
    if call.node.dtype.is_quantised:
        is_zero = ~DType.decoded(call.out).any(axis=1)
        call.out.view("u1").reshape(len(call.out), -1)[is_zero] = 0xFF


@fault("legal values", of_blocks(DType.Q4_0, DType.Q8_0), whole_row=False)
def flushes_a_subnormal_scale(call):
    def spoil(blocks, layout):
        scales = blocks[:, layout.scale_byte :][:, :2]
        scales[scales[:, 1] & 0x7C == 0] = 0

    with_blocks(call, spoil)


@fault("legal values", lambda op, dtype: op is MulMat and dtype.is_quantised, whole_row=False)
def sums_a_blocks_activations_in_12_bits(call):
    groups = call.inputs[1].reshape(-1, 32)
    overflows = abs(groups.sum(axis=1)) > 24 * abs(groups).max(axis=1)
    with_operand(call, 1, np.where(overflows[:, None], -groups, groups))


@fault("legal values", of(MulMat), whole_row=False)
def clamps_outliers_among_the_activations(call):
    with_operand(call, 1, call.inputs[1].clip(-256, 256))


def clamping(number):
    def plant(call):
        values = call.inputs[number]
        if values.dtype.names:  # a case may have quantised values beside keys of floats
            call.write(call.right())
        else:
            with_operand(call, number, values.astype("f4").clip(-16, 16))

    plant.__name__ = f"clamps_operand_{number}_of_attention"
    fault("legal values", lambda op, d: op is FlashAttn and d in FLOATS, whole_row=False)(plant)


clamping(1)
clamping(2)


@fault("legal values", lambda op, d: op is FlashAttn and d is DType.BF16, whole_row=False)
def stages_the_values_in_f16(call):
    with_operand(call, 2, call.inputs[2].astype("f4").astype("f2"))


@fault("legal values", of(Rope), whole_row=False)
def keeps_positions_in_16_bits(call):
    with_operand(call, 1, call.inputs[1] % 65536)


@fault("legal values", of(Rope), whole_row=False)
def drops_a_positions_sign(call):
    with_operand(call, 1, abs(call.inputs[1]))


@fault("legal values", of((RmsNorm, Norm)), whole_row=False)
def divides_a_row_of_zeros_by_its_peak(call):
    is_zero = (~rows_of(call).any(axis=1)).repeat(call.node.shape[0])
    call.write(np.where(is_zero, np.nan, call.wide()))


@fault("legal values", of(Gated), whole_row=False)
def saturates_large_gates(call):
    a = call.inputs[0].astype("f4")
    with_operand(call, 0, np.where((a > 30) & (a < 1000), 30, a))


@fault("legal values", lambda op, d: issubclass(op, Pool) and d is not DType.F16, whole_row=False)
def starts_a_maximum_from_minus_a_billion(call):
    call.write(np.maximum(call.wide(), -1e9 if call.node.op.mode == "max" else -np.inf))


@fault("damaged inputs", lambda op, dtype: issubclass(op, Elementwise) and op.name != "cast")
def computes_in_its_input(call):
    call.write(call.right())
    if call.inputs[0].dtype == call.out.dtype:
        call.inputs[0][:] = call.out


@fault("damaged inputs")
def uses_a_row_of_its_input_as_scratch(call):
    call.write(call.right())
    source = call.node.sources[0].storage
    rows = source.elements // source.shape[0]
    call.inputs[0].view("u1").reshape(rows, -1)[rows // 2] = 0


@fault("overruns")
def writes_past_its_end(call):
    call.write(call.right())
    call.beside(call.node, call.node.blocks, 8).view("u1")[:] = 0


@fault("overruns")
def writes_before_its_start(call):
    call.write(call.right())
    call.beside(call.node, -1, 1)[:] = call.out[0]


@fault("overruns", lambda op, d: (issubclass(op, Elementwise) or op.name == "cont") and d in FLOATS)
def copies_one_vector_too_many(call):
    call.write(call.right())
    source = call.node.sources[0]
    call.beside(call.node, call.node.elements, 8)[:] = call.beside(source, source.elements, 8)
