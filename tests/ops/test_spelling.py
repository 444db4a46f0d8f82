import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggbench.ops.errors import InputError
from ggbench.ops.spelling import format_count, parse_count, parse_shape, parse_sizes

K, M, G = 1 << 10, 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        *((text, [524_288_000]) for text in ("500M", "500m", "500Mi", " 500 M", "1024*1024*500")),
        *((text, [500_000_000]) for text in ("5e8", "500_000_000", "0.5E+9")),
        ("1.5G", [3 * G // 2]),
        ("2^31", [2**31]),
        ("2**31", [2**31]),
        ("1K,2M", [K, 2 * M]),
        ("128, 256", [128, 256]),
        ("4K..32K", [4 * K, 8 * K, 16 * K, 32 * K]),
        ("1M..20M:4", [M, 4 * M, 16 * M, 20 * M]),
    ],
)
def test_sizes(text, sizes):
    assert parse_sizes("--size", text) == sizes


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("500MB", "125M in f32 or 250M in f16"),
        ("500,000,000", "500_000_000"),
        ("4096x512", "--shape"),
        ("0", "smallest size"),
        ("-4", "such as"),
        ("1.5", "whole number"),
        ("1e99", "limit"),
        ("9**9**9", "such as"),
        ("9" * 5000, "too long"),
        ("__import__('os')", "such as"),
        ("1G..4K", "must rise"),
        ("4K..1G:1", "must rise"),
        ("1K,,2K", "empty item"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_sizes_get_advice(text, advice):
    with pytest.raises(InputError, match=advice):
        parse_sizes("--size", text)


@pytest.mark.parametrize("text", ["4096x512", "4KX512", "4096 \N{MULTIPLICATION SIGN} 512x1"])
def test_shapes(text):
    assert parse_shape("--shape", text) == (4096, 512, 1, 1)


@given(st.integers(1, 2**18), st.sampled_from([1, K, M, G]))
def test_a_printed_size_can_be_typed_back(count, unit):
    assert parse_count(format_count(count * unit)) == count * unit


@settings(max_examples=400)
@given(st.text("0123456789.,_*^:eKMiBx- ²٣", max_size=9))
def test_any_text_gives_sizes_or_a_message(text):
    with contextlib.suppress(InputError):
        assert min(parse_sizes("--size", text)) >= 1
