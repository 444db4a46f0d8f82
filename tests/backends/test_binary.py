"""The same arithmetic on every host backend, against plain NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given

from ggbench import compute, ops
from tests.helpers import (
    BINARY,
    DTYPES,
    assert_same_bits,
    binary_problems,
    needs,
    plain_binary,
    random_values,
)

pytestmark = pytest.mark.parametrize(
    "backend", ["cpu", "numpy", pytest.param("torch", marks=needs("torch"))]
)


@given(binary_problems())
def test_random_shapes_strides_and_broadcasts(backend, problem):
    out, inputs, expected = problem
    assert_same_bits(compute(out, inputs, backend), expected)


def test_every_op_and_pair_of_dtypes(backend):
    for name, a_dtype, b_dtype in itertools.product(BINARY, DTYPES, DTYPES):
        a, b = ops.tensor(a_dtype, (77, 3)), ops.tensor(b_dtype, (77,))
        inputs = {a: random_values(a, 1), b: random_values(b, 2)}
        result = compute(getattr(ops, name)(a, b), inputs, backend)
        assert_same_bits(result, plain_binary(name, *inputs.values()))


@pytest.mark.parametrize("name", BINARY)
def test_broadcast_of_one_element(backend, name):
    a, b = ops.tensor("f16", (32,)), ops.tensor("f16", (1,))
    result = compute(getattr(ops, name)(a, b), {a: np.arange(32), b: [0.5]}, backend)
    assert result.ravel().tolist() == BINARY[name](np.arange(32), 0.5).tolist()


def test_mixed_dtypes_tile(backend):
    a, b = ops.tensor("f32", (4,)), ops.tensor("f16", (2,))
    result = compute(ops.mul(a, b), {a: [1, 2, 3, 4], b: [0.5, 2]}, backend)
    assert (result.dtype, result.ravel().tolist()) == (np.float32, [0.5, 4, 1.5, 8])


def test_several_nodes_and_outputs(backend):
    a, b = ops.tensor("f32", (5, 5)), ops.tensor("f32", (5,))
    x, y = random_values(a, 1), random_values(b, 2)
    total = ops.add(a, b)
    last = ops.div(ops.mul(ops.sub(total, a), ops.transpose(total)), b)
    results = compute([last, total, ops.transpose(total)], {a: x, b: y}, backend)
    turned = (x + y).swapaxes(2, 3)
    for result, expected in zip(results, [(x + y - x) * turned / y, x + y, turned], strict=True):
        assert_same_bits(result, expected)
