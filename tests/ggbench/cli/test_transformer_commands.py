import pytest

from tests.helpers import QUICK, needs


def planned(cli, line):
    result = cli(f"{line} --backend cpu --dry-run --format json")
    assert result.code == 0, result.err
    return result.json["cases"]


@pytest.mark.parametrize(
    ("line", "op", "params"),
    [
        ("rms_norm --eps 1e-6", "rms-norm", {"eps": 1e-6}),
        ("softmax --mask fp16 --scale 0.125", "soft-max", {"scale": 0.125, "mask": "f16"}),
        ("rope --mode NeoX", "rope", {"n_dims": 128, "mode": "neox", "freq_base": 10000}),
        ("expr 'softmax(x, m, scale=0.5)'", "expr", {"expr": "soft_max(x,m,scale=0.5)"}),
        ("expr 'norm(norm)'", "expr", {"expr": "norm(norm)"}),
    ],
)
def test_spellings(cli, line, op, params):
    (case,) = planned(cli, line)
    assert (case["op"], case["dtype"], case["params"]) == (op, "f32", params)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("soft-max --mask causal", "Choose from: none, f32, f16, bf16"),
        ("rope --shape 1M", "such as 128x32x512"),
        ("cast --dtype f32:f16:f32", "names 3 operands"),
        ("norm --cache hot", "Choose from: warm, cold"),
        ("expr 'rms_norm(x, scale=2)'", "takes only eps"),
        ("expr 'rms_norm(x, eps=y)'", "column 17"),
        ("expr 'x*rms_norm(2)'", "not a number"),
    ],
)
def test_mistakes(cli, line, message):
    result = cli(line)
    assert result.code == 2
    assert message in result.message


def test_casts_of_one_shape_are_compared(cli):
    assert planned(cli, "cast")[0]["dtype"] == "f32:f16"
    run = cli(f"cast --size 4K --dtype f32:f16,f16:f32 --backend cpu --format json {QUICK}").json
    assert [case["bytes_moved"] for case in run["cases"]] == [6 * 4096] * 2
    assert len(run["comparisons"]) == 1


def test_a_chain_around_a_row_op_is_one_kernel(cli):
    fused, unfused = planned(
        cli, "expr 'rms_norm(x+r)*w' --shape 64x8 --input w=64 --fusion on,off"
    )
    assert (fused["bytes_moved"], unfused["bytes_moved"]) == (
        4 * (3 * 512 + 64),
        4 * (7 * 512 + 64),
    )


def test_a_long_flat_sum_runs(cli):
    result = cli("expr", "+".join("ab" * 125), *f"--size 64 --backend cpu {QUICK}".split())
    assert result.code == 0, result.err


def test_a_sum_is_held_against_a_read(cli):
    result = cli(f"sum-rows --shape 512x512 --ceiling --backend cpu {QUICK}")
    assert "of read" in result.out
    assert "The read ceiling" in result.text


@needs("torch")
def test_torch_compile_runs_a_chain_and_is_verified(cli):
    line = "expr 'rms_norm(x+r)*w' --shape 256x64 --input w=256 --dtype f16 --backend torch.compile"
    run = cli(f"{line} --format json {QUICK}").json
    (case,) = run["cases"]
    assert (case["backend"], case["status"], case["reason"]) == ("torch-compile", "ok", None)
    assert case["bytes_moved"] == 2 * (3 * 256 * 64 + 256)
    assert not [warning for warning in run["warnings"] if "processes" in warning]


def test_a_sum_that_drops_the_tail_of_a_long_row_is_wrong(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def kernel(out, x): out[..., 0] = x[..., :-1].sum(-1)")
    cases = cli(f"sum-rows --size 4M --kernel-file mine=mine.py --format json {QUICK}").json[
        "cases"
    ]
    assert [case["status"] for case in cases] == ["ok", "wrong"]
