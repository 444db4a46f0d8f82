"""A slower machine is not slower code."""

import pytest

from ggbench.measuring.yardstick import YardstickTimer
from tests.helpers import QUICK
from tests.runs import case, save, yardstick

REAL_READING = YardstickTimer._read


def compared(cli, slowdown, old, new, options="", **fields):
    save(case(0.1, **fields), yardstick=old)
    save(case(0.1 * slowdown, **fields), yardstick=new)
    return cli(f"compare {options}")


@pytest.mark.parametrize(
    ("slowdown", "old", "new", "verdict", "said"),
    [
        (
            1.07,
            yardstick(),
            yardstick(),
            "slower",
            "yardsticks agree, so each interval is widened by 3%",
        ),
        (1.07, yardstick(), yardstick(readings=2), "inconclusive", "widened by 10%"),
        (1.07, None, yardstick(), "inconclusive", "widened by 10%"),
        (1.4, yardstick(), yardstick(1.3), "inconclusive", "The machine differed: in later"),
        (2, yardstick(), yardstick(1.3), "slower", "The machine differed"),
        (0.8, yardstick(), yardstick(1.3), "faster", "The machine differed"),
        (
            9,
            yardstick(),
            yardstick(2, waiting=0.5),
            "inconclusive",
            "busy with other work in later",
        ),
        (0.5, yardstick(2, waiting=0.5), yardstick(), "inconclusive", "other work in earlier"),
    ],
)
def test_no_verdict_is_given_that_the_machine_could_explain(cli, slowdown, old, new, verdict, said):
    assert said in compared(cli, slowdown, old, new).text
    assert cli("compare --json").json["comparisons"][0]["verdict"] == verdict


def test_a_given_drift_overrides_the_yardsticks(cli):
    result = compared(cli, 1.4, yardstick(), yardstick(1.4), "--drift 5% --json").json
    assert (result["comparisons"][0]["verdict"], result["drift"]) == ("slower", 0.05)


def test_the_yardstick_says_nothing_about_a_card(cli):
    result = compared(cli, 1.4, yardstick(), yardstick(2, waiting=0.5), "--json", device="cuda:0")
    assert (result.json["comparisons"][0]["verdict"], result.json["drift"]) == ("slower", 0.1)


@pytest.mark.parametrize(
    ("slowdown", "old", "new", "code"),
    [
        (1.1, yardstick(), yardstick(), 1),
        (1, yardstick(), yardstick(), 0),
        (2, yardstick(), yardstick(2, waiting=0.5), 3),
        (1, yardstick(2, waiting=0.5), yardstick(), 3),
    ],
)
def test_a_gate_neither_fails_nor_passes_for_the_machine(cli, slowdown, old, new, code):
    assert compared(cli, slowdown, old, new, "--fail-if-slower 5%").code == code


def test_a_run_records_real_readings(cli, monkeypatch):
    monkeypatch.setattr(YardstickTimer, "_read", REAL_READING)
    recorded = cli(f"add --size 1K --backend numpy {QUICK} --json").json["yardstick"]
    assert recorded["threads"] == 1
    assert [0 <= each["waiting_s"] < each["arithmetic_s"] for each in recorded["readings"]] == [
        True
    ]


@pytest.mark.parametrize(("at_the_end", "was_busy"), [(100.0, True), (0.0, False)])
def test_other_programs_count_if_they_ran_throughout(cli, monkeypatch, at_the_end, was_busy):
    loads = iter([[100.0] * 1024, [at_the_end] * 1024])
    monkeypatch.setattr("psutil.cpu_percent", lambda **_: next(loads))
    run = cli(f"add --size 1K --backend numpy {QUICK} --json").json
    assert run["yardstick"]["others_ran"] == was_busy


def test_readings_keep_to_their_share_of_the_time(monkeypatch):
    clock, steady = [0.0], YardstickTimer._read

    def slow_reading(timer):
        clock[0] += 0.07
        return steady(timer)

    monkeypatch.setattr("ggbench.measuring.yardstick.time.monotonic", lambda: clock[0])
    monkeypatch.setattr(YardstickTimer, "_read", slow_reading)
    timer = YardstickTimer([1])
    for _ in range(200):
        clock[0] += 0.3
        spent_s = 0.07 * len(timer.read_if_affordable().readings)
        assert spent_s <= max(0.3, 0.05 * clock[0])
    assert spent_s > 1
