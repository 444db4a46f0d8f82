"""Whole commands through the real CuPy, NVRTC and pynvml, over cards made of host memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ggbench.backends import limits
from tests.helpers import QUICK, ROOT
from tests.standin import cards as standin
from tests.standin import cupy_device
from tests.standin.cards import MIB

cards = standin.cards
COPIES = "copy kernel", "four packs a thread", "cudaMemcpy"


def test_the_main_command_picks_the_idle_card_and_meters_it(cards, cli):
    cards.occupy(0)
    result = cli(f"add --dtype f32,f16 --size 8M {QUICK} --json")
    assert "Using cuda on cuda:1 (Stand-in 1)" in result.message
    assert not {"throttled", "another", "VRAM"} & set(result.message.split())
    for case, mib in zip(result.json["cases"], (96, 48), strict=True):
        assert (case["status"], case["device"], case["threads"]) == ("ok", "cuda:1", None)
        assert (case["vram_peak_bytes"], case["vram_source"]) == (mib * MIB, "NVML")
        assert case["context_bytes"] == cupy_device.CONTEXT_BYTES + 64 * MIB
        assert len(case["kernel_samples_s"][0]) == 2
        (card,) = case["card_rounds"]
        assert (card["temperature_c"], card["sm_clock_mhz"], card["l2_flushed"]) == (
            51,
            1000,
            False,
        )
    assert result.json["comparisons"][0]["memory_ratio"] == 0.5
    uploads = [int(event.split()[2]) for event in cards.events if event.startswith("memcpy 1")]
    assert max(uploads) < MIB


def test_a_worker_keeps_its_card_open_only_while_the_next_round_needs_it(cards, cli):
    Path("suite.toml").write_text(
        'case = [{op = "add", size = "2M", backend = "cuda,cupy"}, {op = "neg", size = "2M"}]'
    )
    run = cli("suite suite.toml --rounds 3 --samples 1 --json").json
    rounds = [case["card_rounds"] for case in run["cases"]]
    assert [[each["processes"] for each in own] for own in rounds] == [[2] * 3, [2] * 3, [1] * 3]
    assert [{each["vram_peak_bytes"] / MIB for each in own} for own in rounds] == [{24}, {24}, {16}]
    assert sum(event.startswith("context") for event in cards.events) == 2


_GATHERS_ON_THE_HOST = """
import ctypes, numpy as np

def on_host(x):
    return np.ndarray(x.shape, x.dtype, (ctypes.c_char * x.nbytes).from_address(x.data.ptr))

def kernel(out, table, ids):
    on_host(out)[:] = on_host(table)[:, :, on_host(ids).ravel()]
"""


def test_even_the_first_call_gets_ids_that_lie_in_the_table(cards, cli):
    Path("mine.py").write_text(_GATHERS_ON_THE_HOST)
    line = f"get-rows --shape 64x50 --rows 9 --backend cuda --kernel-file mine=mine.py {QUICK}"
    assert [case["reason"] for case in cli(f"{line} --json").json["cases"]] == [None, None]


def test_vram_comes_from_the_card_that_cuda_visible_devices_chose(cards, cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    (case,) = cli(f"mul --size 2M --inplace --backend cuda --device 0 {QUICK} --json").json["cases"]
    assert (case["device_name"], case["vram_peak_bytes"]) == ("Stand-in 1", 16 * MIB)


def test_a_warm_case_is_not_flushed_before_its_samples(cards, cli):
    result = cli(f"add --size 4K --backend cuda,numpy {QUICK}")
    assert "kernel" in result.out
    assert "VRAM is from NVML, without the 364 MiB" in result.text
    (on_card, _) = cli("show --json").json["cases"]
    assert (len(on_card["latency_samples_s"][0]), on_card["latency_s"] > 0) == (2, True)
    assert " ".join(cards.events).count("flush synchronize launch synchronize") == 0


def test_a_cold_case_launches_on_copies_that_its_vram_leaves_out(cards, cli):
    def run(cache):
        line = f"add --size 512K --cache {cache} --backend cuda {QUICK} --json"
        return cli(line).json["cases"][0]

    warm, cold = run("warm"), run("cold")
    assert cold["vram_peak_bytes"] == warm["vram_peak_bytes"] == 6 * MIB
    line = f"add --size 64K --cache cold --backend cuda {QUICK} --json"
    (small,) = cli(line).json["cases"]
    assert small["calls_per_sample"][0] * small["planned_bytes"] >= 4 * small["cache_bytes"]


@pytest.mark.parametrize("lack", ["library", "mig"])
def test_without_nvml_cudas_own_figure_is_used_and_named(cards, cli, tmp_path, lack):
    if lack == "library":
        (tmp_path / "libnvidia-ml.so.1").write_text("not a library")
    cards.set(0, **{lack: 1})
    (case,) = cli(f"add --size 2M --backend cuda {QUICK} --json").json["cases"]
    assert (case["vram_peak_bytes"], case["vram_source"]) == (24 * MIB, "cudaMemGetInfo")
    assert case["context_bytes"] is None


def test_throttling_and_other_processes_are_warned_of(cards, cli):
    cards.set(0, throttle=0x24)
    cards.occupy(0)
    message = cli(f"add --size 4K --device cuda:0 {QUICK}").message
    assert "throttled (power cap, thermal)" in message
    assert "another process is using cuda:0" in message


def test_a_delta_that_disagrees_with_the_plan_is_warned_of(cards, cli, monkeypatch):
    monkeypatch.setenv("STANDIN_GRANULE", str(128 * MIB))
    message = cli(f"add --size 2M --backend cuda {QUICK}").message
    assert "took 126 MiB of VRAM where the plan has 24" in message  # less the guards


def test_a_case_too_large_for_the_card_is_refused_before_allocating(cards, cli):
    result = cli("add --size 500M --backend cuda")
    assert result.code == 2
    assert "but 4,096 MiB is free on cuda:0" in result.message
    assert not (cards.root / "events").exists()


def test_running_out_of_memory_costs_one_row(cards, cli):
    cards.set(0, largest_block=64 * MIB)
    result = cli(f"add --size 8M --dtype f32,f16 --backend cuda {QUICK} --json")
    assert (result.code, [case["status"] for case in result.json["cases"]]) == (
        1,
        ["too_large", "ok"],
    )


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("STANDIN_NO_CUPY", "1", 'pip install ".[cuda12]"'),
        ("STANDIN_DRIVER", "0", "no NVIDIA driver"),
        ("STANDIN_DRIVER", "11080", "supports CUDA 11.8, too old"),
        ("CUDA_VISIBLE_DEVICES", "", "sees no card"),
    ],
)
def test_cuda_never_falls_back_and_auto_says_why_it_does(
    cards, cli, monkeypatch, variable, value, cause
):
    monkeypatch.setenv(variable, value)
    forced, auto = cli("add --backend cuda"), cli("add --dry-run --json")
    assert (forced.code, forced.out, auto.json["cases"][0]["backend"]) == (2, "", "cpu")
    assert cause in forced.message
    assert cause in auto.message


def test_devices_lists_cards_with_their_memory(cards, cli, monkeypatch):
    from ggbench.backends import registry

    monkeypatch.setattr(registry, "BACKENDS", {"cuda": registry.BACKENDS["cuda"]})
    cards.occupy(1)
    assert "cuda cuda:1 Stand-in 1 4,096 3,596" in cli("devices").text


@pytest.mark.parametrize("options", ["--dtype f16:f32 --b-shape 1024", "--inplace"])
def test_the_cupy_peer_is_timed_and_metered_like_ours(cards, cli, options):
    line = f"sub --shape 1024x2048 {options} --backend cuda,cupy {QUICK} --json"
    ours, peer = cli(line).json["cases"]
    assert (ours["status"], peer["status"], peer["reason"]) == ("ok", "ok", None)
    assert peer["vram_peak_bytes"] == ours["vram_peak_bytes"] > 0
    assert peer["kernel_median_s"] > 0


def run_python(script):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)


def test_compute_runs_on_a_card(cards):
    script = (
        "from ggbench import compute, ops\n"
        "a, b = ops.tensor('bf16', (4,)), ops.tensor('f16', (2,))\n"
        "out = ops.add(ops.mul(a, b), a)\n"
        "print(compute(out, {a: [1, 2, 3, 4], b: [0.5, 2]}).astype(float).ravel().tolist())\n"
    )
    done = run_python(script)
    assert done.stdout == b"[1.5, 6.0, 4.5, 12.0]\n", done.stderr
    assert cards.events.count("launch") == 1


@pytest.mark.parametrize(
    ("entry", "cache", "replayed"),
    [
        ("BACKENDS['cuda']", "warm", True),
        ("BACKENDS['cupy']", "cold", True),
        ("user_kernel('mine', 'own_stream.py', 'cuda')", "warm", False),
    ],
)
def test_short_calls_are_replayed_unless_the_recording_misses_them(cards, entry, cache, replayed):
    Path("own_stream.py").write_text(
        "import cupy\n"
        "own = cupy.cuda.Stream(non_blocking=True)\n"
        "def kernel(out, a, b):\n"
        "    with own:\n"
        "        cupy.add(a, b, out=out)\n"
    )
    # A stand-in's calls are too slow to count as short, so the limits grow.
    script = f"""
from ggbench import ops
from ggbench.backends.registry import BACKENDS, user_kernel
from ggbench.records.run import Method
from ggbench.worker import card_timing
from ggbench.worker.session import Session
from tests.helpers import job_of

card_timing._RECORDED_BELOW_S, card_timing.MIN_SAMPLE_S = 10, 0.05
session, (a, b) = Session(), (ops.tensor("f32", [1 << 14]) for _ in "ab")
session.load({entry})
job = job_of(ops.add(a, b), session.describe()[0][0], cache={cache!r})
session.set_up(job, Method(samples=2))
session.warm_up()
session.get_ready()
session.timer._chance.choice = lambda calls: calls[-1]  # the copy that is verified at the end
for is_last in (False, True):
    session.sample(is_last, others_waiting=False)
read = session.finish().readings
print(read["verified"], read["replayed"], len(read["latency_samples_s"]), read["calls_per_sample"])
"""
    done = run_python(script)
    assert done.returncode == 0, done.stderr.decode()
    verified, was_replayed, latencies, calls = done.stdout.decode().split()
    assert (verified, was_replayed, latencies) == ("full", str(replayed), "2")
    assert int(calls) > 1
    assert (f"replay {calls}" in cards.events) == replayed


def test_the_cuda_example_races_our_kernel_and_the_ceiling(cards, cli):
    line = f"add --size 1M --backend cuda --ceiling --dump-kernel dump {QUICK} --json"
    run = cli(line, f"--kernel-file=mine={ROOT / 'examples/kernel_cuda.py'}").json
    assert [(case["build"], case["reason"]) for case in run["cases"]] == [
        (None, None),
        ("mine", None),
    ]
    assert all(case["ceiling_share"] > 0 for case in run["cases"])
    assert run["cases"][0]["nominal_bandwidth_gbs"] == 64
    assert run["ceilings"][0]["form"] in ("add kernel", *COPIES)
    assert sorted(path.suffix for path in Path("dump").iterdir()) == [".cu", ".ptx"]


def test_an_op_that_mostly_writes_has_a_ceiling(cards, cli):
    run = cli(f"cast --dtype f16:f32 --size 64K --backend cuda --ceiling {QUICK} --json").json
    (case,), (copy,) = run["cases"], run["ceilings"]
    assert (copy["verified"], copy["bytes_moved"]) == ("full", case["bytes_moved"])
    assert copy["form"] in {"cont": COPIES, "cast": ["cast kernel"]}[copy["op"]]


def test_every_kernel_family_launches_through_cupy(cards, cli):
    ops = "--op cont,pool2d,timestep-embedding,expr --dtype f32"
    for number in (2, 8):
        totals = cli(f"check --backend cuda {ops} --case {number} --json").json["totals"]
        assert totals == {"passed": 4, "unsupported": 0, "wrong": 0, "failed": 0}


def test_using_one_card_makes_no_context_on_another(cards, cli):
    assert cli("check --backend cuda --device 1 --op neg --dtype f32 --case 1").code == 0
    assert {event for event in cards.events if "context" in event} == {"context on 1"}


def test_compute_leaves_the_caller_on_the_card_that_it_was_using(cards):
    script = (
        "import cupy; from ggbench import compute, ops\n"
        "cupy.cuda.Device(1).use(); a = ops.tensor('f32', (1,))\n"
        "compute(ops.neg(a), {a: [1]}, 'cuda', device='0'); print(cupy.cuda.Device().id)\n"
    )
    done = run_python(script)
    assert done.stdout == b"1\n", done.stderr


@pytest.mark.parametrize(
    ("facts", "busy"),
    [({"desktop_programs": 30, "utilisation": 2}, False), ({"utilisation": 80}, True)],
    ids=["an idle Windows desktop", "WSL2 beside a game"],
)
def test_on_a_display_card_utilisation_says_whether_it_is_busy(cards, cli, facts, busy):
    cards.set(0, driver_model=0, **facts)
    assert ("another process" in cli(f"add --size 4K --device 0 {QUICK}").message) == busy
    assert f"Using cuda on cuda:{int(busy)}" in cli("add --size 4K --dry-run").message


def test_an_integrated_card_may_use_the_page_cache_and_is_metered_by_the_host(cards, cli):
    cards.set(0, integrated=1, page_cache=3700 * MIB)
    (case,) = cli(f"add --size 16M --device 0 {QUICK} --json").json["cases"]
    assert (case["status"], case["vram_source"]) == ("ok", "the host's available memory")


def test_an_integrated_card_and_the_host_are_one_budget(cards, cli, monkeypatch):
    monkeypatch.setattr(limits, "host_memory", lambda: limits.HostMemory(8 << 30, 2500 * MIB, None))
    line = "add --size 200M --device 0 --dry-run --json"
    assert cli(line).json["cases"][0]["status"] == "planned"
    cards.set(0, integrated=1)
    (case,) = cli(line).json["cases"]
    assert (case["status"], "largest size that fits" in case["reason"]) == ("too_large", True)


def test_an_exclusive_card_measures_one_case_after_the_other_and_says_so(cards, cli):
    cards.set(0, compute_mode=cupy_device.EXCLUSIVE_PROCESS)
    result = cli(f"add --dtype f32,f16 --size 4K --device 0 {QUICK} --json")
    assert [case["status"] for case in result.json["cases"]] == ["ok", "ok"]
    assert result.json["comparisons"][0]["paired"] is False
    assert "cuda:0 is in exclusive mode" in result.message
    assert "do not fit in memory" not in result.message


def test_a_card_newer_than_the_compiler_gets_ptx(cards, cli):
    cards.set(0, capability=150)
    line = f"add --size 4K --backend cuda,cupy --device 0 --dump-kernel dump {QUICK} --json"
    ours, peer = cli(line).json["cases"]
    assert (ours["status"], peer["status"]) == ("ok", "unsupported")
    assert "newer than" in peer["reason"]


def test_a_card_older_than_the_compiler_is_refused_beside_a_newer_one(cards, cli):
    cards.set(0, capability=35)
    cases = cli("add --size 4K --device 0,1 --dry-run --json").json["cases"]
    assert [case["status"] for case in cases] == ["unsupported", "planned"]


def test_a_mig_slice_has_no_nominal_bandwidth(cards, cli):
    cards.set(0, mig=1)
    cases = cli("add --size 4K --device 0,1 --dry-run --json").json["cases"]
    assert [case["nominal_bandwidth_gbs"] for case in cases] == [None, 64]
