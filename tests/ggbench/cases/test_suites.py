from pathlib import Path

import pytest

from ggbench.cases.suites import BUILT_IN, read_suite
from ggbench.listener import Listener
from ggbench.ops.catalog import CHECKED

SUITE = """
dtype = ["f32", "half"]
backend = "numpy"
rounds = 2
samples = 2

[[case]]
op = "mul"
shape = [64, 4]
b-shape = 64

[[case]]
expr = "silu(a*b)"
size = "1K"
dtype = "f16"
"""


def read(text=SUITE, **overrides):
    Path("suite.toml").write_bytes(text.encode())
    cases = read_suite("suite.toml", overrides, Listener()).cases
    return [(c.work.op, c.work.dtype, c.work.shape[0]) for c in cases]


def test_two_runs_of_a_suite_compare_and_gate_case_by_case(cli):
    Path("suite.toml").write_text(SUITE)
    for label in ("old", "new"):
        run = cli(f"suite suite.toml --samples 3 --label {label} --json").json
        assert [[len(samples) for samples in case["samples_s"]] for case in run["cases"]] == [
            [3, 3]
        ] * 3
    result = cli("compare old new --fail-if-slower 99999% --json")
    assert [(c["baseline"], c["case"]) for c in result.json["comparisons"]] == [
        (0, 3),
        (1, 4),
        (2, 5),
    ]
    assert result.code == 0


def test_an_entry_overrides_the_top_and_the_command_line_overrides_both():
    assert read() == [("mul", "f32", 64), ("mul", "f16", 64), ("expr", "f16", 1024)]
    assert read(dtype=["bf16"], size=["2K"]) == [("mul", "bf16", 64), ("expr", "bf16", 2048)]


def test_a_file_saved_on_windows_reads_the_same():
    assert read("\ufeff" + SUITE.replace("\n", "\r\n").replace("b-shape", "b_shape")) == read()


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_suites_are_valid_and_quick_has_every_op(name):
    cases = read_suite(name, {"dtype": "f16"}, Listener()).cases
    assert len(cases) >= 4
    assert name != "quick" or {case.work.op for case in cases} == set(CHECKED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('size = "1K"', 'size = "1KB"', "case 2: key 'size': size '1KB' reads as bytes"),
        ('size = "1K"', 'sise = "1K"', "case 2: unknown key 'sise'. Did you mean 'size'?"),
        ('size = "1K"', "size = 1K", "not valid TOML"),
        ('size = "1K"', "rounds = 3", "case 2: key 'rounds' holds for the whole run"),
        ("b-shape = 64", "b-shape = 5", "case 1: key 'b-shape': shape 5 does not tile"),
        ("b-shape = 64", "inplace = 2", "case 1: key 'inplace'"),
        ('op = "mul"', 'op = "mull"', "case 1: key 'op': unknown op"),
        ('op = "mul"', "", "case 1: key 'op' is missing"),
        ("silu(a*b)", "silu(a*)", "case 2: key 'expr': column"),
        ('dtype = "f16"', 'dtype = "f8"', "case 2: key 'dtype': unknown dtype"),
        ("rounds = 2", "rounds = 0", "key 'rounds'"),
        ("[[case]]", "[[test]]", "lists no cases"),
    ],
)
def test_a_mistake_names_the_entry_and_key(cli, old, new, message):
    Path("suite.toml").write_text(SUITE.replace(old, new))
    result = cli("suite suite.toml")
    assert (result.code, result.out, Path("results").exists()) == (2, "", False)
    assert message in result.message


def test_a_list_within_a_list_is_one_shape():
    assert read(SUITE.replace("[64, 4]", '[["1K", 4], [128, 2]]'))[:4:2] == [
        ("mul", "f32", 1024),
        ("mul", "f32", 128),
    ]


def test_several_ops_are_one_run_and_each_takes_what_it_has(cli):
    result = cli("add, SILU,rms_norm --dtype f32,f16 --shape 64x4 --eps 0.5 --dry-run --json")
    cases = [(case["op"], case["dtype"], case["params"]) for case in result.json["cases"]]
    params = {"add": {}, "silu": {}, "rms-norm": {"eps": 0.5}}
    assert cases == [(op, dtype, own) for op, own in params.items() for dtype in ("f32", "f16")]
    assert "Did you mean 'silu'" in cli("add,sillu").message
    assert "add has no q4_0" in cli("add,mul-mat --dtype f16,q4_0 --dry-run").err
