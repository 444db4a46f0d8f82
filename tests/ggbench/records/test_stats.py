import math
import random

import pytest
import scipy.stats

from ggbench.records.judge import Policy, judge
from ggbench.records.pairing import pair_up
from ggbench.records.stats import paired_ratio, spread


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.985, 1.015, "same"),
        (1.012, 1.018, "same"),
        (1.012, 1.05, "slower"),
        (0.5, 0.985, "faster"),
        (1.005, 1.05, "inconclusive"),
        (0.9, 1.1, "inconclusive"),
    ],
)
def test_verdicts(low, high, verdict):
    assert judge(math.sqrt(low * high), (low, high), Policy()).verdict == verdict


def test_the_interval_is_students_over_the_rounds_medians():
    ratios = [1.1, 1.3, 1.2, 1.15]
    ratio = paired_ratio([[1, 2, 4]] * 4, [[r, 2 * r, 400] for r in ratios])
    expected = scipy.stats.ttest_1samp([math.log(r) for r in ratios], 0).confidence_interval()
    assert ratio.interval == pytest.approx([math.exp(end) for end in expected])


def test_one_round_has_no_interval_and_one_sample_no_spread():
    ratio = paired_ratio([[1.0]], [[2.0]])
    assert (ratio.value, ratio.interval, spread([1.0])) == (2, None, None)


def test_noise_between_processes_is_not_called_a_difference():
    noise = random.Random(0)

    def rounds():
        levels = [noise.lognormvariate(0, 0.1) for _ in range(5)]
        return [[level * noise.lognormvariate(0, 0.01) for _ in range(10)] for level in levels]

    ratios = [paired_ratio(rounds(), rounds()) for _ in range(600)]
    verdicts = [judge(each.value, each.interval, Policy()).verdict for each in ratios]
    assert verdicts.count("faster") + verdicts.count("slower") <= 30


def test_each_setting_is_compared_with_its_first_value():
    settings = [{"dtype": d, "backend": b} for d in ("f32", "f16") for b in ("cpu", "torch")]
    assert set(pair_up(["add"] * 4, settings, {})) == {(0, 1), (0, 2), (1, 3), (2, 3)}


def test_repeats_are_compared_and_other_work_is_not():
    assert pair_up(["add", "mul", "add"], [{"dtype": "f32"}] * 3, {}) == [(0, 2)]


@pytest.mark.parametrize(
    ("ratio", "interval", "is_confirmed", "standing"),
    [
        (1.10, (1.06, 1.14), True, "too slow"),
        (1.10, (1.06, 1.14), False, "looks too slow"),
        (1.06, (1.02, 1.10), True, "looks too slow"),
        (1.04, (1.00, 1.08), True, "open"),
        (1.04, None, True, "open"),
        (1.03, (1.02, 1.04), True, "within"),
    ],
)
def test_a_threshold_is_passed_only_by_a_whole_confirmed_interval(
    ratio, interval, is_confirmed, standing
):
    assert judge(ratio, interval, Policy(threshold=0.05), is_confirmed).standing == standing
