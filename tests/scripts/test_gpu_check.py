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
import gpu_outcomes
import gpu_steps
import performance_page
import pytest
from gpu_outcomes import Outcome
from gpu_record import Record, Step
from msgspec.structs import replace

from ggbench.records.pairing import compare_in_run
from ggbench.records.reading import read_run
from ggbench.records.store import encode
from tests import runs
from tests.helpers import QUICK, ROOT
from tests.standin.cards import MIB, cards  # noqa: F401
from tests.standin.emulator import HERE

OK = Outcome("ok")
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
        ceilings=fields.pop("ceilings", []),
        settings=replace(template.settings, ceiling=True),
        **fields,
    )


def record_of(run, part="binary"):
    step = Step(part, "ggbench add", gpu_outcomes.of_run(run, 0), f"{part}-1.json")
    return Record([step], {step.run_file: run})


def pack(files, *members):
    with tarfile.open("check.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"gpu-check-1/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for member in members:
            archive.addfile(member)
    return "check.tar.gz"


def files_of(record):
    return {
        name: encode(each) for name, each in {"steps.json": record.steps, **record.runs}.items()
    }


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "checkout"
    for folder in ("results/reference", "docs"):
        (root / folder).mkdir(parents=True)
    (root / "docs/performance.md").write_text(NOT_YET)
    return root


def contents(folder):
    return {path: path.is_file() and path.read_text("utf-8") for path in folder.rglob("*")}


def imported(record, checkout):
    assert gpu_import.main([pack(files_of(record))], checkout) == 0
    return (checkout / "docs/performance.md").read_text("utf-8")


@pytest.fixture
def standin(request, monkeypatch):
    """Stand-in cards for the commands that the script starts."""
    request.getfixturevalue("cards")
    monkeypatch.setattr(gpu_steps, "_DESCRIBE", "ggbench --version")  # which loads no peer
    monkeypatch.setenv("PYTHONPATH", str(HERE / "site"), prepend=os.pathsep)


@pytest.mark.usefixtures("standin")
def test_from_a_small_card_to_the_performance_page(monkeypatch, capfd, checkout):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    raced = f"ggbench add --size 2M --backend cuda,cupy --ceiling {QUICK}"
    # NumPy is a peer without a card on every machine, as torch is if built without CUDA.
    alone = f"ggbench neg --size 1K --backend cuda,numpy --device cuda {QUICK}"
    large = "ggbench add --size 500M --backend cuda"
    monkeypatch.setitem(gpu_check.PARTS, "binary", [raced, alone, large])
    assert gpu_check.main(["binary"]) == 1
    (archive,) = Path("results").iterdir()
    out = capfd.readouterr().out
    assert f"ok: {raced}\nFAILED: {alone}\n    numpy did not run: " in out
    assert f"skipped: {large}\n    add, 500M (4096x128000), f32 on cuda is too large" in out
    assert "NOT PASSED. Steps: 1 ok, 1 skipped, 1 failed." in out
    with tarfile.open(archive) as members:
        names = {Path(name).name for name in members.getnames()}
    assert names >= {"summary.txt", "machine.log", "binary.log"}

    assert gpu_import.main([str(archive)], checkout) == 0
    page = (checkout / "docs/performance.md").read_text("utf-8")
    assert "### Stand-in 1" in page
    assert "| add, 4096x512 | f32 | 24 | 24 | +0.00% |" in page
    assert "numpy did not run" in page


@pytest.mark.usefixtures("standin")
def test_without_a_card_it_stops_and_says_why(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_check.main([]) == 1
    summary = capfd.readouterr().out.rpartition("FAILED: ")[2]
    assert "cuda did not run: the NVIDIA driver sees no card" in summary
    assert "Steps: 0 ok, 0 skipped, 1 failed" in summary


@pytest.mark.parametrize(
    ("run", "exit_code", "status", "reason"),
    [
        (race(case(), case("torch", status="unsupported")), 0, "FAILED", "torch did not run: why"),
        (race(case(), case("torch", status="too_large")), 1, "skipped", "on torch is too large"),
        (race(case(status="too_large"), case("torch", status="wrong")), 1, "FAILED", "wrong: why"),
        (race(case(), ceilings=[case("copy", status="failed")]), 0, "FAILED", "copy: failed"),
        (race(case(status="too_large")), -9, "FAILED", "exited with -9"),
        (race(case(status="planned")), 2, "FAILED", "never measured"),
        (race(case(), complete=False), 0, "FAILED", "before its last round"),
    ],
)
def test_a_run_is_judged_by_its_rows(run, exit_code, status, reason):
    outcome = gpu_outcomes.of_run(run, exit_code)
    assert outcome.status == status
    assert reason in outcome.reasons[0]


@pytest.mark.parametrize(
    ("ours", "peer_s", "code", "lines"),
    [
        ({}, 0.02, 0, ["\nmet: add at 97%", "98.00% of a copy", "2.00x our time", "\nPASSED"]),
        ({"ceiling_share": 0.969}, 0.02, 1, ["MISSED: add at 97%", "96.90% of a copy"]),
        ({}, 0.009, 1, ["MISSED: behind no peer", "torch takes 0.900x our time (faster)"]),
        ({}, 0.00995, 0, ["\nmet: behind no peer", "0.995x our time (same)"]),
        ({"vram_peak_bytes": 6060 * MIB}, 0.02, 0, ["\nmet: VRAM within 1%", "(+1.00%)"]),
        ({"vram_peak_bytes": 6062 * MIB}, 0.02, 1, ["MISSED: VRAM", "6,062 MiB for a plan of"]),
        ({"vram_peak_bytes": 0}, 0.02, 1, ["MISSED: VRAM", "(-100.00%)"]),
        ({"vram_peak_bytes": None}, 0.02, 0, ["unknown: VRAM", "not be read", "INCOMPLETE"]),
    ],
)
def test_each_target_stands_beside_its_figure(ours, peer_s, code, lines):
    text, exit_code = gpu_steps.summary(record_of(race(case(**ours), case("torch", peer_s))))
    assert [line for line in lines if line not in text] == []
    assert exit_code == code


def test_a_race_that_one_peer_missed_does_not_meet_the_target():
    run = race(case(), case("cupy", 0.02), case("torch", status="unsupported"))
    assert "unknown: behind no peer (1 of 2 met, 1 unknown)" in gpu_steps.summary(record_of(run))[0]


@pytest.mark.parametrize(
    ("passes", "code", "verdict"), [(1, 0, "INCOMPLETE, so not a pass"), (0, 1, "NOT PASSED")]
)
def test_a_skip_is_not_a_pass(passes, code, verdict):
    steps = [Step("tests", "a", gpu_outcomes.skipped("why")), *[Step("tests", "b", OK)] * passes]
    text, exit_code = gpu_steps.summary(Record(steps, {}))
    assert (exit_code, text.splitlines()[-1].partition(".")[0]) == (code, verdict)


def test_tests_that_skip_do_not_pass_the_step(tmp_path):
    Path("test_other.py").write_text("import pytest\npytest.importorskip('absent_peer')\n")
    Path("test_card.py").write_text(
        "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('torch lacks CUDA')\n"
    )
    outcome, _ = gpu_steps.run_step(f"pytest {shlex.quote(str(tmp_path))}", Path("log"))
    assert outcome == gpu_outcomes.skipped("1 of 2 tests skipped: torch lacks CUDA")


def test_a_conformance_case_that_did_not_run_fails_the_step():
    command = "ggbench check --backend numpy --op neg,pool1d --dtype f32 --case 1"
    outcome, _ = gpu_steps.run_step(command, Path("log"))
    assert outcome.status == "FAILED"
    assert outcome.reasons[0].startswith("pool1d f32 case 1: unsupported")


CLEAN, ONE_ERROR = "ERROR SUMMARY: 0 errors", "ERROR SUMMARY: 1 error"
REFUSED = 'Error: Device not supported. Please refer to the "Supported Devices" section'
STRAY = "Invalid __global__ read of size 16 bytes"


@pytest.mark.parametrize(
    ("lines", "program", "status"),
    [
        ([CLEAN], OK, "ok"),
        (["RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"], OK, "ok"),
        (["RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"], OK, "FAILED"),
        ([STRAY, ONE_ERROR], OK, "FAILED"),
        ([REFUSED, STRAY, ONE_ERROR], OK, "FAILED"),
        ([REFUSED, ONE_ERROR], gpu_outcomes.no_record(1), "skipped"),
        (["Error: Failed to initialize WDDM debugger interface.", ONE_ERROR], OK, "skipped"),
        ([CLEAN], gpu_outcomes.no_record(1), "FAILED"),
        ([], OK, "FAILED"),
    ],
)
def test_the_sanitizer_is_judged_by_what_it_says(lines, program, status):
    output = "".join(f"========= {line}\n" for line in ["COMPUTE-SANITIZER", *lines])
    assert gpu_outcomes.under_sanitizer(output, program).status == status


@pytest.mark.skipif(os.name != "posix", reason="the stand-in sanitizer is a shell script")
@pytest.mark.parametrize("part", ["memcheck", "racecheck"])
def test_a_sanitizer_that_is_absent_or_refuses_is_skipped(part, tmp_path, monkeypatch):
    command = gpu_check.PARTS[part][-1]
    monkeypatch.setenv("PATH", str(tmp_path))
    absent, _ = gpu_steps.run_step(command, Path("log"))
    Path("compute-sanitizer").write_text(f"#!/bin/sh\necho '========= {REFUSED}'\nexit 255\n")
    Path("compute-sanitizer").chmod(0o755)
    refusing, _ = gpu_steps.run_step(command, Path("log"))
    assert (absent.status, refusing.status) == ("skipped", "skipped")
    assert "not on PATH" in absent.reasons[0]
    assert "Device not supported" in refusing.reasons[0]
    assert f"--tool {part}" in Path("log").read_text()


def test_the_tests_that_the_sanitizers_watch_exist():
    named = [gpu_check.PARTS[part][-1].split()[-1] for part in ("racecheck", "memcheck")]
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", named[0]]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines()[0] == f"{named[1]}[norm]"


def test_a_missing_package_is_named_before_anything_imports_it():
    # -S leaves out every installed package.
    command = [sys.executable, "-S", ROOT / "scripts/gpu_check.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, Path("results").exists()) == (2, False)
    assert all(word in line for word in ("msgspec", "nvidia-ml-py", "Install them"))


@pytest.mark.parametrize(("package", "part"), [("torch", "fusion"), ("pytest", "racecheck")])
def test_a_missing_peer_or_test_runner_fails_its_steps_by_name(package, part, monkeypatch, capfd):
    monkeypatch.setattr(gpu_check, "find_spec", lambda name: None if name == package else name)
    monkeypatch.setattr(gpu_steps, "_execute", lambda *_: (0, ""))
    monkeypatch.setattr(gpu_steps, "run_step", lambda *_: (OK, None))
    assert gpu_check.main([part]) == 1
    out, err = capfd.readouterr()
    assert f"lacks {package}. Install it" in err
    assert out.count(f"lacks {package}") == len(gpu_check.PARTS[part])


def test_an_interrupted_check_keeps_what_it_has_and_does_not_pass(monkeypatch, capfd):
    def run_step(command, log):
        if command == "second":
            raise KeyboardInterrupt
        return OK, race(case())

    monkeypatch.setattr(gpu_steps, "_execute", lambda *_: (0, ""))
    monkeypatch.setattr(gpu_steps, "run_step", run_step)
    assert gpu_steps.check_card({"binary": ["first", "second", "third"]}, {}) == 1
    assert "ok: first\nFAILED: second\n    interrupted" in capfd.readouterr().out
    (archive,) = Path("results").iterdir()
    assert list(gpu_import.read_archive(archive).runs) == ["binary-1.json"]


def test_the_page_shows_an_imported_card(checkout):
    run = race(case(vram_peak_bytes=6002 * MIB), case("torch", 0.009), case("cupy", 0.02))
    page = imported(record_of(run), checkout)
    wanted = [
        "### Made-up X1",
        "driver 1.2.3",
        "| of ceiling | torch | cupy |",
        "| add, 500M | f32 | 10.0 ms | 629 | 98% | 0.900x | 2.00x |",
        "| add, 500M | f32 | 6,000 | 6,002 | +0.03% |",
        "| add at 97% of a device copy | met | 1 of 1 met | add, 500M, f32: 98.00% of a copy |",
        "| behind no peer | missed | 1 of 2 met |",
        "- add, 500M, f32: torch takes 0.900x our time (faster).",
    ]
    assert [line for line in wanted if line not in page] == []
    assert NOT_YET not in page
    assert NOT_YET in performance_page.page({})
    stored = performance_page.load_cards(checkout / "results/reference/cards")
    assert (list(stored), performance_page.page(stored)) == (["made-up-x1"], page)


def test_an_import_replaces_its_own_parts_of_its_own_card(checkout):
    imported(record_of(race(case(op="relu"))), checkout)
    imported(record_of(race(case(op="tanh")), "ops"), checkout)
    imported(record_of(race(case(op="sqrt", device_name="Made-up X2"))), checkout)
    page = imported(record_of(race(case(op="exp"))), checkout)
    shown = [op for op in ("relu", "tanh", "sqrt", "exp") if f"| {op}, 500M" in page]
    assert shown == ["tanh", "sqrt", "exp"]
    assert page.count("\n### Made-up") == 2


def test_no_local_path_is_stored_and_no_markup_reaches_the_page(checkout):
    paths = "/home/ada/x.so, /scratch/ada/y '/mnt/a b/ada' C:\\Users\\ada\\z D:\\ada /Users/ada"
    ours = case(device_name="../<b>X1\n# é", loaded_files=["/srv/a b/ada"], library_path="ada")
    peer = replace(case("torch", status="failed"), reason=paths)
    page = imported(record_of(race(ours, peer, warnings=[paths, "(a+b)/c at 3 GB/s"])), checkout)
    stored = "".join(filter(None, contents(checkout / "results").values()))
    assert "ada" not in stored + page.partition("## On a card")[2]
    assert "(a+b)/c at 3 GB/s" in stored
    assert "### ../&lt;b&gt;X1\\\\n# é\n" in page
    assert [path.name for path in checkout.glob("results/reference/*/*")] == ["b-x1"]


def member(name, kind=tarfile.REGTYPE):
    made = tarfile.TarInfo(name)
    made.type, made.linkname = kind, "steps.json"
    return made


def raw(content):
    Path("file").write_bytes(content)
    return "file"


GOOD = files_of(record_of(race(case())))
EDITED = json.loads(GOOD["binary-1.json"])
EDITED["cases"][0]["median_s"] /= 2
BAD_ARCHIVES = {
    "there is no file": lambda: "absent.tar.gz",
    "Not a gzipped file": lambda: raw(b"text"),
    "ended before": lambda: raw(Path(pack(GOOD)).read_bytes()[:200]),
    "no steps.json": lambda: pack({"notes.json": b"{}"}),
    "not a list of steps": lambda: pack(GOOD | {"steps.json": b"{}"}),
    "matching regex": lambda: pack({"steps.json": GOOD["steps.json"].replace(b"binary-", b"../")}),
    "cannot read binary-1.json": lambda: pack({"steps.json": GOOD["steps.json"]}),
    "not a valid run": lambda: pack(GOOD | {"binary-1.json": b"[]"}),
    "was edited": lambda: pack(GOOD | {"binary-1.json": json.dumps(EDITED).encode()}),
    "'../out' is not a plain file": lambda: pack(GOOD, member("../out")),
    "'a/link' is not a plain file": lambda: pack(GOOD, member("a/link", tarfile.SYMTYPE)),
    "steps.json twice": lambda: pack(GOOD, member("other/steps.json")),
    "over 1000 files": lambda: pack(GOOD, *[member("a/log")] * 1000),
    "over 1000 cases": lambda: pack(files_of(record_of(replace(race(), cases=[case()] * 1001)))),
    "over 64 MiB": lambda: pack(GOOD | {"log": bytes(64 * MIB)}),
    "no figure from a card": lambda: pack(files_of(record_of(race(case("cpu"))))),
    "different cards": lambda: pack(files_of(record_of(race(case(), case(device_name="Y"))))),
}


@pytest.mark.parametrize("cause", BAD_ARCHIVES)
def test_a_bad_archive_gives_one_line_and_changes_nothing(cause, checkout, capfd):
    before = contents(checkout)
    assert gpu_import.main([BAD_ARCHIVES[cause]()], checkout) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert "make gpu-check" in line
    assert contents(checkout) == before


def test_a_page_that_cannot_be_written_leaves_no_runs_behind(checkout, capfd):
    (checkout / "docs/performance.md").unlink()
    (checkout / "docs/performance.md").mkdir()
    assert gpu_import.main([pack(GOOD)], checkout) == 2
    assert "cannot write" in capfd.readouterr().err
    assert contents(checkout / "results/reference") == {}
