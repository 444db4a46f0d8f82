"""Whole commands with real workers, one of which misbehaves."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ggbench.ops.errors import InputError
from ggbench.records import store
from tests.helpers import QUICK, strict_json

MIB = 1 << 20


@pytest.mark.parametrize(
    ("backend", "status", "reason"),
    [
        ("killed", "failed", "SIGKILL"),
        ("aborts", "failed", "rows are contiguous"),
        ("raises", "failed", "ZeroDivisionError: no lanes"),
        ("hangs", "failed", "--timeout"),
        ("offbyonebit", "wrong", "element 4,095 is"),
        ("idle", "wrong", "never written"),
    ],
)
def test_a_fault_costs_its_own_row_only(cli, backend, status, reason):
    result = cli(f"add --size 4K --backend numpy,{backend},numpy {QUICK} --timeout 3 --json")
    cases = result.json["cases"]
    assert (result.code, [case["status"] for case in cases]) == (1, ["ok", status, "ok"])
    assert reason in cases[1]["reason"]
    assert (cases[1]["median_s"], cases[1]["samples_s"]) == (None, [])
    assert [(c["baseline"], c["case"]) for c in result.json["comparisons"]] == [(0, 2)]


def test_unsupported_rows_say_why_and_exit_0(cli):
    result = cli(f"add --size 4K --backend numpy,refuses,absent {QUICK}")
    assert result.code == 0
    assert "refuses - unsupported: it only does convolutions" in result.text
    assert 'pip install ".[absent]"' in result.text


def test_exit_2_when_no_case_can_start(cli):
    result = cli("add --size 4K --backend absent")
    assert (result.code, result.out) == (2, "")
    assert "no_such_package is not installed" in result.message


def test_a_case_too_large_beside_others_exits_1(cli):
    result = cli(f"add --size 4K,4T --backend numpy {QUICK} --json")
    assert (result.code, [c["status"] for c in result.json["cases"]]) == (1, ["ok", "too_large"])


def test_native_chatter_stays_off_stdout(cli):
    result = cli(f"add --size 4K --backend chatty {QUICK} --json")
    assert result.json["cases"][0]["status"] == "ok"
    assert "native chatter" in result.err


@pytest.mark.skipif(sys.platform != "linux", reason="a sampled peak can miss a brief allocation")
def test_host_peak_is_measured_not_planned(cli):
    _ballast = b"x" * (300 * MIB)  # the parent's peak must not leak into the workers'
    cases = cli(f"add --size 8M --backend cpu,greedy {QUICK} --json").json["cases"]
    assert [case["planned_bytes"] for case in cases] == [96 * MIB] * 2
    peaks = [case["host_peak_bytes"] / MIB for case in cases]
    assert peaks == pytest.approx([96, 160], rel=0.02)


def test_in_place_values_do_not_drift(cli):
    line = "mul --size 1K --backend cpu --inplace --fill 1.5,2.5 --head 1 --rounds 1 --samples 1000"
    (case,) = cli(f"{line} --json").json["cases"]
    assert (case["status"], case["head"], case["calls_per_sample"]) == ("ok", [3.75], [1])


def test_fresh_workers_take_shuffled_turns_one_at_a_time(cli):
    assert cli("add --size 1K --backend logs,logs --rounds 2 --samples 16 --warmup 1").code == 0
    log = [line.split() for line in Path("calls.log").read_text().splitlines()]
    calls = 2 * 17 + 1  # the first round has one more, which measures the error
    assert [event for _, event in log] == ["start", "end"] * 2 * calls
    turns = [(log[i][0], log[i + 2][0]) for i in range(0, len(log), 4)]
    assert all(first != second for first, second in turns)
    assert len(set(turns)) == 4  # both orders, of each round's own two processes


def test_a_full_disk_does_not_cost_the_table(cli, monkeypatch):
    def full(path, content):
        raise InputError("No space left on device")

    monkeypatch.setattr(store, "write_atomically", full)
    result = cli(f"add --size 1K --backend numpy {QUICK}")
    assert (result.code, "numpy" in result.out) == (1, True)
    assert "not saved: No space" in result.message
    assert "Saved as" not in result.message


def start(line):
    command = [sys.executable, "-m", "tests.fakes", *line.split()]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_keeps_its_first_case_and_leaves_no_worker(sent, code):
    parent, pid_file = start(f"add --size 100,4K --backend hangs {QUICK}"), Path("hanging.pid")
    wait_until(lambda: pid_file.exists() and pid_file.read_text())
    parent.send_signal(sent)
    _, err = parent.communicate(timeout=60)
    assert (parent.returncode, "Traceback" in err) == (code, False)
    wait_until(lambda: is_gone(int(pid_file.read_text())))
    (saved,) = Path("results").iterdir()
    run = strict_json(saved.read_text())
    assert run["complete"] is False
    assert [(case["elements"], case["status"]) for case in run["cases"]] == [(100, "ok")]


def test_commands_at_once_keep_their_own_files():
    commands = [start(f"add --size 1K --backend numpy {QUICK} --label {n}") for n in range(3)]
    assert [command.wait(timeout=120) for command in commands] == [0, 0, 0]
    labels = {strict_json(path.read_text())["label"] for path in Path("results").iterdir()}
    assert labels == {"0", "1", "2"}
