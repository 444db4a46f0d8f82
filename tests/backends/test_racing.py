import time

import pytest

from ggbench.backends.racing import fastest


@pytest.mark.parametrize("costs", [(1, 2, 3), (3, 1, 2), (3, 2, 1)])
def test_the_form_whose_work_ends_soonest_wins(costs, monkeypatch):
    now, queued = [0.0], []

    def synchronize():
        now[0] += queued.pop()

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    forms = [lambda cost=cost: queued.append(cost / 1000) for cost in costs]
    assert fastest(forms, synchronize) == costs.index(1)


@pytest.fixture
def race(monkeypatch):
    """Race forms whose milliseconds follow from the calls so far, the last being their own."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def run(count, milliseconds, **options):
        calls = []

        def form(number):
            calls.append(number)
            now[0] += milliseconds(calls) / 1000

        forms = [lambda n=n: form(n) for n in range(count)]
        return fastest(forms, lambda: None, **options), calls

    return run


def test_a_form_does_not_pay_for_the_dirty_cache_of_the_one_before(race):
    def milliseconds(calls):
        return (6, 3, 3.3)[calls[-1]] + (calls[-2:] == [0, 1])

    assert race(3, milliseconds)[0] == 1


def test_a_form_does_not_win_by_a_quick_moment_of_the_machine(race):
    def milliseconds(calls):
        return (5, 6)[calls[-1]] * (0.5 if calls.count(1) in (1, 2) and calls[-1] == 1 else 1)

    assert race(2, milliseconds)[0] == 0


@pytest.mark.parametrize(
    ("other", "tie", "winner"), [(4.95, 0.02, 0), (4.8, 0.02, 1), (4.95, 0, 1)]
)
def test_the_first_form_wins_a_tie(race, other, tie, winner):
    assert race(2, lambda calls: (5, other)[calls[-1]], tie=tie)[0] == winner


def test_long_calls_are_made_once_in_a_lap(race):
    assert race(2, lambda calls: (900, 500)[calls[-1]]) == (1, [0, 1] * 3)
