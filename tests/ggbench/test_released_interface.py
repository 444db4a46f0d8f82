"""What the first release offered, as that release itself described it, still holds."""

import inspect
import json
import operator
import shutil
from pathlib import Path

import pytest
import typer.main

import ggbench
from ggbench.cli.application import application
from tests.runs import FIXTURES

RELEASED = json.loads((FIXTURES / "interface-1.json").read_text())


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_every_command_keeps_its_options(name):
    parameters = typer.main.get_command(application(name)).commands[name].params
    found = {o + ("" if getattr(p, "is_flag", False) else "=") for p in parameters for o in p.opts}
    assert set(RELEASED["commands"][name].split()) <= found


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_every_function_keeps_its_arguments(name):
    # The same defaults, spelled otherwise; and counts that may now follow the noise.
    equal = (
        {"outputs=None": "outputs", "backend=None": "backend='auto'"} if name == "measure" else {}
    )
    equal |= {"*rounds='auto'": "*rounds=5", "*samples=None": "*samples=10"}
    found = []
    for p in inspect.signature(operator.attrgetter(name)(ggbench)).parameters.values():
        star = "*" if p.kind is p.KEYWORD_ONLY else ""
        word = star + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        found.append(equal.get(word, word))
    released = RELEASED["functions"][name].split()
    assert [word for word in found if word in released] == released
    assert all("=" in word for word in found if word not in [*released, "options"])


def paths(data, at=""):
    if isinstance(data, dict):
        return {at}.union(*(paths(value, f"{at}.{key}") for key, value in data.items()))
    return {at}.union(*(paths(item, at) for item in data)) if isinstance(data, list) else {at}


@pytest.mark.parametrize("line", RELEASED["outputs"])
def test_every_json_field_and_csv_column_stays(cli, line):
    Path("results").mkdir()
    shutil.copy(FIXTURES / "schema-1.json", "results")
    released = RELEASED["outputs"][line]
    assert set(released["json"].split()) <= paths(cli(f"{line} --json").json)
    assert cli(f"{line} --format csv").out.startswith(released["csv"])


def upgraded(line):
    """A size and the default shape were one row, which is now asked for with --shape."""
    if line in ("add --backend cpu", "pool1d --backend cpu"):
        return f"{line} --shape 64M"
    line = line.replace("--size 4K..64K:4", "--shape 4K --shape 16K --shape 64K")
    return line.replace("--size", "--shape")


@pytest.mark.parametrize("line", RELEASED["cases"])
def test_every_command_means_the_same_cases(cli, line):
    fields = RELEASED["case_fields"].split()
    cases = cli(f"{upgraded(line)} --dry-run --json").json["cases"]
    found = [json.dumps([case[field] for field in fields]).replace('"', "'") for case in cases]
    released = RELEASED["cases"][line]  # a built-in suite may gain cases at its end
    assert (found[: len(released)] if line.startswith("suite") else found) == released
