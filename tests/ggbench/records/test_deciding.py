import math
import random
from collections import Counter

import pytest

from ggbench.records import stats
from ggbench.records.deciding import CHECKPOINTS, Decision
from ggbench.records.judge import Policy, judge


def verdict_of(ratio):
    return judge(ratio.value, ratio.interval, Policy()).verdict


def decide(chance, slowdown, noise, rounds=100, comparisons=1, threshold=None):
    """The noise has heavy tails, as a shared machine's has."""
    decision = Decision(comparisons, Policy(threshold and threshold - 1))
    for number in range(rounds):
        scale = noise * (3 if chance.random() < 0.1 else 1)
        decision.add(number, math.log1p(slowdown) + chance.gauss(0, scale))
        if decision.is_done:
            break
    return decision


def test_the_looks_share_the_error_rate():
    assert sum(CHECKPOINTS.values()) <= stats.ERROR_RATE


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1])
def test_stopping_on_the_data_keeps_the_interval_valid(noise):
    chance = random.Random(0)
    intervals = [decide(chance, 0.01, noise).ratio.interval for _ in range(400)]
    assert sum(not low <= 1.01 <= high for low, high in intervals) <= 0.05 * 400


@pytest.mark.parametrize(
    ("slowdown", "verdict"), [(0, "same"), (0.05, "slower"), (-0.05, "faster")]
)
def test_ordinary_noise_ends_in_the_right_verdict(slowdown, verdict):
    chance = random.Random(0)
    verdicts = Counter(decide(chance, slowdown, 0.02).ruling.verdict for _ in range(200))
    assert verdicts[verdict] >= 190


def fed(ratios, **fields):
    decision = Decision(**fields)
    for number, ratio in enumerate(ratios):
        decision.add(number, math.log(ratio) + 1e-4 * (number % 2))
    return decision


def test_among_many_a_suspect_is_judged_by_fresh_rounds_alone():
    suspect = fed([1.1] * 7, comparisons=20)
    assert (suspect.is_done, suspect.is_unconfirmed) == (False, True)
    for later, verdict in ((1, "same"), (1.1, "slower")):
        decision = fed([1.1] * 5 + [later] * 5, comparisons=20)
        assert (decision.is_done, decision.is_unconfirmed) == (True, False)
        assert (decision.ruling.verdict, [*decision.counted]) == (verdict, [5, 6, 7, 8, 9])


def test_a_difference_the_other_way_is_a_new_suspect():
    turned = fed([0.9] * 5 + [1.1] * 5, comparisons=20)
    assert (turned.is_done, turned.is_unconfirmed) == (False, True)
    assert fed([0.9] * 5 + [1.1] * 10, comparisons=20).is_done


def test_a_disturbed_round_does_not_turn_a_suspects_direction():
    decision = fed([1.1, 1.1, 0.2, 1.1, 1.1] + [1.1] * 5, comparisons=20)
    assert (decision.is_done, decision.ruling.verdict) == (True, "slower")


def test_a_lone_pair_or_a_factor_of_two_needs_no_confirming():
    assert fed([1.1] * 5, comparisons=1).is_done
    assert fed([2] * 5, comparisons=20).is_done


def test_a_review_confirms_even_those():
    assert fed([2] * 5, comparisons=1, policy=Policy(0.05), is_thorough=True).is_unconfirmed


def test_a_gate_stops_once_its_threshold_is_decided():
    ratios = [0.98, 1.02, 1.0, 0.99, 1.01]
    assert not fed(ratios, comparisons=1).is_done
    assert fed(ratios, comparisons=1, policy=Policy(0.1)).is_done
    assert not fed([1.04, 1.06, 1.05, 1.05, 1.05], comparisons=1, policy=Policy(0.05)).is_done


def test_the_rounds_that_are_advised_mostly_suffice():
    chance = random.Random(0)
    advised = sorted(decide(chance, 0, 0.04, rounds=12).rounds_needed() or 12 for _ in range(99))
    assert sum(decide(chance, 0, 0.04, advised[49]).is_done for _ in range(100)) >= 50
    assert advised[49] < 500


def test_one_disturbed_round_does_not_hide_a_factor_of_two():
    old, new = [[0.2], [0.201], [0.199], [0.2], [0.202]], [[0.1], [0.101], [0.9], [0.1], [0.099]]
    assert verdict_of(stats.paired_ratio(old, new)) == "faster"
    assert verdict_of(stats.unpaired_ratio(old, new, 0.1, 0.1)) == "faster"


def test_rounds_that_often_differ_are_not_left_out():
    assert verdict_of(stats.mean_ratio([0, 0.001, 0.002, 0.7, 0.7])) == "inconclusive"


def test_among_seventy_a_gate_stops_the_slow_one_and_no_other():
    chance = random.Random(0)

    def standing(slowdown):
        decision = Decision(70, Policy(0.05), is_thorough=True)
        for number in range(200):
            if not decision.is_done:
                decision.add(number, math.log(slowdown) + chance.gauss(0, 0.02))
        return decision.ruling.standing

    for _ in range(20):
        assert [standing(1.08), *{standing(1) for _ in range(69)}] == ["too slow", "within"]
