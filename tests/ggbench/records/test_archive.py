import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import strict_json
from tests.runs import FIXTURES, case, save


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("schema-*.json")), ids=lambda p: p.stem)
def test_every_format_opens_whole(cli, fixture):
    def contains(found, saved):
        if isinstance(saved, dict):
            return all(contains(found[key], value) for key, value in saved.items())
        if isinstance(saved, list):
            return len(found) == len(saved) and all(map(contains, found, saved))
        return found == saved

    assert contains(cli("show --json", fixture).json, json.loads(fixture.read_text()))


def test_a_run_is_found_by_id_prefix_label_latest_and_path(cli):
    first, last = save(label="f16", id="abc123"), save(id="f16abc")
    for name, run in [
        ("abc123", first),
        ("ab", first),
        ("f16", first),
        ("latest", last),
        ("", last),
    ]:
        assert cli(f"show {name} --json").json["id"] == run.id
    shutil.move("results/abc123.json", "from elsewhere.json")
    assert cli("show 'from elsewhere.json' --json").json["id"] == first.id


def test_an_ambiguous_name_lists_the_candidates(cli):
    save(id="aa1")
    save(id="aa2")
    result = cli("show aa")
    assert (result.code, "aa1" in result.err, "aa2" in result.err) == (2, True, True)
    assert "ggbench list" in cli("show zz").message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_went_through_windows_reads_the_same(cli, encoding):
    text = Path(f"results/{save(label='größe').id}.json").read_text(encoding="utf-8")
    Path("copy.json").write_text(text, encoding=encoding, newline="\r\n")
    assert cli("show copy.json --json").json == strict_json(text)


def edited(change):
    def damage(text):
        run = json.loads(text)
        change(run)
        return json.dumps(run)

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "truncated"),
        (lambda text: "", "it is empty"),
        (lambda text: '{"name": "package"}', "`schema`"),
        (lambda text: "[" * 100_000, "not a valid run"),
        (edited(lambda run: run.update(schema=2)), "Upgrade ggbench"),
        (edited(lambda run: run.pop("cases")), "`cases`"),
        (edited(lambda run: run["cases"][0].update(median_s="fast")), "$.cases[0].median_s"),
        (edited(lambda run: run["cases"][0].update(samples_s=[[-1]])), "$.cases[0].samples_s"),
        (edited(lambda run: run["cases"][0].update(shape=[4])), "$.cases[0].shape"),
    ],
)
def test_a_damaged_file_is_named_and_hides_no_other(cli, damage, cause):
    good, bad = save(), Path(f"results/{save().id}.json")
    bad.write_text(damage(bad.read_text()))
    listed = cli("list --json")
    assert (listed.code, [run["id"] for run in listed.json]) == (0, [good.id])
    for result in (listed, named := cli("show", bad), cli("show", bad.stem)):
        assert (bad.name in result.message, cause in result.message) == (True, True)
    assert named.code == 2


def test_an_edited_summary_is_named_and_derived_again(cli):
    path = Path(f"results/{save(case(0.1)).id}.json")
    path.write_text(edited(lambda run: run["cases"][0].update(median_s=0.01))(path.read_text()))
    result = cli("show --json")
    assert f"{path} was edited: `$.cases[0].median_s`" in result.message
    assert result.json["cases"][0]["median_s"] == 0.1


def test_list_filters_and_fits_80_columns(cli):
    save(label="first " * 20)
    save(case(op="mul", dtype="f16"), case(backend="torch"), label="Second")
    counts = {
        "": 2,
        "--op mul": 1,
        "--dtype half": 1,
        "--backend torch --op mul": 0,
        "--limit 1": 1,
    }
    counts |= {"--label second": 1, "--machine nothing": 0, "--since 2001-01-01": 2}
    assert {options: len(cli(f"list {options} --json").json) for options in counts} == counts
    assert max(map(len, cli("list").out.splitlines())) <= 80


def test_no_runs_yet(cli):
    assert [cli(line).code for line in ("list", "show", "compare", "export --all")] == [0, 2, 2, 2]


def test_an_export_opens_again(cli):
    first = save(case(0.1))
    cli("export --json -o one.json")
    assert cli("show one.json").out == cli(f"show {first.id}").out
    second = save(case(0.2))
    cli("export --all --json -o two.json")
    shutil.rmtree("results")
    shown = cli("show two.json")
    assert (shown.code, first.id in shown.out, second.id in shown.out) == (0, True, True)
    assert cli("compare two.json --json").json["comparisons"][0]["verdict"] == "slower"
    assert cli(f"show {second.id} --results-dir .").code == 0
    assert cli("export two.json --json -o two.json").code == 2


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("compare", "holds no whole run"),
        ("export --samples", "holds no whole run"),
        ("list", "is not a valid run"),
    ],
)
def test_json_that_holds_no_run_is_named_as_such(cli, command, cause):
    save()
    save()
    cli(f"{command} --json -o x.json")
    result = cli("show x.json")
    assert (result.code, f"x.json {cause}" in result.message) == (2, True)
