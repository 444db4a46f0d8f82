"""The figure `error`, against what each dtype's bits predict."""

from pathlib import Path

import pytest

from ggbench.backends.registry import BACKENDS
from ggbench.cases.works import read_works
from ggbench.ops.declaration import OPS
from ggbench.worker.accuracy import relative_error
from tests.helpers import QUICK, job_of, needs

SMALL = {
    "timestep-embedding": {"size": 300},
    "rope": {"shape": "64x4x9"},
    "get-rows": {"shape": "256x40", "rows": 20},
    "mul-mat": {"shape": "512x256"},
}


def error_of(op, dtype):
    (work,) = read_works(OPS[op], {"dtype": dtype} | SMALL.get(op, {"shape": "256x200"}))
    job = job_of(work.graph.outputs)
    program = BACKENDS["cpu"].load().prepare(job.plan, job.on, 1)
    program.allocate()
    try:
        return relative_error(program, job.graph, seed=0)
    finally:
        program.close()


@pytest.mark.parametrize("op", sorted(OPS.keys() - {"flash-attn", "timestep-embedding"}))
def test_each_op_loses_about_what_its_dtype_rounds_away(op):
    single, half = (error_of(op, f"f32:{d}" if op == "cast" else d) for d in ("f32", "f16"))
    assert single < 2**-24 * (2000 if op == "rope" else 20)  # whose angles are f32 too
    assert 2**-11 / 8 < half < 2**-11 * 2


def test_f32_is_held_against_f64_and_not_against_itself():
    assert 2**-24 / 4 < error_of("add", "f32") < 2**-24


@pytest.mark.parametrize(("dtype", "levels"), [("q8_0", 127), ("q4_0", 8)])
def test_a_quantised_type_loses_a_share_of_its_step(dtype, levels):
    """The largest of 32 normal values is about 2.36, and rounding is uniform within a step."""
    predicted = 2.36 / levels / 12**0.5
    assert error_of("get-rows", dtype) == pytest.approx(predicted, rel=0.15)
    assert error_of("cast", f"f32:{dtype}") == pytest.approx(predicted, rel=0.15)


def test_it_is_shown_only_where_dtypes_are_compared_and_can_be_encoded(cli):
    line = f"mul-mat --shape 512x64 --backend cpu {QUICK}"
    assert "rror" not in cli(f"{line} --dtype f16").text
    assert "not a model's" in cli(f"{line} --dtype q8_0,q4_K").text
    q8, q4 = cli("show --json").json["cases"]
    assert (0.003 < q8["error"] < 0.015, q4["error"]) == (True, None)
    assert f"{q8['error']:.1e}" in cli("compare").text


def test_dtypes_get_the_same_inputs_even_where_one_overflows(cli):
    line = f"expr exp(a*a) --size 4K --dtype f32,f16,bf16 --backend numpy {QUICK}"
    assert "or a result overflows" in cli(line).text
    assert [case["error"] is None for case in cli("show --json").json["cases"]] == [
        False,
        True,
        False,
    ]


def test_a_kernel_that_refuses_the_random_values_keeps_its_time(cli):
    Path("mine.py").write_text(
        "def kernel(out, x):\n"
        "    if x.min() < -2:\n"
        "        raise NotImplementedError\n"
        "    out[...] = x.sum(axis=-1, keepdims=True)\n"
    )
    line = f"sum-rows --shape 64x64 --fill 1.5 --kernel-file mine=mine.py {QUICK} --json"
    mine = cli(line).json["cases"][-1]
    assert (mine["status"], mine["error"]) == ("ok", None)


def test_a_comparison_of_many_ops_gives_both_sides_errors(cli):
    cases = "".join(f'[[case]]\nop = "{op}"\n' for op in ("add", "mul", "exp"))
    Path("ops.toml").write_text(f'size = "4K"\ndtype = "f32,f16"\n{cases}')
    text = cli(f"suite ops.toml --backend numpy {QUICK}").text
    table = text.partition("Error is")[0]
    assert (table.count("e-08"), table.count("e-04"), text.count("not a model's")) == (3, 3, 1)


@needs("ggml")
def test_attention_with_a_quantised_cache_loses_more_than_with_f16(cli):
    line = f"flash-attn --context 256 --heads 4 --kv-heads 2 --backend ggml {QUICK} --json"
    half, q4 = (case["error"] for case in cli(f"{line} --dtype f16,q4_0").json["cases"])
    assert 1e-4 < half < 0.01 < q4 < 0.3
