import csv
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import ggbench
from ggbench import ops, process
from ggbench.cli import progress
from ggbench.planning import schedule
from tests.helpers import QUICK, strict_json


def test_the_main_command_records_what_it_measured(cli):
    line = "add --dtype f32,f16 --size 1M --backend cpu --rounds 2 --samples 3 --seed 7 --json"
    result = cli(line)
    run = result.json
    assert (result.code, run["schema"], run["complete"]) == (0, 1, True)
    assert (run["command"], run["settings"]["seed"]) == (f"ggbench {line}", 7)
    assert run["environment"]["versions"]["ggbench"] == ggbench.__version__
    for case, itemsize in zip(run["cases"], (4, 2), strict=True):
        assert [len(samples) for samples in case["samples_s"]] == [3, 3]
        assert case["median_s"] == statistics.median(case["samples_s"][0] + case["samples_s"][1])
        assert case["bytes_moved"] == case["planned_bytes"] == 3 * itemsize << 20
        assert case["bandwidth_gbs"] == pytest.approx(case["bytes_moved"] / case["median_s"] / 1e9)
        assert (case["verified"], case["vram_peak_bytes"]) == ("full", None)
    assert run["comparisons"][0]["memory_ratio"] == pytest.approx(0.5, abs=0.05)
    assert strict_json(Path("results", f"{run['id']}.json").read_text()) == run


def test_constant_inputs_give_ten_times_4(cli):
    result = cli(f"add --dtype f16 --size 1K --backend cpu --fill 1.5,2.5 --head 10 {QUICK}")
    assert "First results of f16 cpu: 4 4 4 4 4 4 4 4 4 4\n" in result.out


def test_json_has_no_nan_even_with_one_sample_and_infinite_results(cli):
    line = "div --size 8 --dtype f32,f16 --backend cpu --fill 1,0 --head 1 --rounds 1 --samples 1"
    run = cli(f"{line} --json").json
    assert (run["comparisons"][0]["interval"], run["comparisons"][0]["verdict"]) == (None, None)
    assert (run["cases"][0]["spread"], run["cases"][0]["head"]) == (None, ["inf"])


def test_lists_multiply_out_in_the_order_given(cli):
    line = "mul --shape 8x4 --shape 16 --b-shape 8 --dtype half,F16:fp32 --threads 2,1"
    cases = cli(f"{line} --dry-run --json").json["cases"]
    assert [(case["shape"][0], case["dtype"], case["threads"]) for case in cases] == [
        (n, dtype, threads) for n in (8, 16) for dtype in ("f16", "f16:f32") for threads in (2, 1)
    ]
    assert not Path("results").exists()


def test_the_extension_picks_the_format_and_no_save_saves_nothing(cli):
    result = cli(f"sub --size 1K --backend numpy {QUICK} --no-save -o out.CSV")
    with Path("out.CSV").open() as file:
        (row,) = csv.DictReader(file)
    assert (row["op"], row["status"], result.out) == ("sub", "ok", "")
    assert not Path("results").exists()


def test_the_results_folder_comes_from_the_environment(cli, monkeypatch):
    monkeypatch.setenv("GGBENCH_RESULTS_DIR", "else/where")
    cli(f"add --size 1K --backend numpy {QUICK}")
    assert len(list(Path("else/where").iterdir())) == 1


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--backend cpi", "Did you mean 'cpu'?"),
        ("--dtype f8", "f32, f16, bf16"),
        ("--dtype f16:f32:f32", "use commas"),
        ("--size 500MB", "500M"),
        ("--size 4 --shape 4", "one of them"),
        ("--shape 4,4", "4096x512"),
        ("--shape 6 --b-shape 4", "does not tile"),
        ("--threads 0", "from 1 to"),
        ("--threads many", "whole numbers"),
        ("--rounds 0", "from 1 to"),
        ("--rounds x", "--rounds"),
        ("--seed -1", "from 0 to"),
        ("--timeout nan", "seconds"),
        ("--verify some", "auto, full"),
        ("--fill 1,5,2,5", "decimal point"),
        ("--fill inf", "finite"),
        ("--fill a", "numbers"),
        ("--label 'a\x1bb'", "one line"),
        ("--format yaml", "markdown"),
        ("--json --format csv", "disagree"),
        ("-o out.xlsx", "--format"),
        ("-o missing/out.csv", "no folder"),
        ("-o .", "folder"),
        ("--results-dir /dev/null/x", "--no-save"),
        ("--size 1..1T --dtype f32,f16,bf16 --threads 1,2,3,4,5", "at most 512"),
        ("--sise 4", "--size"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(cli, monkeypatch, options, advice):
    monkeypatch.setattr(process.Worker, "__init__", lambda *_: pytest.fail("a worker started"))
    result = cli(f"add {options}")
    assert (result.code, result.out) == (2, "")
    assert advice in result.message


def test_an_unknown_device_lists_the_known(cli):
    result = cli("add --backend cpu --device tpu")
    assert (result.code, "Choose from: cpu" in result.message) == (2, True)


def test_progress_comes_as_plain_lines_off_a_terminal(cli, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0)
    err = cli(f"add --size 1K --backend numpy {QUICK}").err
    assert "round 1 of 1: 100% done, about 0:00 left\n" in err
    assert "\x1b" not in err


def test_devices_lists_what_works_and_what_is_missing(cli, monkeypatch):
    from ggbench.backends import registry

    chosen = {name: registry.BACKENDS[name] for name in ("cpu", "absent")}
    monkeypatch.setattr(registry, "BACKENDS", chosen)
    assert "absent is unavailable: the package" in cli("devices").text
    assert cli("devices --json").json["backends"][0]["devices"][0]["id"] == "cpu"


def test_version(cli):
    assert cli("--version").out == f"ggbench {ggbench.__version__}\n"


@pytest.mark.parametrize("command", [[], ["add"]])
def test_help_has_examples_and_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "ggbench", *command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {
        "numpy",
        "llvmlite",
        "scipy",
        "matplotlib",
        "torch",
        "cupy",
        "statistics",
    }
    assert "ggbench add --dtype f16 --size 500M" in done.stdout


def test_op_parameters_multiply_out_and_the_stride_defaults_to_the_kernel(cli):
    cases = cli("pool2d --shape 8x8 --mode avg,MAX --kernel 3x2 --padding 1 --dry-run --json").json[
        "cases"
    ]
    window = {"kernel": [3, 2], "stride": [3, 2], "padding": [1, 1]}
    assert [case["params"] for case in cases] == [
        {"mode": mode, **window} for mode in ("avg", "max")
    ]


def test_the_embedding_also_reports_elements_per_second(cli):
    (case,) = cli(f"timestep-embedding --size 64 --dim 15 --backend cpu {QUICK} --json").json[
        "cases"
    ]
    assert case["elements_per_s"] == pytest.approx(64 * 15 / case["median_s"])


def test_fusion_races_one_kernel_against_one_per_op_and_a_peer_runs_once(cli):
    line = f"expr 'silu(a*b+c)' --size 1K --fusion on,off --backend cpu,numpy {QUICK} --json"
    run = cli(line).json
    assert [(c["fusion"], c["bytes_moved"] // 4096, c["status"]) for c in run["cases"]] == [
        (True, 4, "ok"),
        (False, 8, "ok"),
        (None, 8, "ok"),
    ]
    assert [(c["baseline"], c["case"]) for c in run["comparisons"]] == [(0, 1), (0, 2)]


def test_a_dry_run_shows_the_graph_its_groups_and_its_plan(cli):
    text = cli("expr 'exp(c)*a+1' --shape 1Mx2 --input c=1M:f16 --backend cpu --dry-run").text
    assert "2 kernels" in text
    assert "1 t1 = exp(c) f16 1048576 10 2.00 2 t2 = mul(t1, a) f32 1048576x2 registers" in text


def test_the_ceiling_is_a_copy_of_the_same_working_set_and_threads(cli):
    run = cli(f"add --size 64K --dtype f32,f16 --threads 1 --ceiling {QUICK} --json").json
    for case, copy in zip(run["cases"], run["ceilings"], strict=True):
        assert (copy["planned_bytes"], copy["threads"]) == (case["planned_bytes"], 1)
        assert (copy["verified"], copy["heats"]) == ("full", case["heats"])
        assert case["ceiling_gbs"] == pytest.approx(copy["bandwidth_gbs"])


@pytest.mark.parametrize(
    ("line", "rivals"),
    [("neg", ["cont"]), ("add", ["cont", "add"]), ("cast --dtype f16:f32", ["cont", "cast"])],
)
@pytest.mark.parametrize("winner", [0, -1])
def test_the_ceiling_is_the_faster_of_a_copy_and_the_op_s_own_mix(
    cli, monkeypatch, line, rivals, winner
):
    plain_traffic = schedule._plain_traffic

    def with_one_rival_left(job):
        traffic = plain_traffic(job)
        assert [each.op.name for each in traffic] == rivals
        too_short = ops.cont(ops.tensor("f32", [1]))
        return [each if each is traffic[winner] else too_short for each in traffic]

    monkeypatch.setattr(schedule, "_plain_traffic", with_one_rival_left)
    run = cli(f"{line} --size 64K --threads 1 --backend cpu --ceiling {QUICK} --json").json
    (case,), (copy,) = run["cases"], run["ceilings"]
    assert (copy["op"], copy["verified"]) == (rivals[winner], "full")
    assert copy["bytes_moved"] == case["bytes_moved"]


@pytest.mark.parametrize(("op", "rival"), [("silu", "neg"), ("mul", "add")])
def test_an_op_in_place_also_races_a_ceiling_in_place(cli, monkeypatch, op, rival):
    too_short = ops.cont(ops.tensor("f32", [1]))
    monkeypatch.setattr(schedule, "_plain_traffic", lambda job: [too_short])
    run = cli(f"{op} --size 64K --inplace --backend cpu --ceiling {QUICK} --json").json
    (case,), (copy,) = run["cases"], run["ceilings"]
    assert (copy["op"], copy["inplace"], copy["verified"]) == (rival, True, "full")
    assert f"{rival} in place" in copy["form"]
    assert copy["bytes_moved"] == case["bytes_moved"]
    assert copy["planned_bytes"] == case["planned_bytes"]


def test_a_chosen_baseline_and_a_gate_within_one_run(cli):
    line = f"add --size 1M --dtype f32,f16 --backend cpu --baseline dtype=fp16 {QUICK} --json"
    result = cli(f"{line} --fail-if-larger 5%")
    assert result.json["gate"]["findings"] == [{"kind": "larger", "case": 0, "baseline": 1}]
    assert (result.code, cli("compare latest --fail-if-larger 5%").code) == (1, 1)
    assert "two cases" in cli("add --fail-if-slower 5%").message


def test_kernels_can_be_dumped(cli):
    cli("add --size 1K --dtype f16:f32 --backend cpu --dump-kernel out --dry-run")
    assert "fadd" in Path("out/0-add-f16-f32-cpu.ll").read_text()
    assert "add_0:" in Path("out/0-add-f16-f32-cpu.s").read_text()


def test_profile_runs_one_case_in_this_process(cli, monkeypatch):
    monkeypatch.setattr("gc.disable", list)
    result = cli("add --size 1K --backend logs --profile 3")
    assert (result.code, result.out, Path("results").exists()) == (0, "", False)
    assert Path("calls.log").read_text().count(f"{os.getpid()} end") == 3
    assert "one case" in cli("add --size 1K,2K --backend cpu --profile 3").message


def test_results_that_cannot_be_finite_are_warned_of(cli):
    assert "verifies little" in cli(f"expr 'log(-abs(a))' --size 1K --backend cpu {QUICK}").message


def test_a_pool_with_a_wide_window_is_verified_by_sampling(cli):
    line = (
        f"pool2d --shape 1024x1024 --kernel 15 --stride 1 --padding 7 --backend cpu {QUICK} --json"
    )
    assert cli(line).json["cases"][0]["verified"] == "sampled"


def test_help_is_in_panels(cli):
    def titles(line):
        return [text[:-1] for text in cli(line).out.splitlines() if re.fullmatch(r"\w.*:", text)]

    assert titles("--help") == ["Options", "Ops", "Saved runs", "Other commands"]
    assert titles("add --help")[:5] == [
        "The work",
        "Where it runs",
        "The method",
        "The output",
        "The gate",
    ]
    assert "Did you mean 'add'" in cli("addd").err


@pytest.mark.parametrize("op", ["add", "cast", "mul-mat", "flash-attn"])
def test_help_names_the_default_dtype_that_is_used(cli, op):
    text = " ".join(cli(f"{op} --help").out.split())
    shown = re.search(r"--dtype LIST .*?\[default: (\S+)\]", text)[1]
    plan = f"{op} --backend numpy --dry-run --json"
    assert cli(f"{plan} --dtype {shown}").json["cases"] == cli(plan).json["cases"]


def test_a_parameter_may_be_a_real_number(cli):
    line = "timestep-embedding --size 8 --max-period 1e-5,2.5,1K --backend cpu --dry-run --json"
    assert [case["params"]["max_period"] for case in cli(line).json["cases"]] == [1e-5, 2.5, 1024]
