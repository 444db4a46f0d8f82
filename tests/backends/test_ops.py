"""Each op against its definition written out plainly, sharing no code with the reference."""

import math

import numpy as np
import pytest
import scipy.special
from hypothesis import assume, given
from hypothesis import strategies as st

from ggbench import compute, ops
from ggbench.ops.dtypes import FLOATS, DType
from ggbench.ops.graph import Graph
from ggbench.ops.reference import Reference
from tests.helpers import assert_same_bits, every_value, operands

FLT_MAX = float(np.finfo(np.float32).max)
UNARY = {
    "neg": np.negative,
    "abs": np.abs,
    "sqr": np.square,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="module")
def backend(request):
    if request.param == "cuda":
        request.getfixturevalue("card")
    return request.param


def f32_values():
    chance = np.random.default_rng(0)
    patterns = chance.integers(2**32, size=500_000, dtype=np.uint32).view(np.float32)
    dense = [chance.uniform(-limit, limit, 500_000) for limit in (1.5, 10, 105)]
    return np.concatenate([patterns, *dense, [0, -0.0, np.inf, -np.inf, FLT_MAX]], dtype=np.float32)


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_unary_ops_keep_their_stated_bounds_on_every_value(backend, name, dtype):
    x = f32_values() if dtype is DType.F32 else every_value(dtype)
    tensor = ops.tensor(dtype, x.shape)
    found = compute(getattr(ops, name)(tensor), {tensor: x}, backend).ravel().astype(float)
    true = UNARY[name](x.astype(float))
    bound = np.nan_to_num(np.spacing(np.abs(true).astype(np.float32)).astype(float))
    bound *= 0 if name in ("neg", "abs", "sqr", "sqrt", "relu") else 4
    bound += 1e-36 * (name in ("sigmoid", "silu", "gelu"))
    if name == "gelu":
        bound += np.where(x < 0, 2**-24 * np.minimum(np.abs(x.astype(float)), 10), 0)
    low, high = (dtype.encoded(true + sign * bound).astype(float) for sign in (-1, 1))
    right = ((low <= found) & (found <= high)) | (np.isnan(found) & np.isnan(true))
    assert right.all(), (x[~right][:4], found[~right][:4], true[~right][:4])


def test_zeros_keep_their_signs(backend):
    x = ops.tensor("f32", (2,))
    results = compute(
        [ops.neg(x), ops.tanh(x), ops.sqrt(x), ops.silu(x)], {x: [0.0, -0.0]}, backend
    )
    signs = [np.signbit(result).ravel().tolist() for result in results]
    assert signs == [[True, False], [False, True], [False, True], [False, True]]


@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 4, 9, 40]), min_size=4, max_size=4))
def test_cont_of_any_view(backend, data, shape):
    view, inputs, expected = data.draw(operands(shape, 0))
    assert_same_bits(compute(ops.cont(view), inputs, backend), expected)


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_more_threads_than_work(threads):
    x = ops.tensor("f32", (2,))
    out = ops.cont(ops.transpose(x))
    assert out.shape == (1, 2, 1, 1)
    assert compute(out, {x: [1, 2]}, "cpu", threads=threads).tolist() == [[[[1], [2]]]]


def plain_pool(x, mode, columns, rows, by_area):
    def spans(length, kernel, stride, padding):
        starts = range(-padding, length + padding - kernel + 1, stride)
        return [slice(max(0, start), max(0, start + kernel)) for start in starts]

    def reduce(window):
        if mode == "max":
            return window.max(axis=(2, 3), initial=-FLT_MAX)
        return window.sum(axis=(2, 3)) / (columns[0] * rows[0] if by_area else window.shape[3] or 1)

    across, down = spans(x.shape[3], *columns), spans(x.shape[2], *rows)
    cells = [[reduce(x[:, :, r, c].astype(float)) for c in across] for r in down]
    return np.transpose(cells, (2, 3, 0, 1))


windows = st.tuples(st.integers(1, 20), st.integers(1, 12), st.sampled_from([0, 0, 1, 2, 7]))


@given(
    st.data(), st.sampled_from(["avg", "max"]), windows, st.none() | windows, st.integers(1, 150)
)
def test_pools_and_their_reference(backend, data, mode, columns, rows, width):
    x, inputs, values = data.draw(operands([width, data.draw(st.integers(1, 24)), 2, 1], 0))
    used_rows = rows or (1, 1, 0)
    assume(all(n + 2 * w[2] >= w[0] for n, w in zip(x.shape, (columns, used_rows), strict=False)))
    interleaved = [value for pair in zip(columns, used_rows, strict=True) for value in pair]
    out = ops.pool_2d(x, mode, *interleaved) if rows else ops.pool_1d(x, mode, *columns)
    expected = plain_pool(values, mode, columns, used_rows, by_area=bool(rows))
    reference = Reference({tensor: array.ravel() for tensor, array in inputs.items()})
    for found in (compute(out, inputs, backend), reference.at(out, np.arange(out.elements)).value):
        np.testing.assert_allclose(
            found.reshape(expected.shape), expected, atol=2e-6 * (mode == "avg")
        )


@given(windows, st.integers(1, 60))
def test_a_pool_counts_only_the_bytes_that_it_reads(window, length):
    kernel, stride, padding = window
    assume(length + 2 * padding >= kernel)
    starts = range(-padding, length + padding - kernel + 1, stride)
    read = {start + tap for start in starts for tap in range(kernel)} & set(range(length))
    out = ops.pool_1d(ops.tensor("f16", (length,)), "avg", *window)
    assert Graph.of(out).bytes_moved == 2 * len(read) + 4 * len(starts)


def test_the_padded_2d_average_divides_by_the_kernels_area(backend):
    x = ops.tensor("f16", (2, 2))
    result = compute(ops.pool_2d(x, "avg", 2, 2, 2, 2, 1, 1), {x: [[1, 2], [3, 4]]}, backend)
    assert result.ravel().tolist() == [0.25, 0.5, 0.75, 1]


def test_max_keeps_a_nan_anywhere_and_stops_at_minus_flt_max(backend):
    x = ops.tensor("f32", (6,))
    result = compute(
        ops.pool_1d(x, "max", 2), {x: [np.nan, 1, 1, np.nan, -np.inf, -np.inf]}, backend
    )
    np.testing.assert_array_equal(result.ravel(), [np.nan, np.nan, -FLT_MAX])


def test_a_pools_length_is_exact_where_f32_is_not():
    assert ops.pool_1d(ops.tensor("f32", (524_288_000,)), "avg", 3, 3, 0).shape[0] == 174_762_666


@pytest.mark.parametrize("dim", [1, 2, 15, 320, 321])
def test_timestep_embeddings_keep_their_bound(backend, dim):
    values = np.float32([0, 12, 24, -7.5, *np.geomspace(0.01, 3e6, 2000)])
    t, half = ops.tensor("f32", values.shape), dim // 2
    angles = np.outer(values, np.exp(-math.log(10000) * np.arange(half) / (half or 1)))
    expected = np.hstack([np.cos(angles), np.sin(angles), np.zeros((len(values), dim % 2))])
    found = compute(ops.timestep_embedding(t, dim, 10000), {t: values}, backend)[0, 0]
    assert (abs(found - expected) <= 1e-6 + 2.5e-7 * abs(values)[:, None]).all()
    assert (found[:, 2 * half :] == 0).all()


X = ops.tensor("f32", (4,))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ops.pool_1d(X, "avg", 0, 1, 0), "kernel must be"),
        (lambda: ops.pool_1d(X, "avg", 2, 0, 0), "stride must be"),
        (lambda: ops.pool_1d(X, "avg", 2, 1, -1), "padding must be"),
        (lambda: ops.pool_1d(X, "mean", 2), "unknown mode"),
        (lambda: ops.pool_2d(X, "max", 2, 2), "would be empty: on axis 1"),
        (lambda: ops.timestep_embedding(X, 0, 10000), "dim must be"),
        (lambda: ops.timestep_embedding(X, 8, 0), "period must be positive"),
        (lambda: ops.timestep_embedding(ops.tensor("f16", (4,)), 8), "takes f32 as t"),
    ],
)
def test_bad_parameters_are_refused_with_the_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
