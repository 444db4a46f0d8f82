"""Short rows are computed several at a time, and must not feel their neighbours."""

from dataclasses import replace

import numpy as np
import pytest

from ggbench import ops
from ggbench.backends.cpu import row_walks
from tests.backends.cpu.test_kernels import RUNNABLE, run
from tests.helpers import TINY_CACHES

ROWS = 43  # five groups, and three rows that are left over
LARGE_CACHE = replace(TINY_CACHES, last_level_bytes=1 << 30)


def soft_max(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


PLAIN = {
    ops.norm: lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
    ops.soft_max: soft_max,
    ops.sum_rows: lambda x: x.sum(-1),
}


@pytest.mark.parametrize("op", PLAIN)
@pytest.mark.parametrize(
    ("dtype", "length", "tuning", "target", "inplace"),
    [
        ("f32", 3, TINY_CACHES, "host", False),
        ("f32", 16, TINY_CACHES, "host", False),
        ("f32", 31, LARGE_CACHE, "baseline", True),
        ("f16", 31, TINY_CACHES, "host", True),
        ("f16", 197, LARGE_CACHE, "host", False),
        ("bf16", 128, LARGE_CACHE, "host", True),
    ],
)
def test_each_row_gets_its_own_totals(op, dtype, length, tuning, target, inplace, monkeypatch):
    grouped, in_groups = [], row_walks._in_groups
    monkeypatch.setattr(row_walks, "_in_groups", lambda *how: grouped.append(1) or in_groups(*how))
    x, number = ops.tensor(dtype, (length, ROWS)), np.arange(ROWS)[:, None]
    values = np.random.default_rng(0).uniform(0, 1, (ROWS, length)) * (1 + number % 5) + number / 8
    values[[2, 41], 1] = np.nan
    stored = x.dtype.encoded(values)
    result = run(op(x), {x: stored}, RUNNABLE[target], tuning, inplace)
    expected = PLAIN[op](x.dtype.decoded(stored).astype(float)).ravel()
    error = {"f32": 1e-4, "f16": 2e-3, "bf16": 1e-2}[dtype]
    np.testing.assert_allclose(x.dtype.decoded(result), expected, rtol=error, atol=1e-4)
    assert grouped or (op is ops.sum_rows and length > 48)


@pytest.mark.parametrize("op", PLAIN)
@pytest.mark.parametrize("length", [3, 7, 16, 21])
def test_a_left_over_row_has_the_bits_of_a_grouped_one(op, length):
    x = ops.tensor("f32", (length, 9))
    for row in np.random.default_rng(0).normal(size=(3, length)).astype(np.float32):
        result = run(op(x), {x: np.tile(row, 9)}).reshape(9, -1)
        assert (result == result[0]).all()
