"""Nothing that we write destroys anything, and the system's errors are one line."""

import os
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.helpers import QUICK, strict_json
from tests.runs import case, save

GGBENCH = f"{sys.executable} -m tests.fakes"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices")


def shell(line):
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert "Exception ignored" not in done.stderr
    return done


@pytest.mark.parametrize("stream", ["/dev/stdout >> log", "/dev/fd/3 3>> log", "log >> log"])
def test_a_stream_keeps_its_earlier_content(stream):
    save()
    Path("log").write_text("earlier\n")
    assert shell(f"{GGBENCH} export --format csv -o {stream}").returncode == 0
    assert Path("log").read_text().startswith("earlier\nid,label")


def test_a_saved_run_is_never_written_over(cli):
    saved = Path(f"results/{save().id}.json")
    before = saved.read_text()
    Path("link.html").symlink_to(saved)
    Path("brought.json").write_text(before)
    for line in (
        f"export -o {saved}",
        f"devices -o {saved}",
        f"add --size 8 --results-dir other -o {saved}",
        "report -o link.html",
        "export brought.json -o brought.json",
    ):
        result = cli(line)
        assert (result.code, "would be lost" in result.message) == (2, True)
    assert saved.read_text() == Path("brought.json").read_text() == before
    assert [cli(f"show -o {name}").code for name in ["out.json", "results/out.json"] * 2] == [0] * 4


def test_a_replaced_file_keeps_its_mode(cli):
    save()
    Path("out.csv").touch(0o600)
    assert cli("export -o out.csv").code == 0
    assert stat.S_IMODE(Path("out.csv").stat().st_mode) == 0o600


def test_a_run_that_outgrows_the_file_limit_is_printed_and_its_part_is_named():
    limit = "ulimit -f 5; PYTHONDONTWRITEBYTECODE=1"  # Python would leave its bytecode cut short
    done = shell(f"{limit} {GGBENCH} add --size 1K --backend numpy --rounds 3 --samples 40")
    (partial,) = Path("results").iterdir()
    assert (done.returncode, "Medians of 3 rounds" in done.stdout) == (1, True)
    assert (partial.name in done.stderr, "large" in done.stderr) == (True, True)
    assert strict_json(partial.read_text())["complete"] is False


@on_linux
def test_a_full_stdout_is_one_line():
    save()
    done = shell(f"{GGBENCH} show > /dev/full")
    assert (done.returncode, done.stderr.count("error:"), "No space" in done.stderr) == (1, 1, True)


def test_a_loop_of_links_is_one_line(cli):
    save()
    Path("loop.csv").symlink_to("loop.csv")
    for line in (
        "export -o loop.csv",
        "add --results-dir loop.csv",
        "show loop.csv",
        "suite loop.csv",
    ):
        assert cli(line).code == 2


def test_no_temporary_folder_is_one_line(cli, monkeypatch):
    with monkeypatch.context() as briefly:  # pytest needs the folder too
        briefly.setattr(tempfile, "tempdir", "/nowhere")
        result = cli("add --size 1K")
    assert (result.code, "/nowhere" in result.message) == (1, True)


def test_a_system_error_keeps_the_finished_rounds(cli, monkeypatch):
    from ggbench.measuring.round import Round

    def run_once(self, on_step, real=Round.run):
        real(self, on_step)
        monkeypatch.setattr(Round, "run", lambda *_: os.close(-1))

    monkeypatch.setattr(Round, "run", run_once)
    result = cli("add --size 1K --backend numpy --rounds 3")
    (saved,) = Path("results").iterdir()
    assert (result.code, saved.name in result.message, "1 round" in result.text) == (1, True, True)


def test_whatever_fails_says_why_on_stderr(cli):
    save(case(0.1))
    save(case(0.2))
    for line, reason in (
        ("compare --fail-if-slower 5%", "later against earlier is 100.0% slower"),
        (f"add --size 1K --backend numpy,idle {QUICK}", "never written"),
        ("check --op neg --dtype f32 --case 1 --backend idle", "never written"),
    ):
        result = cli(f"{line} -o out.md")
        assert (result.code, reason in result.message) == (1, True)


@pytest.mark.parametrize("options", ["", "--json", "--format md", "--format csv"])
def test_escape_codes_in_a_copied_run_are_shown_as_text(cli, options):
    codes = "\x1b[2J\x9b2J"
    save(case(build=codes, status="failed"), label=codes, command=codes, warnings=[codes])
    out = cli(f"show {options}").out
    assert ("[2J" in out, {"\x1b", "\x9b"} & set(out)) == (True, set())


def test_a_run_that_is_suspended_carries_on_without_the_disturbed_sample():
    line = "add --size 1K --backend logs --timeout 2 --rounds 1 --samples 40 --warmup 1 --json"
    parent = subprocess.Popen([*GGBENCH.split(), *line.split()], stdout=subprocess.PIPE, text=True)
    log = Path("calls.log")
    while not (log.exists() and log.read_text().count("start") > 5):
        assert parent.poll() is None
        time.sleep(0.01)
    family = [psutil.Process(parent.pid), *psutil.Process(parent.pid).children(recursive=True)]
    for sent in (signal.SIGSTOP, signal.SIGCONT):
        for process in family:
            process.send_signal(sent)
        time.sleep(4 * (sent == signal.SIGSTOP))
    (found,) = strict_json(parent.communicate(timeout=60)[0])["cases"]
    assert (found["status"], len(found["samples_s"][0])) == ("ok", 40)
    assert max(found["samples_s"][0]) < 3
