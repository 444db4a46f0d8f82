"""A gate is green only if nothing looks too slow, and every case is still there."""

import subprocess
import sys
from pathlib import Path

import pytest

from ggbench.measuring import measurement
from tests.ggbench.measuring.test_stopping import timed  # noqa: F401
from tests.helpers import ROOT
from tests.runs import case, save, sized

GATE = "--fail-if-slower 5%"
KERNEL = ROOT / "examples/kernel_cpu.py"
M = 1 << 20


def test_a_case_that_looks_too_slow_is_undecided_in_every_format(cli):
    save(case(0.100))
    save(case(0.111))
    result = cli(f"compare {GATE}")
    assert (result.code, result.out.split()[0]) == (3, "Undecided:")
    assert "later against earlier looks 11.0% slower" in result.message
    gate = cli(f"compare {GATE} --json").json["gate"]
    assert (gate["passed"], gate["verdict"]) == (False, "undecided")
    assert cli(f"compare {GATE} --format md").out.startswith("**Undecided:")


def test_a_real_failure_outranks_an_undecided_case(cli):
    save(case(0.100), sized(64))
    save(case(0.111), sized(64, time_s=0.2))
    result = cli(f"compare {GATE}")
    assert (result.code, result.out.split()[0]) == (1, "Failed:")


@pytest.mark.parametrize("command", ["add --size 1K", "suite dtypes --op add --size 1K"])
def test_a_measuring_command_is_undecided_too(cli, timed, command):  # noqa: F811
    timed(lambda job, n: 1.11 * 1.2 ** (-1) ** n if job.settings.dtype == "f16" else 1)
    result = cli(f"{command} --dtype f32,f16 --backend numpy --rounds 4 {GATE}")
    assert (result.code, result.out.split()[0]) == (3, "Undecided:")
    assert cli(f"compare latest {GATE}").code == 3


def test_what_looks_too_slow_gets_more_rounds_when_our_time_is_up(cli, timed, monkeypatch):  # noqa: F811
    timed(lambda job, n: 1.3 if job.settings.dtype == "f16" and n in (0, 2) else 1)
    monkeypatch.setattr(measurement.Measurement, "_share_of_time", lambda _: 1)
    result = cli(f"add --size 1K --dtype f32,f16 --backend numpy {GATE} --json")
    assert (result.code, result.json["settings"]["rounds"] > 5) == (0, True)


@pytest.mark.parametrize(
    ("lost", "name", "narrowing"),
    [
        (sized(8 * M), "add 8M f32 cpu", "--size 4M"),
        (sized(8 * M), "add 8M f32 cpu", "--shape 4M"),
        (sized(4 * M, dtype="f16"), "add 4M f16 cpu", "--dtype f32"),
        (sized(4 * M, backend="torch"), "add 4M f32 torch", "--backend cpu"),
        (sized(4 * M, op="mul"), "mul 4M f32 cpu", "--op add"),
        (sized(4 * M, cache="cold"), "add 4M f32 cpu cold", "--allow-missing"),
    ],
)
def test_a_case_that_vanished_fails_unless_it_is_left_out(cli, lost, name, narrowing):
    save(lost, sized(4 * M), label="old")
    save(sized(4 * M), label="new")
    result = cli(f"compare old new {GATE}")
    assert (result.code, f"{name} is in old, but missing" in result.text) == (1, True)
    assert narrowing.split()[0] in result.message
    assert cli(f"compare old new {GATE} {narrowing}").code == 0


def test_another_dtype_stands_in_only_if_the_baseline_asks_for_that(cli):
    save(case())
    save(case(dtype="f16"))
    assert [cli(f"compare {GATE} {more}").code for more in ("", "--baseline dtype=f32")] == [1, 0]


def test_a_filter_that_matches_nothing_is_an_error(cli):
    save()
    save()
    result = cli(f"compare {GATE} --size 500M,8M")
    assert (result.code, "--size 8M. Choose from: 500M" in result.message) == (2, True)


def test_a_narrowed_run_keeps_its_own_comparisons(cli, timed):  # noqa: F811
    timed(lambda job, _: 2 if (job.settings.dtype, job.case.work.elements) == ("f16", 16) else 1)
    cli("add --size 8,16 --dtype f32,f16 --backend numpy --rounds 3")
    assert [cli(f"compare latest {GATE} --size {size}").code for size in (8, 16)] == [0, 1]


@pytest.mark.parametrize(("new_s", "code"), [(2, 0), (4, 1)])
def test_later_kernel_files_are_gated_against_the_first(cli, timed, new_s, code):  # noqa: F811
    timed(lambda job, _: {None: 1, "old": 3, "new": new_s}[job.entry.build])
    files = f"--kernel-file=old={KERNEL}", f"--kernel-file=new={KERNEL}"
    result = cli(f"add --size 1K --backend numpy --rounds 3 {GATE}", *files)
    assert (result.code, "numpy:new against numpy:old" in result.text) == (code, True)
    assert cli(f"compare latest {GATE}").code == code


@pytest.mark.parametrize("backend", ["", "--backend cpu,numpy"])
def test_a_kernel_file_is_compared_with_a_backend_that_runs_the_case(cli, timed, backend):  # noqa: F811
    timed(lambda job, _: 2 if job.entry.build else 1)
    line = f"mul-mat --shape 64x8 --batch 16 --dtype f32 --rounds 3 {backend} {GATE} --json"
    run = cli(line, f"--kernel-file=mine={KERNEL}").json
    (finding,) = run["gate"]["findings"]
    assert (finding["kind"], run["cases"][finding["baseline"]]["status"]) == ("slower", "ok")
    assert len(run["cases"]) == (3 if backend else 2)


def test_killed_workers_fail_the_gate(cli):
    result = cli(f"add --size 1K --dtype f32,f16 --backend killed --rounds 2 {GATE}")
    assert (result.code, result.out.split()[0], "SIGKILL" in result.err) == (1, "Failed:", True)
    assert cli(f"compare latest {GATE}").code == 1


@pytest.mark.parametrize("statuses", [("failed", "failed"), ("failed", "ok")])
def test_saved_runs_whose_workers_were_killed_fail_the_gate(cli, statuses):
    for status in statuses:
        save(case(status=status))
    assert cli(f"compare {GATE}").code == 1


def test_a_reason_is_printed_once_where_the_two_streams_meet():
    save(case(0.1))
    save(case(0.2))
    command = [sys.executable, "-m", "ggbench", "compare", *GATE.split()]
    with Path("log").open("w") as log:
        done = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT)
    assert (done.returncode, Path("log").read_text().count("100.0% slower")) == (1, 1)


@pytest.mark.parametrize("other", ["--size 8K --threads 1", "--size 4K --threads 2"])
def test_other_work_or_other_settings_do_not_stand_in_for_a_case(cli, other):
    for label, options in (("old", "--size 4K --threads 1"), ("new", other)):
        cli(f"neg {options} --backend cpu --rounds 2 --samples 2 --label {label}")
    result = cli("compare old new --fail-if-slower 9999%")
    assert (result.code, "missing from a later run" in result.text) == (1, True)
