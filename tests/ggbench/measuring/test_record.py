"""The record says what ran."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ggbench.backends import limits
from ggbench.backends.ggml.locate import default_library
from tests.helpers import QUICK, needs

ADD = "def kernel(out, a, b): out[...] = a + b\n"
KERNEL = f"add --size 1K --backend numpy --kernel-file mine=mine.py {QUICK}"


def test_compare_says_that_a_file_changed(cli):
    for source in (ADD, f"{ADD}# edited"):
        Path("mine.py").write_text(source)
        case = cli(f"{KERNEL} --json").json["cases"][1]
        assert case["file_hashes"] == {"mine.py": hashlib.sha256(source.encode()).hexdigest()}
    assert "mine mine.py sha256" in cli("compare --json").json["environment_differences"]


def test_a_file_that_changes_during_the_run_is_warned_of(cli):
    Path("mine.py").write_text(f"open('mine.py', 'a').write('#')\n{ADD}")
    assert "changed during the run" in cli(KERNEL).message


def test_variables_that_change_speed_are_listed_but_no_secret(cli, monkeypatch):
    line = f"add --size 1K --backend numpy {QUICK} --json"
    monkeypatch.delenv("OMP_PROC_BIND", raising=False)
    cli(line)
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.setenv("GGML_RPC_TOKEN", "hunter2")
    assert "hunter2" not in cli(line).out
    assert cli("compare --json").json["environment_differences"]["OMP_PROC_BIND"] == [None, "true"]


@needs("ggml")
def test_a_debug_build_and_two_equal_builds_are_warned_of(cli):
    for name, kind in (("old", "Release"), ("new", "Debug")):
        shutil.copytree(default_library().parent, Path(name, "bin"))
        Path(name, "CMakeCache.txt").write_text(f"X:BOOL=ON\nCMAKE_BUILD_TYPE:STRING={kind}\n")
    result = cli(f"add --size 1K --ggml-lib old=old --ggml-lib new=new {QUICK} --json")
    assert [c["versions"]["ggml build type"] for c in result.json["cases"]] == ["Release", "Debug"]
    assert ("ggml:new is a Debug" in result.message, "old is a" in result.message) == (True, False)
    assert "ggml:old and ggml:new are byte for byte the same" in result.message


def test_one_busy_core_of_several_is_seen_from_the_cpu_time(cli):
    Path("mine.py").write_text(ADD)
    line = f"add --size 8M --kernel-file mine=mine.py {QUICK} --json"
    result = cli(f"{line} --threads 2")
    assert 0 < result.json["cases"][1]["busy_cores"] < 1.1
    assert "cpu:mine kept only one core busy in add, though it was given 2" in result.message
    assert "one core" not in cli(f"{line} --threads 1").message


def test_a_kernels_own_processes_are_warned_of(cli):
    Path("mine.py").write_text(ADD)
    assert "other processes" not in cli(KERNEL).message
    child = "import subprocess\nchild = subprocess.Popen(['sleep', '60'])\n"
    Path("mine.py").write_text(child + ADD)
    assert "numpy:mine starts other processes" in cli(KERNEL).message


@pytest.mark.skipif(
    sys.platform != "linux" or limits.usable_cpus() < 2, reason="needs Linux and 2 CPUs"
)
def test_a_narrowed_affinity_is_named():
    cpu = min(os.sched_getaffinity(0))
    script = (
        f"import os; os.sched_setaffinity(0, [{cpu}])  # as OpenMP does, when it is imported\n"
        "from ggbench import measure, ops; a = ops.tensor('f32', [8])\n"
        "print(measure(ops.neg(a), 'numpy', rounds=1).environment.affinity)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, f"narrowed to CPU {cpu}" in done.stderr) == (f"[{cpu}]\n", True)


def test_a_bound_too_wide_to_verify_much_is_warned_of(cli):
    line = f"pool1d --size 3M --kernel 3M --backend cpu {QUICK}"
    assert "verifies little" not in cli(line).message
    assert "verifies little" in cli(f"{line} --fill 0.1").message
