"""CI's guard against tests that quietly do not run."""

import subprocess
import sys
from pathlib import Path

import pytest

BODY = "def test_it(): assert 1 + 1 == 2"


def run_pytest(source, *options):
    Path("test_one.py").write_text(f"import pytest\n{source}\n")
    Path("test_other.py").write_text(BODY)
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", "-ra", *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    "source",
    [
        f"@pytest.mark.skip(reason='needs absent_peer')\n{BODY}",
        "def test_it(): pytest.skip('needs absent_peer')",
        f"pytest.importorskip('absent_peer')\n{BODY}",
    ],
)
def test_a_skip_fails_with_its_reason_only_when_asked(source):
    assert run_pytest(source).returncode == 0
    done = run_pytest(source, "--no-skips")
    assert done.returncode != 0
    assert "refused by --no-skips" in done.stdout
    assert "absent_peer" in done.stdout


def test_only_lacking_hardware_is_excused():
    source = "@pytest.mark.gpu\ndef test_card(): pytest.skip('no card')\n"
    source += "@pytest.mark.memory(gib=1 << 20)\ndef test_huge(): assert False\n"
    done = run_pytest(f"{source}@pytest.mark.memory(gib=0)\n{BODY}", "--no-skips")
    assert (done.returncode, "2 passed, 2 skipped" in done.stdout) == (0, True)
