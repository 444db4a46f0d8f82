from functools import partial
from itertools import count
from unittest.mock import Mock

import pytest

from ggbench import ops
from ggbench.backends import racing, system
from ggbench.backends.limits import host_memory
from ggbench.backends.registry import CPU_COPY
from ggbench.planning.fit import Budget
from ggbench.records.run import Method
from ggbench.worker.session import Session
from ggbench.worker.timing import Timer
from tests.helpers import QUICK, job_of, needs

MIB = 1 << 20
LOGGING_KERNEL = """
import numpy as np
def kernel(out, x):
    with open("calls", "a") as log:
        print(x.ctypes.data, file=log)
    np.negative(x, out=out)
"""


def cold_job(elements):
    return job_of(ops.neg(ops.tensor("f32", [elements])), cache="cold")


def test_between_two_calls_on_a_tensor_lie_several_caches_of_others(cli, tmp_path):
    (tmp_path / "mine.py").write_text(LOGGING_KERNEL)
    result = cli(f"neg --size 1M --cache cold --kernel-file mine=mine.py --format json {QUICK}")
    assert [case["status"] for case in result.json["cases"]] == ["ok", "ok"]
    calls = (tmp_path / "calls").read_text().split()
    copies = len(set(calls)) - 1
    assert copies * 8 * MIB >= 4 * result.json["cases"][1]["cache_bytes"]
    first_copy = next(n for n, address in enumerate(calls) if address != calls[0])
    last_copy = max(n for n, address in enumerate(calls) if address != calls[0])
    rotating = calls[first_copy:last_copy]
    own = calls.index(calls[0], first_copy)  # the last sample's, which may end the rotation
    assert len(set(calls[own - copies : own])) == copies
    assert all(len(set(rotating[n : n + copies])) == copies for n in range(len(rotating) - copies))


@pytest.mark.parametrize("skips", ["seen[-1] != seen[0]", "seen[-1] in set(seen[:-1]) - {seen[0]}"])
def test_copies_that_are_timed_must_be_right_too(cli, tmp_path, skips):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\nseen = []\ndef kernel(out, x):\n    seen.append(x.ctypes.data)\n"
        f"    if not ({skips}): np.negative(x, out=out)\n"
    )
    result = cli(f"neg --size 1M --cache warm,cold --kernel-file m=mine.py --format json {QUICK}")
    assert [case["status"] for case in result.json["cases"]] == ["ok", "ok", "ok", "wrong"]


@pytest.mark.parametrize(
    "backend",
    ["cpu", pytest.param("torch", marks=needs("torch")), pytest.param("ggml", marks=needs("ggml"))],
)
def test_cold_is_compared_with_warm_and_its_copies_are_not_reported(cli, backend):
    line = f"sum-rows --shape 4096x512 --cache warm,cold --backend {backend} --format json {QUICK}"
    run = cli(line).json
    warm, cold = run["cases"]
    assert (warm["cache"], cold["cache"], cold["fits_in_cache"]) == ("warm", "cold", False)
    assert [(c["baseline"], c["case"]) for c in run["comparisons"]] == [(0, 1)]
    assert cold["planned_bytes"] == warm["planned_bytes"]
    assert cold["host_peak_bytes"] < 1.5 * cold["planned_bytes"]


def test_copies_count_towards_what_fits(monkeypatch):
    budget = Budget(host_memory())
    monkeypatch.setattr(system, "last_level_bytes", lambda threads: budget.host.total_bytes // 3)
    refusal = budget.admit(cold_job(16 * MIB)).refusal
    assert refusal.status == "too_large"
    assert "copies of its tensors" in refusal.reason


def test_a_large_case_needs_no_copies_and_a_tiny_one_is_refused(monkeypatch):
    monkeypatch.setattr(system, "last_level_bytes", lambda threads: 32 * MIB)
    assert (cold_job(32 * MIB).copies, cold_job(MIB).copies) == (0, 16)
    assert "times as large" in Budget(host_memory()).admit(cold_job(8)).refusal.reason


def test_a_cold_ceiling_chooses_its_form_cold_and_every_copy_runs_it(monkeypatch):
    ran = []

    def forms(program):
        return {name: partial(ran.append, (name, program)) for name in ("warm", "cold")}

    def second_form_if_copies_rotate(candidates, synchronize, tie):
        ran.clear()
        candidates[0]()
        return int(len(ran) > 1)

    monkeypatch.setattr(system, "last_level_bytes", lambda threads: MIB)
    monkeypatch.setattr(racing, "fastest", second_form_if_copies_rotate)
    monkeypatch.setattr("ggbench.backends.cpu.ceiling._CpuCopyProgram.forms", forms)
    job, session = job_of(ops.cont(ops.tensor("f32", [MIB // 8])), cache="cold"), Session()
    session.load(CPU_COPY)
    session.set_up(job, Method(samples=1))
    assert session.program.form == "warm"
    session.get_ready(others_waiting=False)
    ran.clear()
    session.timer.sample(challenged=False)
    assert {name for name, _ in ran} == {session.program.form} == {"cold"}
    session.clear()
    assert len({program for _, program in ran}) == 1 + job.copies


@pytest.mark.parametrize(("call_s", "laps"), [(0.001, 8), (1, 1)])
def test_inputs_written_again_get_several_laps_to_leave_the_cache_unless_that_is_slow(call_s, laps):
    program, copies, clock = Mock(), [Mock(), Mock()], count(0, call_s)
    timer = Timer(program, Mock(), restore=Mock(), clock=lambda: next(clock))
    timer.rotate_through(copies)
    timer.sample()
    assert [each.run.call_count for each in (program, *copies)] == [1, laps, laps]
