import csv
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import ggbench
from ggbench.cli import progress
from ggbench.harness import process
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
