"""The docs say what the product and the reference runs say."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from ggbench.cli import measuring
from ggbench.ops.declaration import OPS
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def script(name):
    return runpy.run_path(str(ROOT / f"scripts/{name}.py"))


def test_the_performance_page_and_the_transcripts_match_the_reference_runs():
    generator = script("performance_page")
    assert (ROOT / "docs/performance.md").read_text(encoding="utf-8") == generator["page"]()
    for path in generator["TRANSCRIPTS"]:
        assert (ROOT / path).read_text(encoding="utf-8") == generator["refreshed"](path)


@pytest.mark.filterwarnings("error:.*was edited")
def test_the_reference_runs_open_as_they_were_measured():
    runs = script("performance_page")["load"]("")
    assert len(runs) == len(script("benchmarks")["RUNS"])


def measuring_commands():
    lines = re.findall(r"^(?:\$ )?ggbench (.*?)(?: +#.*)?$", TEXT, re.M)
    lines += [f"{name} {example}" for name, op in OPS.items() for example in op.examples]
    lines += script("benchmarks")["RUNS"].values()
    lines += [
        line.partition("ggbench ")[2]
        for part in script("gpu_check")["PARTS"].values()
        for line in part
    ]
    own_files = re.compile(r"--ggml-lib|(?<!gpu_suites/)\b\w+\.toml")
    return [
        line
        for line in lines
        if re.split("[ ,]", line)[0] in (*OPS, "expr", "suite") and not own_files.search(line)
    ]


def test_every_documented_measuring_command_is_accepted(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(measuring, "measure_and_report", lambda *_: None)
    lines = measuring_commands()
    assert len(lines) > 60
    assert {line: result.err for line in lines if (result := cli(line)).code} == {}


def test_python_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", TEXT, re.S)
    examples = [block for block in blocks if "from ggbench import" in block]
    assert examples
    for source in examples:
        Path("example.py").write_text(source)
        done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_the_suite_example_is_valid(cli):
    Path("suite.toml").write_text(re.search(r"```toml\n(.*?)```", TEXT, re.S)[1])
    assert cli("suite suite.toml --backend cpu --dry-run").code == 0


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_demo_shrinks_to_the_memory_at_hand():
    size_in_m = script("demo")["size_in_m"]
    assert size_in_m(16 << 30) == 500
    assert 150 < size_in_m(4 << 30) < 4096 / 18
