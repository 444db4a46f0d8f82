"""Quantised types, products and attention against `gguf` and plain NumPy in f64."""

from contextlib import closing

import gguf
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from ggbench import compute, measure, ops
from ggbench.backends.blocks import FORMATS
from ggbench.backends.cpu.backend import CpuBackend, CpuProgram, generate
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.peers.numpy_peer import NumpyProgram
from ggbench.ops.catalog import trials
from ggbench.ops.dtypes import QUANTISED, DType
from ggbench.ops.errors import InputError
from ggbench.ops.graph import Graph
from ggbench.ops.reference import Reference
from ggbench.worker.inputs import input_blocks
from tests.backends.cuda.test_source import run_on_host
from tests.helpers import QUICK, conform, job_of, needs, random_values
from tests.standin.toolchain import needs_compiler

T = ops.tensor


def drawn(out):
    """Each input as `compute` takes it, and as numbers."""
    arrays, numbers = {}, []
    for each, block in input_blocks(Graph.of(out), 0, None).items():
        stored = np.resize(block, each.blocks)
        numbers.append(DType.decoded(stored).reshape(each.shape[::-1]))
        arrays[each] = stored.view("u1") if each.dtype.is_quantised else stored
        arrays[each] = arrays[each].reshape(*each.shape[:0:-1], -1)
    return arrays, numbers


def test_our_types_are_those_that_gguf_decodes_in_any_letter_case():
    def decodes(kind):
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], "u1"), kind)
        except NotImplementedError:
            return False
        return gguf.GGML_QUANT_SIZES[kind][0] > 1

    theirs = [kind.name for kind in gguf.GGMLQuantizationType if decodes(kind)]
    assert {DType.parse(name) for name in theirs} == set(QUANTISED)
    assert (DType.parse("q4_k"), DType.Q4_K.bits_per_element) == ("q4_K", 4.5)


@pytest.mark.parametrize("dtype", ["bf16", *FORMATS])
def test_a_grouped_product(dtype):
    out = ops.mul_mat(T(dtype, (512, 21, 2, 2)), T("f32", (512, 2, 4, 2)))
    arrays, (weights, x) = drawn(out)
    true = x @ weights.repeat(2, axis=1).swapaxes(2, 3)
    assert abs(compute(out, arrays, "cpu") - true).max() < 1e-6 * abs(true).max()


def test_the_bound_of_a_product_is_a_thousandth_of_ggmls_own_two_percent():
    out = ops.mul_mat(T("q4_K", (4096, 512)), T("f32", [4096]))
    expected = Reference(input_blocks(Graph.of(out), 0, None)).at(out, np.arange(512))
    low, high = expected.interval
    assert 0 < np.median(high - low) / 2 < 0.022 / 1000 * expected.value.std()


def test_a_nan_among_the_activations_reaches_the_result():
    out = ops.mul_mat(T("q4_0", (64, 3)), x := T("f32", (64, 2)))
    arrays, _ = drawn(out)
    arrays[x][..., 1, 40] = np.nan
    assert np.isnan(compute(out, arrays, "cpu"))[0, 0].tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize(
    ("cpu", "features", "instruction"),
    [
        ("haswell", "+avx,+avx2,+fma,+f16c", "vpmaddubsw"),
        ("alderlake", "+avx,+avx2,+fma,+f16c,+avxvnni", "vpdpbusd"),
        ("icelake-server", "+avx,+avx2,+f16c,+avx512f,+avx512vnni", "vpdpbusd"),
        ("neoverse-n1", "+neon,+dotprod", "sdot"),
    ],
)
def test_each_target_gets_its_dot_product(cpu, features, instruction):
    target = Target(f"{'aarch64' if 'neon' in features else 'x86_64'}-linux-gnu", cpu, features)
    plan = job_of(ops.mul_mat(T("q8_0", (64, 16)), T("f32", (64, 3)))).plan
    assert instruction in target.assembly(generate(plan, target, Tuning(1, 1, 1))[0])


class Avx2(CpuBackend):
    def prepare(self, plan, device, threads):
        target = Target(Target.host().triple, "haswell", "+avx,+avx2,+fma,+f16c")
        return CpuProgram(plan, target, Tuning.for_host(threads))


@pytest.mark.skipif(not Target.host().has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("backend", [Avx2, CpuBackend])
def test_every_format_with_and_without_vnni(backend):
    cases = [t for t in trials(2, ["mul-mat"], FORMATS) if t.about == "a few columns"]
    assert conform(backend(), "mul-mat", fuses=True, cases=cases) == []


def awkward_blocks():
    values = random_values(T("f32", (32, 40)))[0, 0]
    values[0], values[1], values[2] = 0, -0.0, np.arange(32) - 15.5
    values[3:6] = np.random.default_rng(0).integers(-254, 255, (3, 32)) / 2  # ties between levels
    values[3:6, 7] = 127
    values[6, :4], values[7, :4] = (-99, 99, 99, 0), (99, -99, -99, 0)  # ties between peaks
    values[8] *= 1e-6
    values[9] = np.random.default_rng(1).integers(-16, 17, 32) / 2
    values[9, 0] = -8
    return values


@pytest.mark.parametrize("to", ["q8_0", "q4_0"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_compiler)])
def test_quantising_gives_ggmls_bytes(where, dtype, to):
    x = T(dtype, (32, 40))
    values, out = x.dtype.encoded(awkward_blocks()), ops.cast(x, to)
    actual = compute(out, {x: values}, "cpu") if where == "cpu" else run_on_host(out, {x: values})
    # To ggml a block of -0 has a peak of +0; gguf differs there.
    true = gguf.quantize(values.astype("f4") + 0, DType(to).in_gguf)
    assert actual.tobytes() == true.tobytes()


@pytest.mark.parametrize("dtype", FORMATS)
def test_decoding_gives_ggufs_values(dtype):
    table, ids = T(dtype, (512, 3)), T("i32", [2])
    outputs = [ops.cast(table, "f32"), ops.get_rows(table, ids)]
    arrays = drawn(outputs)[0] | {ids: [2, 0]}
    whole, rows = compute(outputs, arrays, "cpu")
    true = gguf.dequantize(arrays[table], dtype.in_gguf)
    assert (whole.tobytes(), rows.tobytes()) == (true.tobytes(), true[0, 0, [2, 0]].tobytes())


def test_a_chain_through_a_quantised_value_is_verified():
    x, up, down = T("f32", (256, 2)), T("q4_K", (256, 64)), T("f32", (64, 32))
    hidden = ops.silu(ops.mul_mat(up, ops.rms_norm(x)))
    out = ops.mul_mat(ops.cast(ops.tanh(down), "q8_0"), hidden)
    (case,) = measure(out, "cpu", rounds=1, samples=2).cases
    assert (case.status, case.reason) == ("ok", None)


@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(b, marks=needs(b)) for b in ("ggml", "torch"))]
)
def test_attention_with_grouped_heads_and_a_causal_mask(backend):
    cache = [T("f32", (32, 9, 2)) for _ in "kv"]
    out = ops.flash_attn(T("f32", (32, 3, 4)), *cache, T("f16", (9, 3)))
    arrays, (q, k, v, mask) = drawn(out)
    assert np.isinf(mask[0, 0]).sum(axis=1).tolist() == [2, 1, 0]
    shares = np.exp(q @ k.repeat(2, axis=1).swapaxes(2, 3) / np.sqrt(32) + mask)
    true = (shares / shares.sum(-1, keepdims=True) @ v.repeat(2, axis=1)).swapaxes(1, 2)
    assert abs(compute(out, arrays, backend) - true).max() < 1e-5


def test_the_table_gives_bits_and_both_rates_and_advises_a_cold_cache(cli):
    result = cli(f"matmul --shape 512x256 --batch 2 --dtype f16,Q4_K --ceiling --threads 1 {QUICK}")
    for words in ("weight", "bits", "GB/s GFLOP/s", "of read", "q4_K cpu 4.5", "--cache cold"):
        assert words in result.text
    half, small = cli("show --json").json["cases"]
    assert (half["flops"], small["bits_per_weight"]) == (2 * 512 * 256 * 2, 4.5)
    assert small["bytes_moved"] == 256 * 2 * 144 + 4 * 2 * (512 + 256)


def test_a_product_keeps_no_decoded_copy(cli):
    line = f"mul-mat --shape 4096x14336 --dtype q4_K --backend cpu {QUICK} --json"
    (case,) = cli(line).json["cases"]
    assert case["host_peak_bytes"] == pytest.approx(case["planned_bytes"], rel=0.02)


def test_numpy_multiplies_with_its_threads(cli):
    line = f"mul-mat --shape 64x64 --batch 40 --backend numpy,cpu --threads 2 {QUICK} --json"
    theirs, ours = cli(line).json["cases"]
    assert (theirs["status"], theirs["threads"], theirs["repack"]) == ("ok", 2, None)
    assert "at most 8 columns" in ours["reason"]


def test_numpys_blas_gets_its_callers_threads_back():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    before, plan = threads(), job_of(ops.mul_mat(T("f32", [4]), T("f32", [4]))).plan
    with closing(NumpyProgram(plan, 3)):
        assert threads() == {3}
    assert threads() == before


def test_a_users_kernel_gets_blocks_as_bytes(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gguf\n"
        "def kernel(out, weights, x):\n"
        "    out[:] = x @ gguf.dequantize(weights, gguf.GGMLQuantizationType.Q5_K).mT\n"
    )
    line = f"mul-mat --shape 256x8 --dtype q5_K --kernel-file mine=mine.py {QUICK} --json"
    assert cli(line).json["cases"][-1]["status"] == "ok"


@needs("torch")
def test_a_users_kernel_has_the_bound_of_the_library_that_it_is_written_in(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def kernel(out, w, x): out.copy_(x.to(w.dtype) @ w.mT)")
    line = f"mul-mat --shape 256x8 --backend torch --kernel-file mine=mine.py {QUICK} --json"
    assert [case["status"] for case in cli(line).json["cases"]] == ["ok", "ok"]


def test_a_suite_gives_a_quantised_type_only_to_the_ops_that_take_it(cli):
    cases = cli("suite quants --dtype q4_K --threads 1 --dry-run --json").json["cases"]
    assert {c["dtype"] for c in cases if c["op"] != "cast"} == {"q4_K"}
    assert "f32:q8_0" in {c["dtype"] for c in cases}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mul-mat --shape 4000x8 --dtype q4_K", "Try a length of 3840 or 4096"),
        ("cast --shape 20x8 --dtype f32:q8_0", "Try a length of 32;"),
        ("mul-mat --dtype Q4_K_M", "mostly q4_K, with some q6_K"),
        ("mul-mat --batch 0", "--batch must be 1 or more"),
        ("mul-mat --dtype q8_0 --fill 1", "Leave out --fill"),
        ("cast --dtype f32:q4_K", "or q8_0 or q4_0, not q4_K"),
        ("cast --dtype q8_0", "as in q8_0:f32"),
        ("add --dtype q8_0", "add takes f32 or f16 or bf16"),
        ("expr a+1 --dtype q8_0", "Quantised types are for"),
        ("flash-attn --heads 6 --kv-heads 4", "divide --heads"),
        ("flash-attn --head-size 80 --dtype q8_0", "64 or 96"),
    ],
)
def test_bad_input_is_named(cli, line, message):
    result = cli(line)
    assert (result.code, message in result.message) == (2, True), result.err


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.transpose(T("q8_0", (32, 32))), "leave that first"),
        (lambda: ops.mul_mat(T("f16", (8, 2)), T("f32", [9])), "differ on axis 0"),
        (lambda: ops.mul_mat(T("f16", (8, 2, 2)), T("f32", (8, 1, 3))), "do not group"),
        (lambda: ops.mul_mat(T("f16", [8]), T("f16", [8])), "takes f32 as x"),
        (lambda: compute(ops.cast(x := T("q8_0", [32]), "f32"), {x: np.ones(32)}), "as uint8"),
    ],
)
def test_bad_operands_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()
