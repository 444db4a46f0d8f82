from ggbench.backends import limits
from ggbench.planning.schedule import Group, form_groups
from tests.helpers import QUICK

WORKS = {0: "add", 1: "add", 2: "add", 3: "mul"}
PAIRS = [(0, 1), (0, 2)]


def room_for(count):
    return lambda cases: len(cases) <= count


def test_the_same_work_stays_together():
    assert form_groups(WORKS, PAIRS, room_for(3)) == [Group((0, 1, 2)), Group((3,))]


def test_a_group_that_does_not_fit_splits_into_pairs():
    assert form_groups(WORKS, PAIRS, room_for(2)) == [Group((0, 1)), Group((0, 2)), Group((3,))]


def test_a_pair_that_does_not_fit_runs_apart_with_a_warning(cli, monkeypatch):
    monkeypatch.setattr(limits, "host_memory", lambda: limits.HostMemory(1 << 30, 200 << 20, None))
    result = cli(f"add --size 1K --dtype f32,f16 --backend cpu {QUICK} --json")
    assert [comparison["paired"] for comparison in result.json["comparisons"]] == [False]
    assert "one after the other" in result.message


def test_a_baseline_gets_a_round_beside_each_partner(cli, monkeypatch):
    monkeypatch.setattr(limits, "host_memory", lambda: limits.HostMemory(1 << 30, 350 << 20, None))
    run = cli(f"add --size 1K --dtype f32,f16,bf16 --backend cpu {QUICK} --json").json
    assert [case["heats"] for case in run["cases"]] == [[0, 1], [0], [1]]
    assert [comparison["paired"] for comparison in run["comparisons"]] == [True, True]
