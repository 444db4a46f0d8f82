import numpy as np
import pytest
from llvmlite import ir

from ggbench import ops
from ggbench.backends.cpu.code import Code
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.ops.reference import Reference
from tests.backends.cpu.test_kernels import HOST, TARGETS, X86, assembly, run
from tests.helpers import WIDE_TARGET, assert_same_bits


def bf16_dots_target(monkeypatch):
    """Gets the kernels of Zen 5, with two multiply-adds in the place of each dot product."""
    usual = Code.intrinsic

    def flushed(builder, x):
        low, high, zero = (ir.Constant(x.type, [v] * 16) for v in (-(2.0**-126), 2.0**-126, 0.0))
        is_tiny = builder.and_(
            builder.fcmp_ordered(">", x, low), builder.fcmp_ordered("<", x, high)
        )
        return builder.select(is_tiny, zero, x)

    def intrinsic(code, name, result, *arguments):
        if "dpbf16ps" not in name:
            return usual(code, name, result, *arguments)
        builder, (total, *pairs) = code.builder, arguments
        sixteen = ir.Constant(pairs[0].type, [16] * result.count)
        for halves in ([builder.lshr(pair, sixteen) for pair in pairs], pairs):
            a, b = (builder.bitcast(builder.shl(half, sixteen), result) for half in halves)
            total = builder.fadd(total, builder.fmul(flushed(builder, a), flushed(builder, b)))
        return total

    monkeypatch.setattr(Code, "intrinsic", intrinsic)
    monkeypatch.setattr(type(WIDE_TARGET), "has_quick_bf16_dots", True)
    return WIDE_TARGET


@pytest.mark.skipif(not HOST.has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize(
    ("length", "rows", "tokens", "heads"),
    [(1100, 35, 2, 1), (256, 32, 8, 1), (301, 37, 5, 1), (7, 33, 2, 6)],
)
@pytest.mark.parametrize("name", ["avx2", "host", "dots"])
def test_bf16_products_in_pairs(length, rows, tokens, heads, name, monkeypatch):
    target = bf16_dots_target(monkeypatch) if name == "dots" else TARGETS.get(name, HOST)
    w, x = ops.tensor("bf16", (length, rows)), ops.tensor("f32", (tokens, length, heads))
    chance = np.random.default_rng(0)
    weights = chance.integers(-9, 9, w.shape[::-1]).astype("f4")
    values = chance.integers(-999, 999, x.shape[::-1]).astype("f4")  # too long for bf16
    weights[..., 3, -1], values[..., -1, 1] = np.nan, np.inf
    out, inputs = ops.mul_mat(w, ops.transpose(x)), {w: w.dtype.encoded(weights), x: values}
    used = w.dtype.encoded(values).astype("f4") if target.has_quick_bf16_dots else values
    with np.errstate(invalid="ignore"):
        expected = (weights @ used).swapaxes(-1, -2)
    assert_same_bits(run(out, inputs, target), expected)


def test_zen_gets_its_bf16_dot_product_unless_memory_is_the_limit():
    target = Target(X86, "znver4", TARGETS["avx512"].features + ",+avx512bf16")
    w = ops.tensor("bf16", (4096, 64))
    outs = [ops.mul_mat(w, ops.tensor("f32", (4096, n))) for n in (1, 8)]
    one, eight = (assembly(out, target) for out in outs)
    assert "vdpbf16ps" not in one
    assert "vdpbf16ps" in assembly(outs[0], target, Tuning.for_host(1))
    assert (eight.count("vdpbf16ps"), eight.count("vfmadd")) == (4 * 8, 0)


@pytest.mark.parametrize("tiny_weight", [True, False])
@pytest.mark.parametrize(("large", "flushed"), [(np.inf, np.nan), (2.0**100, 0)])
def test_only_a_bf16_product_may_take_a_subnormal_as_zero(tiny_weight, large, flushed):
    pair = [2.0**-130, large] if tiny_weight else [large, 2.0**-130]
    for dtype in ("bf16", "f32"):
        w, x = ops.tensor(dtype, [1]), ops.tensor("f32", [1])
        values = {t: t.dtype.encoded(np.array([v])) for t, v in zip((w, x), pair, strict=True)}
        expected = Reference(values).at(ops.mul_mat(w, x), np.arange(1))
        assert expected.accepts(np.float32([large * 2.0**-130])).all()
        assert expected.accepts(np.float32([flushed])).all() == (dtype == "bf16")
