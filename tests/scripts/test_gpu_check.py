"""`make gpu-check` and `make gpu-import`. Figures here are made up, and stay in tmp_path."""

import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import gpu_check
import gpu_import
import performance_page
import pytest
from gpu_check import Finding
from msgspec.structs import replace

from ggbench.records.pairing import compare_in_run
from ggbench.records.reading import read_run
from ggbench.records.store import encode
from tests import runs
from tests.helpers import QUICK, ROOT
from tests.standin.cards import MIB, cards  # noqa: F401
from tests.standin.emulator import HERE

OK = Finding("ok", "a step")
PLAN = 6000 * MIB
NOT_YET = "has not yet run on hardware"


def case(backend="cuda", time_s=0.01, **fields):
    own = {"device": "cuda:0", "device_name": "Made-up X1", "versions": {"driver": "1.2.3"}}
    own |= {"planned_bytes": PLAN}
    if "status" not in fields:
        own |= {"ceiling_share": 0.98, "vram_peak_bytes": PLAN}
    return runs.case(time_s, backend=backend, **own | fields)


def race(*cases, **fields):
    template = read_run(runs.FIXTURES / "schema-1.json")
    compared = (compare_in_run(cases, (0, n), paired=True) for n in range(1, len(cases)))
    return replace(
        template,
        cases=list(cases),
        comparisons=list(filter(None, compared)),
        settings=replace(template.settings, ceiling=True),
        **fields,
    )


def pack(files):
    with tarfile.open("check.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"gpu-check-1/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return Path("check.tar.gz")


def imported(run, part="binary"):
    gpu_import.import_archive(pack({f"{part}.json": encode(run)}), Path("cards"))
    return performance_page.page(Path("cards"))


@pytest.fixture
def standin(request, monkeypatch):
    """Stand-in cards for the commands that the script starts."""
    request.getfixturevalue("cards")
    execute = gpu_check.execute
    # Listing the devices would load every peer.
    monkeypatch.setattr(gpu_check, "execute", lambda w, log: "devices" in w or execute(w, log))
    monkeypatch.setenv("PYTHONPATH", str(HERE / "site"), prepend=os.pathsep)


@pytest.mark.usefixtures("standin")
def test_from_a_small_card_to_the_performance_page(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    raced = f"ggbench add --size 2M --backend cuda,cupy --ceiling {QUICK}"
    # NumPy is a peer without a card on every machine, as torch is if built without CUDA.
    alone = f"ggbench neg --size 1K --backend cuda,numpy --device cuda {QUICK}"
    large = "ggbench add --size 500M --backend cuda"
    for part, command in {"binary": raced, "ops": alone, "fusion": large}.items():
        monkeypatch.setitem(gpu_check.PARTS, part, [command])
    assert gpu_check.check_card(["binary", "ops", "fusion"]) == 1
    out = capfd.readouterr().out
    assert f"ok: {raced}\nFAILED: {alone}; neg f32 on numpy is unsupported" in out
    assert f"skipped: {large}; add f32 on cuda is too_large" in out
    (archive,) = Path("results").iterdir()
    with tarfile.open(archive) as members:
        names = {Path(name).name for name in members.getnames()}
    assert names >= {"summary.txt", "machine.log", "binary.log"}

    gpu_import.import_archive(archive, Path("cards"))
    page = performance_page.page(Path("cards"))
    for words in ("### Stand-in 1", "| add, 4096x512 | f32 |", "on numpy is unsupported"):
        assert words in page


@pytest.mark.usefixtures("standin")
def test_without_a_card_it_stops_and_says_why(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_check.check_card(["tests"]) == 1
    out = capfd.readouterr().out
    assert "the NVIDIA driver sees no card" in out.rpartition("FAILED: ")[2]
    assert "pytest" not in out.partition("Logs and runs")[0].replace(str(Path.cwd()), "")


@pytest.mark.parametrize(
    ("ours", "peer", "code", "lines"),
    [
        ({}, {}, 0, ["\nmet: add at 97%", "98.00%", "2.000x our time", "\nPASSED"]),
        ({"ceiling_share": 0.969}, {}, 1, ["MISSED: add at 97%", "96.90%"]),
        ({}, {"time_s": 0.009}, 1, ["MISSED: behind no peer", "torch takes 0.900x our time"]),
        ({}, {"time_s": 0.00995}, 0, ["\nmet: behind no peer", "0.995x our time"]),
        ({}, {"status": "unsupported"}, 0, ["unknown: behind no peer: 0 of 1", "INCOMPLETE"]),
        ({"vram_peak_bytes": 6060 * MIB}, {}, 0, ["\nmet: VRAM within 1%", "+1.00%"]),
        ({"vram_peak_bytes": 6062 * MIB}, {}, 1, ["MISSED: VRAM", "+1.03%"]),
        ({"vram_peak_bytes": None}, {}, 0, ["unknown: VRAM", "INCOMPLETE"]),
    ],
)
def test_each_target_stands_beside_its_figure(ours, peer, code, lines):
    run = race(case(**ours), case("torch", **{"time_s": 0.02} | peer))
    text, exit_code = gpu_check.summary([OK], [run])
    assert ([line for line in lines if line not in text], exit_code) == ([], code)


@pytest.mark.parametrize(
    ("passes", "code", "verdict"), [(1, 0, "INCOMPLETE, so not a pass."), (0, 1, "NOT PASSED.")]
)
def test_a_skip_is_not_a_pass(passes, code, verdict):
    text, exit_code = gpu_check.summary([Finding("skipped", "why"), *[OK] * passes], [])
    assert (exit_code, text.splitlines()[-1]) == (code, verdict)


def test_tests_that_skip_do_not_pass_the_step(tmp_path):
    Path("test_other.py").write_text("import pytest\npytest.importorskip('absent_peer')\n")
    Path("test_card.py").write_text(
        "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('torch lacks CUDA')\n"
    )
    step = gpu_check.run_step(command := f"pytest {shlex.quote(str(tmp_path))}", tmp_path / "part")
    assert step == ("skipped", f"{command}; a test skipped: torch lacks CUDA")


def test_a_conformance_case_that_did_not_run_fails_the_step(tmp_path):
    command = "ggbench check --backend numpy --op neg,pool1d --dtype f32 --case 1"
    step = gpu_check.run_step(command, tmp_path / "part")
    assert (step.status, "pool1d f32 on numpy is unsupported" in step.text) == ("FAILED", True)


CLEAN, ONE_ERROR = "ERROR SUMMARY: 0 errors", "ERROR SUMMARY: 1 error"
REFUSED = 'Error: Device not supported. Please refer to the "Supported Devices" section'
STRAY, CRASH = "Invalid __global__ read of size 16 bytes", Finding("FAILED", "it left no results")


@pytest.mark.parametrize(
    ("lines", "troubles", "statuses"),
    [
        ([CLEAN], [], set()),
        (["RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"], [], set()),
        (["RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"], [], {"FAILED"}),
        ([STRAY, ONE_ERROR], [], {"FAILED"}),
        ([REFUSED, STRAY, ONE_ERROR], [], {"FAILED"}),
        ([REFUSED, ONE_ERROR], [CRASH], {"skipped"}),
        ([CLEAN], [CRASH], {"FAILED"}),
        ([], [], {"FAILED"}),
    ],
)
def test_the_sanitizer_is_judged_by_what_it_says(lines, troubles, statuses):
    output = "".join(f"========= {line}\n" for line in ["COMPUTE-SANITIZER", *lines])
    assert {each.status for each in gpu_check.under_sanitizer(output, troubles)} == statuses


@pytest.mark.skipif(os.name != "posix", reason="the stand-in sanitizer is a shell script")
@pytest.mark.parametrize("part", ["memcheck", "racecheck"])
def test_a_sanitizer_that_is_absent_or_refuses_is_skipped(part, tmp_path, monkeypatch):
    command = gpu_check.PARTS[part][-1]
    monkeypatch.setenv("PATH", str(tmp_path))
    absent = gpu_check.run_step(command, tmp_path / part)
    Path("compute-sanitizer").write_text(f"#!/bin/sh\necho '========= {REFUSED}'\nexit 255\n")
    Path("compute-sanitizer").chmod(0o755)
    refusing = gpu_check.run_step(command, tmp_path / part)
    assert (absent.status, refusing.status) == ("skipped", "skipped")
    assert ("PATH" in absent.text, "Device not supported" in refusing.text) == (True, True)


def test_the_tests_that_the_sanitizers_watch_exist():
    named = [gpu_check.PARTS[part][-1].split()[-1] for part in ("racecheck", "memcheck")]
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", named[0]]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines()[0] == f"{named[1]}[norm]"


def test_it_starts_with_nothing_installed():
    # -S leaves out every installed package.
    command = [sys.executable, "-S", ROOT / "scripts/gpu_check.py", "nothing"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "there is no part 'nothing'" in done.stderr) == (2, True)


def test_an_interrupted_check_keeps_what_it_has_and_does_not_pass(monkeypatch, capfd):
    def run_step(command, stem):
        if stem.name == "ops":
            raise KeyboardInterrupt
        stem.with_suffix(".json").write_bytes(encode(race(case())))
        return OK

    monkeypatch.setattr(gpu_check, "execute", lambda *_: (0, ""))
    monkeypatch.setattr(gpu_check, "run_step", run_step)
    assert gpu_check.check_card(["binary", "ops", "fusion"]) == 1
    assert "ok: a step\nFAILED: it was interrupted" in capfd.readouterr().out
    folder = gpu_import.import_archive(*Path("results").iterdir(), Path("cards"))
    assert sorted(path.name for path in folder.iterdir()) == ["binary.json", "binary.txt"]


def test_the_page_shows_an_imported_card():
    page = imported(
        race(case(vram_peak_bytes=6002 * MIB), case("torch", 0.009), case("cupy", 0.02))
    )
    wanted = [
        "### Made-up X1",
        "driver 1.2.3",
        "| add, 500M | f32 | 10.0 ms | 629 | 98% | 0.900x | 2.00x |",
        "- MISSED: behind no peer: 1 of 2 cases",
        "- met: VRAM within 1% of the plan: 1 of 1 cases; the worst is add, 500M, f32: +0.03%",
    ]
    assert [line for line in wanted if line not in page] == []
    assert (NOT_YET in page, NOT_YET in performance_page.page(Path("none"))) == (False, True)


def test_an_import_replaces_its_own_parts_of_its_own_card():
    imported(race(case(op="relu")))
    imported(race(case(op="tanh")), "ops")
    imported(race(case(op="sqrt", device_name="Made-up X2")))
    page = imported(race(case(op="exp")))
    shown = [op for op in ("relu", "tanh", "sqrt", "exp") if f"| {op}, 500M" in page]
    assert (shown, page.count("\n### Made-up")) == (["tanh", "sqrt", "exp"], 2)


def test_no_local_path_is_stored_and_no_markup_reaches_the_page():
    paths = "/home/ada/x.so, /scratch/ada/y '/mnt/a b/ada' C:\\Users\\ada\\z D:\\ada /Users/ada"
    ours = case(device_name="../<b>X1\n# é", loaded_files=["/srv/a b/ada"], library_path="ada")
    peer = replace(case("torch", status="failed"), reason=paths)
    page = imported(race(ours, peer, warnings=[paths, "(a+b)/c at 3 GB/s"]))
    stored = Path("cards/b-x1/binary.json").read_text()
    assert "ada" not in stored + page.partition("## On a card")[2]
    assert "(a+b)/c at 3 GB/s" in stored
    assert "### ../&lt;b&gt;X1\\\\n# é\n" in page


def raw(content):
    Path("file").write_bytes(content)
    return Path("file")


GOOD = {"binary.json": encode(race(case()))}
EDITED = json.loads(GOOD["binary.json"])
EDITED["cases"][0]["median_s"] /= 2
BAD_ARCHIVES = {
    "No such file": lambda: Path("absent.tar.gz"),
    "could not be opened": lambda: raw(b"text"),
    "cannot import": lambda: raw(pack(GOOD).read_bytes()[:200]),
    "not a valid run": lambda: pack({"binary.json": b"[]"}),
    "was edited": lambda: pack({"binary.json": json.dumps(EDITED).encode()}),
    "over 64 MiB": lambda: pack(GOOD | {"log": bytes(64 * MIB)}),
    "of 0 cards": lambda: pack({"binary.json": encode(race(case("cpu")))}),
    "of 2 cards": lambda: pack({"ops.json": encode(race(case(), case(device_name="Y")))}),
}


@pytest.mark.parametrize("cause", BAD_ARCHIVES)
def test_a_bad_archive_gives_one_line_and_changes_nothing(cause, capfd):
    with pytest.raises(SystemExit):
        gpu_import.import_archive(BAD_ARCHIVES[cause](), Path("cards"))
    (line,) = capfd.readouterr().err.splitlines()
    assert (cause in line, Path("cards").exists()) == (True, False)
