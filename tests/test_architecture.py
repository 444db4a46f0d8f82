"""The rules that docs/architecture.md gives."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.helpers import QUICK, ROOT, strict_json

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("ggbench."): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for folder in ("ggbench", "ops", "backends")
    for path in (ROOT / folder).rglob("*.py")
    if not path.is_relative_to(ROOT / "ggbench/ops")
    and not path.is_relative_to(ROOT / "ggbench/backends")
}
# Each may import only those before it.
FOLDERS = [
    "ops",
    "backends",
    "records",
    "cases",
    "worker",
    "planning",
    "measuring",
    "reports",
    "model",
    "review",
    "cli",
]


def imports(tree):
    """All of them: at the top, in a function, or only for annotations."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ggbench"):
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            yield from (name.removeprefix("ggbench.") for name in names)


def test_imports_point_one_way_and_form_no_circle():
    graph = {name: set(imports(tree)) & SOURCES.keys() for name, tree in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100
    rank = {
        name: FOLDERS.index(name.split(".")[0]) for name in graph if name.split(".")[0] in FOLDERS
    }
    upward = [(a, b) for a in rank for b in graph[a] if rank.get(b, 0) > rank[a]]
    # A worker is given a job, and a run holds the jobs' sections.
    upward = [(a, b) for a, b in upward if not (a.startswith("worker") and b == "planning.job")]
    assert sorted(upward) == [("records.run", "model.record"), ("records.run", "review.record")]


def test_only_its_command_and_the_record_know_of_a_job():
    for job in ("model", "review"):
        users = {
            name
            for name, tree in SOURCES.items()
            for node in ast.walk(tree)
            if (isinstance(node, ast.Attribute) and node.attr == job)
            or (isinstance(node, ast.ImportFrom) and node.module.startswith(f"ggbench.{job}."))
        }
        outside = {name for name in users if not name.startswith(f"{job}.")}
        assert outside - {"review.model_race"} == {f"cli.commands.{job}", "records.run"}


def test_no_name_serves_two_classes():
    nodes = (node for tree in SOURCES.values() for node in ast.walk(tree))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_one_row_adds_a_comparable_setting():
    shutil.copytree(ROOT / "ggbench", "ggbench", ignore=shutil.ignore_patterns("__pycache__"))
    table = Path("ggbench/records/settings.py")
    row = '    mood: Annotated[str, Axis(Option("mood", WORDS, "", "calm"), "work")] = "calm"\n'
    table.write_text(table.read_text().replace("\n    @property", f"{row}\n    @property", 1))

    def run(*words):
        environment = os.environ | {"PYTHONPATH": "."}
        done = subprocess.run(
            [sys.executable, *words], capture_output=True, text=True, env=environment
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    Path("suite.toml").write_text('[[case]]\nop = "neg"\nsize = 8\nmood = ["calm", "wild"]')
    line = f"-m ggbench suite suite.toml --backend numpy --baseline mood=wild {QUICK}"
    shown = run(*line.split())
    assert ("mood" in shown, "calm against wild" in shown) == (True, True)
    assert "mood" in run("-m", "ggbench", "export").split()[0].split(",")
    planned = strict_json(
        run(*["-m", "ggbench", "neg", "--mood", "a,b", "--threads", "1", "--dry-run", "--json"])
    )
    assert [case["mood"] for case in planned["cases"]] == ["a", "b"]
    script = (
        "from ggbench import *; a = ops.tensor('f32', [8]); old = load(%r)\n"
        "new = measure(ops.neg(a), 'numpy', mood='wild', rounds=1)\n"
        "print(old.cases[0].mood, new.cases[0].mood)"
    )
    assert run("-c", script % str(ROOT / "tests/fixtures/schema-1.json")) == "calm wild\n"
