import pytest


def test_the_matrix_counts_each_op_and_dtype(cli):
    result = cli("check --op neg,pool1d --dtype f16 --backend numpy")
    assert result.code == 0
    assert "op f16 bound used neg 9/0/0 0% pool1d 0/30/0 -" in result.text
    assert "as a share of what its op allows" in result.text
    assert "30 unsupported: NumPy has no pool1d" in result.text


@pytest.mark.parametrize(
    ("backend", "status", "reason"),
    [
        ("offbyonebit", "wrong", "the reference gives"),
        ("overruns", "wrong", "wrote beside its output"),
        ("aborts", "failed", "rows are contiguous"),
    ],
)
def test_a_failure_comes_with_a_command_that_repeats_it(cli, backend, status, reason):
    result = cli(f"check --op neg --dtype f16 --seed 3 --backend {backend} --json")
    first = result.json["cases"][0]
    assert (result.code, first["status"], len(result.json["cases"])) == (1, status, 9)
    assert reason in first["reason"]
    assert cli(first["command"].removeprefix("ggbench") + " --json").json["cases"] == [first]


def test_a_crash_fails_that_case_only(cli):
    cases = cli("check --op neg --dtype f32 --backend abortswhenlarge --json").json["cases"]
    assert [case["status"] for case in cases[:4]] == ["passed"] * 3 + ["failed"]
    cases = cli("check --op neg,abs --dtype f32 --backend abortswhenlarge --json").json["cases"]
    assert cases[9]["status"] == "passed"


@pytest.mark.parametrize(
    "options",
    [
        "--op ad",
        "--op neg --case 99",
        "--backend absent",
        "--op pool1d --backend numpy --dtype f32",
    ],
)
def test_checking_nothing_is_an_error(cli, options):
    assert cli(f"check {options}").code == 2
