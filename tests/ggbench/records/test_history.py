"""Labels that repeat: their history, their names, and changing or removing their runs."""

import io
import math
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from ggbench.records.history import steps_in
from tests.runs import case, save, yardstick


def nightly(times_s, **fields):
    return [save(case(time_s), label="nightly", **fields) for time_s in times_s]


def noisy(seed, noise, step=1):
    rng = random.Random(seed)
    return [0.1 * rng.lognormvariate(0, noise) * (step if n >= 19 else 1) for n in range(30)]


@pytest.mark.parametrize(("noise", "step"), [(0.01, 1.1), (0.03, 1.25), (0.03, 0.8), (0.1, 2)])
def test_a_step_is_found_at_its_run_and_nowhere_else(noise, step):
    found = [steps_in([*map(math.log, noisy(seed, noise, step))]) for seed in range(100)]
    assert found.count([19]) >= 97


@pytest.mark.parametrize("noise", [0.002, 0.03, 0.2])
def test_noise_and_a_lone_slow_run_are_no_steps(noise):
    series = (noisy(seed, noise) for seed in range(100))
    spiked = ([*times[:9], 3 * times[9], *times[10:]] for times in series)
    assert sum(bool(steps_in([*map(math.log, times)])) for times in spiked) <= 1


def test_history_marks_the_run_and_says_what_differed_there(cli):
    times_s = noisy(0, 0.01, 1.25)
    environment = nightly(times_s[:19])[0].environment
    newer = replace(environment, versions=environment.versions | {"numpy": "9.0"})
    marked = nightly(times_s[19:], environment=newer)[0]
    save(case(5), label="other")
    result = cli("history nightly --plot history.png")
    assert [line.split()[0] for line in result.out.splitlines() if line.endswith("<")] == [
        "nightly~10"
    ]
    assert f"id {marked.id}" in result.text
    assert "What changed there: numpy from 2.4.6 to 9.0." in result.text
    assert Path("history.png").read_bytes().startswith(b"\x89PNG")
    document = cli("history nightly --json").json
    assert [step["id"] for step in document["steps"]] == [marked.id]
    assert [row["median_s"] for row in document["times"]] == pytest.approx(times_s)
    assert "No run is marked" in cli("history nightly --limit 11").text
    assert cli("history nightly -o history.html").code == 0


def test_busy_runs_mark_nothing(cli):
    nightly([0.1] * 5, yardstick=yardstick())
    nightly([0.2] * 3, yardstick=yardstick(2, waiting=0.5))
    result = cli("history nightly")
    assert (result.out.count("200?"), "No run is marked" in result.text) == (3, True)


@pytest.mark.parametrize(("slowdown", "said"), [(1, "does not explain"), (1.4, "could explain")])
def test_a_step_says_whether_the_machine_explains_it(cli, slowdown, said):
    nightly([0.1] * 5, yardstick=yardstick())
    nightly([0.15] * 5, yardstick=yardstick(slowdown))
    assert f"machine's speed {said} it" in cli("history nightly").text


def test_cases_that_come_go_or_break_keep_their_columns(cli):
    save(case(), label="n")
    save(case(status="wrong"), case(0.05, dtype="f16"), label="n")
    rows = [
        line.split()[3:] for line in cli("history n").out.splitlines() if line[:2] in ("n~", "n ")
    ]
    assert rows == [["100", "-"], ["wrong", "50.0"]]
    assert "f32 is wrong, since n. No case has two times" in cli("history n").text
    assert "Did you mean 'latest'" in cli("history lates").message


def test_a_label_means_its_latest_run_and_a_tilde_counts_back(cli):
    ids = [run.id for run in nightly([1, 2, 3])]
    other = save(label="nightly~7").id
    names = "nightly", "nightly~", "nightly~2", "latest~1", "nightly~7"
    found = [cli(f"show {name} --json").json["id"] for name in names]
    assert found == [ids[2], ids[1], ids[0], ids[2], other]
    assert "has only 3 runs" in cli("show nightly~3").message
    save(label="nightly~1")
    assert "matches 2 runs" in cli("remove nightly~1 --yes").message


def test_relabelling_changes_nothing_else(cli):
    path = Path(f"results/{nightly([1, 2])[0].id}.json")
    path.write_text(before := path.read_text().replace('"schema": 1,', '"schema": 1,\n  "new": 1,'))
    assert cli("relabel nightly~1 größe").code == 0
    assert path.read_text(encoding="utf-8") == before.replace('"nightly"', '"größe"')


@pytest.mark.parametrize(
    ("typed", "options", "left"), [("y\n", "", 1), ("\n", "", 2), ("", "", 2), ("", "--yes", 1)]
)
def test_removing_asks_first(cli, monkeypatch, typed, options, left):
    ids = [run.id for run in nightly([1, 2])]
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    result = cli(f"remove nightly {options}")
    assert (result.code, ids[1][:8] in result.err) == (left - 1, True)
    assert [run["id"] for run in cli("list --json").json] == ids[:left]


def test_a_mistyped_name_or_a_shared_file_removes_nothing(cli):
    nightly([1, 2])
    cli("export --all -o both.json")
    assert cli("remove nightly nope --yes").code == cli("remove both.json --yes").code == 2
    assert (len(cli("list --json").json), Path("both.json").exists()) == (2, True)
