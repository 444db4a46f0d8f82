"""`--size` is exactly that many elements, in rows."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggbench.cases.works import read_works
from ggbench.ops.declaration import OPS
from ggbench.ops.tensors import format_shape


def only_work(op, **options):
    (work,) = read_works(OPS.get(op), options)
    return work


@pytest.mark.parametrize(
    ("op", "options", "shape"),
    [
        ("add", {"size": "32M"}, "4096x8192"),
        ("add", {"size": "1e6"}, "8000x125"),
        ("add", {"size": "1K"}, "1024"),
        ("add", {"shape": "32M"}, "33554432"),
        ("mul-mat", {"size": "16M"}, "4096x4096"),
        ("mul-mat", {"size": "4K", "dtype": "q4_K"}, "256x16"),
        ("rms-norm", {"size": "16M"}, "4096x4096"),
        ("rope", {"size": "16M"}, "128x32x4096"),
        ("timestep-embedding", {"size": "64K"}, "65536"),
        ("mul", {"size": "16M", "b_shape": "1M"}, "1048576x16"),
        ("pool1d", {"size": "1M", "kernel": "10000"}, "16384x64"),
        ("expr", {"size": "3M", "expr": "rms_norm(x)*w", "input": "w=6144"}, "6144x512"),
    ],
)
def test_a_size_is_laid_out_like_the_ops_default_shape(op, options, shape):
    work = only_work(op, **options)
    assert (format_shape(work.shape), work.note) == (shape, None)


@given(st.sampled_from(["cast", "mul-mat", "get-rows"]), st.integers(1, 10**6))
def test_the_count_is_exact_and_no_dtype_changes_the_shape(op, blocks):
    dtypes = [f"{d}:f32" if op == "cast" else d for d in ("f16", "q8_0", "q4_K")]
    works = read_works(OPS[op], {"size": 256 * blocks, "dtype": dtypes})
    (shape,) = {tuple(work.shape) for work in works}
    assert math.prod(shape) == 256 * blocks


def test_a_sweep_shows_count_and_shape_and_a_prime_is_said_to_be_one_row(cli):
    result = cli("add --size 1000003,1M --backend numpy --dry-run")
    assert "1,048,576 4096x256 f32" in result.text
    assert (result.message.count("it is one row"), "Size 1000003" in result.err) == (1, True)
