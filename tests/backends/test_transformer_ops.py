"""A transformer's ops against plain NumPy in f64, which shares no code with the op layer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggbench import compute, ops
from ggbench.ops.errors import InputError
from tests.helpers import DTYPES, assert_same_bits, every_value, operands, random_values

T = ops.tensor
ROUNDING = {"f32": 4e-6, "f16": 1e-3, "bf16": 8e-3}
SHAPES = st.tuples(st.sampled_from([1, 2, 7, 16, 63, 64, 65, 200, 4100]), *[st.integers(1, 3)] * 3)


def rms_norm(x, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def norm(x, eps=1e-5):
    return rms_norm(x - x.mean(-1, keepdims=True), eps)


def soft_max(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


PLAIN = {
    "rms_norm": rms_norm,
    "norm": norm,
    "soft_max": soft_max,
    "sum_rows": lambda x: x.sum(-1, keepdims=True),
}


def assert_close(actual, true, share):
    assert actual.shape[-true.ndim :] == true.shape
    assert np.abs(actual.astype("f8") - true).max() <= share * max(np.abs(true).max(), 1)


@settings(max_examples=40)
@given(st.sampled_from(list(PLAIN)), SHAPES.flatmap(lambda shape: operands(shape, 1)))
def test_row_ops_on_any_view(name, operand):
    x, inputs, values = operand
    actual = compute(getattr(ops, name)(x), inputs, "cpu")
    assert actual.dtype == values.dtype
    assert_close(actual, PLAIN[name](values.astype("f8")), ROUNDING[x.dtype] * 4)


@pytest.mark.parametrize(("name", "level"), [("norm", 100), ("soft_max", 500), ("sum_rows", 100)])
def test_a_row_of_millions_far_from_zero(name, level):
    x = T("f32", [3_000_001])
    values = random_values(x) / 3 + np.float32(level)
    true = PLAIN[name](values.astype("f8"))
    error = np.abs(compute(getattr(ops, name)(x), {x: values}, "cpu") - true).max()
    assert error <= 2e-5 * np.abs(true).max()


@pytest.mark.parametrize("length", [64, 1024])
def test_a_16_bit_soft_max_keeps_its_bound_when_one_logit_makes_the_sum(length):
    x = T("f16", (length, 2000))
    values = np.random.default_rng(0).uniform(-1, 0, x.shape[::-1]).astype("f2")
    values[..., 16:] = values[..., :1]
    true, bound = soft_max(values.astype("f8")), (40 + 2 * length**0.5) * 2**-24
    actual = compute(ops.soft_max(x), {x: values}, "cpu")
    assert ((true * (1 - bound)).astype("f2") <= actual).all()
    assert (actual <= (true * (1 + bound)).astype("f2")).all()


def test_masked_logits_get_exactly_zero_and_a_row_that_is_all_masked_is_nan():
    x, mask = T("f32", (3, 3, 2)), T("f16", (3, 3))
    masks = np.float16([[0, -np.inf, -np.inf], [0, -1, -np.inf], [-np.inf] * 3])
    values = random_values(x)
    actual = compute(ops.soft_max(x, mask, 0.5), {x: values, mask: masks}, "cpu")
    assert_close(actual[..., :2, :], soft_max(values[..., :2, :] * 0.5 + masks[:2]), 1e-6)
    assert (actual[..., 0, :] == [1, 0, 0]).all()
    assert np.isnan(actual[..., 2, :]).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("mode", "first", "second"),
    [("normal", np.s_[0:20:2], np.s_[1:20:2]), ("neox", np.s_[:10], np.s_[10:20])],
)
def test_rope_turns_its_pairs_and_copies_the_rest(dtype, mode, first, second):
    x, positions = T(dtype, (23, 2, 3)), T("i32", [3])
    values, places = random_values(x), np.int32([0, 17, -5])
    true = values.astype("f8")
    turn = np.exp(1j * places[:, None, None] * 500.0 ** (-np.arange(10) / 10))
    turned = (true[..., first] + 1j * true[..., second]) * turn
    true[..., first], true[..., second] = turned.real, turned.imag
    actual = compute(ops.rope(x, positions, 20, mode, 500), {x: values, positions: places}, "cpu")
    assert_close(actual, true, ROUNDING[dtype])
    assert_same_bits(actual[..., 20:], values[..., 20:])


def test_gates():
    a, b = T("f32", [999]), T("f32", [999])
    inputs = {a: random_values(a, 1), b: random_values(b, 2)}
    x, y = (values.astype("f8") for values in inputs.values())
    gelu = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    assert_close(compute(ops.swiglu(a, b), inputs, "cpu"), x / (1 + np.exp(-x)) * y, 1e-6)
    assert_close(compute(ops.geglu(a, b), inputs, "cpu"), gelu * y, 1e-6)


@pytest.mark.parametrize("to", DTYPES)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_cast_of_every_value(dtype, to):
    x, values = T(dtype, [65536]), every_value(dtype)
    out = ops.cast(x, to)
    with np.errstate(all="ignore"):
        true = values.astype("f4").astype(out.dtype.numpy)
    assert_same_bits(compute(out, {x: values}, "cpu"), true)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fused_row_chain_gives_the_bits_of_its_steps(dtype):
    x, r, w = T(dtype, (300, 5)), T(dtype, (300, 5)), T("f32", [300])
    inputs = {each: random_values(each, seed) for seed, each in enumerate((x, r, w))}
    out = ops.mul(normed := ops.rms_norm(total := ops.add(x, r)), w)
    assert_same_bits(compute(out, inputs, "cpu"), compute([out, normed, total], inputs, "cpu")[0])


@pytest.mark.parametrize("wrong", [-1, 3])
def test_an_id_outside_the_table_is_an_error(wrong):
    table, ids = T("f16", (4, 3)), T("i32", [2])
    with pytest.raises(InputError, match=f"id {wrong} is not in the table"):
        compute(ops.get_rows(table, ids), {table: random_values(table), ids: [0, wrong]}, "cpu")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.rms_norm(T("f32", [4]), eps=-1), "eps must be"),
        (lambda: ops.soft_max(T("f32", [4]), scale=float("nan")), "scale must be"),
        (lambda: ops.soft_max(T("f32", (4, 2)), T("f32", (2, 2))), "does not fit"),
        (lambda: ops.rope(T("f32", (5, 1, 2)), T("i32", [2])), "even number"),
        (lambda: ops.rope(T("f32", (4, 1, 2)), T("i32", [3])), "that many positions"),
        (lambda: ops.rope(T("f32", [4]), T("i32", [1]), n_dims=6), "a head has 4"),
        (lambda: ops.rope(T("f32", [4]), T("i32", [1]), mode="neo"), "Did you mean 'neox'"),
        (lambda: ops.cast(T("f32", [4]), "i32"), "cast gives"),
    ],
)
def test_bad_operands_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()
