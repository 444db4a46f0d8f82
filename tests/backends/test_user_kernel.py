import subprocess
from pathlib import Path

import pytest

from ggbench.backends.protocol import POISONS
from tests.helpers import QUICK, ROOT, needs, strict_json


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


def pooled(result):
    return f"def kernel(out, x): out[...] = {result}"


WHOLE = "pool2d --shape 512x512x16 --kernel 512x512"
MEAN = ".mean((2, 3), 'f8', keepdims=True)"
REMEMBERS = """
import numpy as np
last = []
def kernel(out, x):
    if not (last and np.array_equal(last[0], x)):
        last[:] = x.copy(), np.tanh(x.astype('f8'))
    out[...] = last[1]
"""


@pytest.mark.parametrize(
    ("line", "source", "reason"),
    [
        ("pool2d --shape 2048x2048 --kernel 2048x2048", pooled("0"), "is 0"),
        (WHOLE, pooled(f"x{MEAN}"), None),
        (WHOLE, pooled(f"x[:, :, :256]{MEAN}"), "reference gives"),
        (WHOLE, pooled(f"x[:, :, :-1]{MEAN}"), "reference gives"),
        (f"{WHOLE} --mode max", pooled("x[:, :, :-1].max((2, 3), keepdims=True)"), "reference"),
        ("pool2d --shape 224x224x64 --kernel 224x224 --mode max --dtype f16", pooled("4"), "is 4"),
        (
            "pool1d --shape 1M --kernel 32 --mode max",
            pooled("x.reshape(-1, 32).max(1, initial=0)"),
            "is 0",
        ),
        (
            "relu --size 64K",
            "def kernel(out, x): x[x < 0] = 0; out[...] = x",
            "changed its input",
        ),
        (
            "add --size 1M",
            "import ctypes\ndef kernel(out, a, b):\n"
            "  out[...] = a + b; ctypes.memset(out.ctypes.data + out.nbytes, 0, 32)",
            "wrote beside its output",
        ),
        *(
            (
                f"add --size {size}",
                "def kernel(out, a, b):\n  if out.flat[0] != a.flat[0] + b.flat[0]: out[:] = a + b",
                "the reference gives",
            )
            for size in ("1M", "20M")
        ),
        ("tanh --size 16K", REMEMBERS, "reuses that answer"),
    ],
)
def test_no_shortcut_gets_a_time(cli, line, source, reason):
    ours, theirs = race(cli, source, line).json["cases"]
    assert (ours["status"], theirs["status"]) == ("ok", "wrong" if reason else "ok")
    assert (reason or "") in (theirs["reason"] or "")


@pytest.mark.parametrize(
    "body",
    [
        "t = a.astype('f4') * b + c; t = t * 0.7; out[...] = t / (1 + np.exp(-t))",
        "t = ((a * b + c) * a.dtype.type(0.7)).astype('f4'); out[...] = t / (1 + np.exp(-t))",
    ],
    ids=["kept wide", "rounded"],
)
def test_a_chain_may_keep_its_steps_wide_or_round_them(cli, body):
    source = f"import numpy as np\ndef kernel(out, a, b, c): {body}"
    line = "expr 'silu((a*b+c)*0.7)' --size 64K --dtype f16"
    assert [case["reason"] for case in race(cli, source, line).json["cases"]] == [None, None]
    nudged = race(cli, f"{source}; out *= 1.01", line).json["cases"][1]
    assert nudged["status"] == "wrong"


def test_check_takes_a_kernel_file_which_may_decline_cases(cli):
    example = f"--kernel-file=mine={ROOT / 'examples/kernel_cpu.py'}"
    cases = cli("check --op add --dtype f16 --json", example).json["cases"]
    statuses = {case["about"]: case["status"] for case in cases}
    assert (statuses["every row length"], statuses["row"]) == ("passed", "unsupported")
    assert {(c["build"], c["command"]) for c in cases} == {("mine", None)}
    assert "--op add" in cli("check", example).message


def test_a_failure_of_check_shows_the_shapes_and_the_place(cli):
    Path("mine.py").write_text(
        "def kernel(out, x):\n  out[...] = -x\n  if x.size == 23: out[..., 22] = 9"
    )
    result = cli("check --op neg --dtype f32 --kernel-file mine=mine.py -o out.json")
    assert "It lies at (22, 0, 0, 0) of neg(23 f32)" in result.message
    (fault,) = (c for c in strict_json(Path("out.json").read_text())["cases"] if c["command"])
    assert (result.code, cli(fault["command"].removeprefix("ggbench")).code) == (1, 1)


ROPE_WITH_ITS_FIRST_TABLE = """
import numpy as np
table = []
def kernel(out, x, positions):
    if not table:
        table.append(np.exp(1j * positions.reshape(-1, 1, 1) * 1e4 ** (-np.arange(64) / 64)))
    out.view("c8")[...] = x.view("c8") * table[0]
"""
ATTENTION = """
import gguf, numpy as np
held = []
def kernel(out, q, k, v, mask, scale):
    if not held or {decodes_again}:
        held[:] = [gguf.dequantize(each[0], gguf.GGMLQuantizationType.Q8_0) for each in (k, v)]
    logits = q.reshape(2, -1, 128) @ held[0].mT * scale + mask[0, 0]
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    out[0, 0] = (shares / shares.sum(-1, keepdims=True) @ held[1]).reshape(-1, 128)
"""
ATTENTION_IN_BF16 = """
import torch
def kernel(out, q, k, v, mask, scale):
    operands = q.bfloat16(), k[:, :, {keys}], v[:, :, {keys}], mask[..., {keys}].bfloat16()
    attend = torch.nn.functional.scaled_dot_product_attention
    out.copy_(attend(*operands, scale=scale, enable_gqa=True).transpose(1, 2))
"""
HEADS = "flash-attn --heads 8 --kv-heads 2"


@pytest.mark.parametrize(
    ("line", "source", "status"),
    [
        ("rope --shape 128x1x4096", ROPE_WITH_ITS_FIRST_TABLE, "wrong"),
        ("rope --shape 128x32x1", ROPE_WITH_ITS_FIRST_TABLE, "wrong"),
        (f"{HEADS} --dtype q8_0", ATTENTION.format(decodes_again=True), "ok"),
        (f"{HEADS} --dtype q8_0", ATTENTION.format(decodes_again=False), "wrong"),
        *(
            pytest.param(
                f"{HEADS} --dtype bf16 --backend torch",
                ATTENTION_IN_BF16.format(keys=keys),
                status,
                marks=needs("torch"),
            )
            for keys, status in ((":", "ok"), (":-1", "wrong"))
        ),
    ],
    ids=["rope", "one token", "decoding", "decoding once", "every key", "no last key"],
)
def test_what_changes_in_a_model_changes_between_calls(cli, line, source, status):
    Path("mine.py").write_text(source)
    run = cli(f"{line} --kernel-file mine=mine.py --rounds 1 --samples 5 --json").json
    assert run["cases"][-1]["status"] == status


def test_one_wrong_element_of_a_large_result_is_found(cli):
    source = "import numpy\ndef kernel(out, a, b):\n    numpy.add(a, b, out=out)\n"
    source += "    out.reshape(-1)[10_000_019] += 1\n"
    ours, mine = race(cli, source, "add --size 20M --dtype f32").json["cases"]
    assert (ours["verified"], mine["status"]) == ("full", "wrong")
    assert mine["reason"].endswith("Wrong: 1 of the 20,971,520 elements")


def test_the_libraries_that_a_kernel_loads_are_part_of_its_record(cli):
    wrapper = (
        "import ctypes, pathlib, numpy\n"
        "def kernel(out, x):\n"
        "    ctypes.CDLL(str(pathlib.Path(__file__).with_name('libmine.so')))\n"
        "    numpy.negative(x, out=out)\n"
    )

    def build(folder, number):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "wrapper.py").write_text(wrapper)
        command = ["gcc", "-shared", "-xc", "-", "-o", f"{folder}/libmine.so"]
        subprocess.run(command, input=f"int number = {number};".encode(), check=True)

    line = f"neg --size 1K --kernel-file a=a/wrapper.py --kernel-file b=b/wrapper.py {QUICK}"
    build("a", 1)
    build("b", 2)
    result = cli(f"{line} --json")
    assert "byte for byte" not in result.message
    assert list(result.json["cases"][-1]["file_hashes"]) == ["wrapper.py", "libmine.so"]
    build("b", 1)
    assert "cpu:a and cpu:b are byte for byte the same" in cli(line).message
    assert "b libmine.so sha256" in cli("compare --json").json["environment_differences"]
