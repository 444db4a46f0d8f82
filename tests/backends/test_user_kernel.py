from pathlib import Path

import pytest

from ggbench.backends.protocol import POISONS
from tests.helpers import QUICK, ROOT


def race(cli, source, line="add --size 1K"):
    Path("mine.py").write_text(source)
    return cli(f"{line} --kernel-file mine=mine.py {QUICK} --json")


def test_the_cpu_example_is_verified_and_raced(cli):
    run = race(cli, (ROOT / "examples/kernel_cpu.py").read_text(), "add --size 1K --dtype f16").json
    assert [(c["backend"], c["build"], c["status"]) for c in run["cases"]] == [
        ("cpu", None, "ok"),
        ("cpu", "mine", "ok"),
    ]
    assert [(c["baseline"], c["case"]) for c in run["comparisons"]] == [(0, 1)]
    assert run["cases"][1]["library_path"].endswith("mine.py")


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("cont --shape 8x4", "def kernel(out, x): out[...] = x"),
        (
            "pool1d --shape 8x4 --mode max --kernel 2",
            "def kernel(out, x, kernel): out[...] = x.reshape(4, -1, kernel).max(-1)",
        ),
        ("expr a*a --size 64", "def kernel(out, a): out[...] = a * a"),
        ("expr 'z-2*a' --size 64", "def kernel(out, z, a): out[...] = z - 2 * a"),
    ],
)
def test_a_kernel_gets_views_parameters_and_an_expressions_inputs(cli, line, source):
    assert [case["reason"] for case in race(cli, source, line).json["cases"]] == [None, None]


@pytest.mark.parametrize(
    ("source", "status", "reason"),
    [
        (
            "def kernel(out, a, b):\n    out[:] = a[5]\n",
            "failed",
            "line 2: `out[:] = a[5]` raised Index",
        ),
        ("import nothing_here\n", "failed", "line 1: `import nothing_here`"),
        ("def kernel(out, a, b)\n", "failed", "SyntaxError"),
        ("def add(out, a, b): pass\n", "failed", "no function kernel"),
        ("def kernel(out, a, b): out[:] = a - b\n", "wrong", "the reference gives"),
        (
            "calls = []\ndef kernel(out, a, b):\n  if not calls: out[:] = a + b; calls.append(1)\n",
            "wrong",
            "never written",
        ),
        ("def kernel(out, a, b): return a + b\n", "wrong", "never written"),
    ],
)
def test_a_mistake_is_a_row_that_shows_the_users_line(cli, source, status, reason):
    result = race(cli, source)
    ours, theirs = result.json["cases"]
    assert (result.code, ours["status"], theirs["status"]) == (1, "ok", status)
    assert reason in theirs["reason"]


def test_a_missing_file_is_refused(cli):
    result = cli("add --kernel-file mine=nowhere.py")
    assert (result.code, "no file nowhere.py" in result.message) == (2, True)


@pytest.mark.parametrize("pattern", POISONS)
def test_a_kernels_own_nan_may_equal_the_poison(cli, pattern):
    source = f"def kernel(out, a, b): out.view('u2')[...] = {pattern}"
    theirs = race(cli, source, "div --size 1K --fill 0").json["cases"][1]
    assert (theirs["status"], theirs["reason"]) == ("ok", None)
    assert race(cli, source, "div --size 1K").json["cases"][1]["status"] == "wrong"


def test_poison_does_not_pass_for_an_expected_nan(cli):
    source = "def kernel(out, a, b): out[..., :7] = out[..., 8:] = float('nan')"
    theirs = race(cli, source, "div --size 1K --fill 0").json["cases"][1]
    assert "element 7 was never written" in theirs["reason"]
