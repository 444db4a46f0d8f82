import csv

import pytest

from tests.helpers import ROOT, strict_json

FIXTURES = ROOT / "tests/fixtures"


def is_within(saved, shown):
    if isinstance(saved, dict):
        return all(key in shown and is_within(value, shown[key]) for key, value in saved.items())
    if isinstance(saved, list):
        return len(saved) == len(shown) and all(map(is_within, saved, shown))
    return saved == shown


@pytest.mark.parametrize("name", ["model-of-ops", "model", "review"])
def test_a_saved_run_opens_whole_in_every_format(cli, name):
    path = FIXTURES / f"{name}.json"
    assert is_within(strict_json(path.read_text()), cli("show --json", path).json)
    for kind in ("table", "md", "csv", "html"):
        result = cli(f"show --format {kind}", path)
        assert (result.code, result.err) == (0, "")


def test_a_run_that_added_up_ops_shows_what_it_showed(cli):
    path = FIXTURES / "model-of-ops.json"
    text = cli("show", path).text
    assert "q4_K 4.71 4.37 to 5.09 1.83x (1.61 to 2.09) 4.208 GiB 512 MiB yes" in text
    assert "attention 32 21.6% 39.7%" in text
    rows = csv.DictReader(cli("show --format csv", path).out.splitlines())
    assert sum(float(row["share"]) for row in rows) == pytest.approx(2)
