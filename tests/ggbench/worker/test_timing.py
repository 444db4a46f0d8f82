import hashlib
import threading
import time

import pytest

from ggbench.backends import system
from ggbench.worker import timing
from ggbench.worker.card_timing import CardTimer
from ggbench.worker.timing import MIN_SAMPLE_S, Timer


class Simulated:
    """A program on a fake clock. Its work is done only once it has been waited for."""

    card = None

    def __init__(self, call_s):
        self.call_s, self.now, self.queued_s, self.events = call_s, 0.0, 0.0, []

    def run(self):
        self.events.append("run")
        self.queued_s += self.call_s

    def synchronize(self):
        self.now, self.queued_s = self.now + self.queued_s, 0.0

    def draw(self):
        self.now += 7.0

    def pose(self, program):
        self.events.append("pose")
        self.queued_s += 3.0

    def note_answer(self, program):
        self.events.append("note")
        self.now += 3.0

    def withdraw(self, program):
        pass

    def read_answer(self, program):
        return []

    def restore(self, program):
        self.events.append("restore")
        self.queued_s += 5.0

    def timer(self, restore=None):
        timer = Timer(self, self, restore, clock=lambda: self.now)
        timer.warm_up()
        timer.choose_batch()
        self.events.clear()
        return timer


class SimulatedCard(Simulated):
    """The host takes 8 µs to launch a call and 10 µs to wait, while the card works by itself."""

    busy_until = 0.0

    def __init__(self, call_s, records=True):
        super().__init__(call_s)
        self.records = records

    def run(self, calls=1):
        self.events.append("run")
        self.now += 8e-6
        self.busy_until = max(self.busy_until, self.now) + calls * self.call_s

    def synchronize(self):
        self.now = max(self.now, self.busy_until) + 10e-6

    def record(self, calls):
        return (lambda: self.run(len(calls))) if self.records else None

    def timer(self, restore=None, copies=0):
        timer = CardTimer(self, self, restore, clock=lambda: self.now)
        timer.warm_up()
        timer.rotate_through([self] * copies)
        timer.choose_batch()
        return timer


@pytest.mark.parametrize("call_s", [2e-6, 3e-6, 50e-6, 900e-6])
@pytest.mark.parametrize("in_place", [False, True])
def test_on_a_card_a_short_call_pays_no_launch_and_no_wait(call_s, in_place):
    program = SimulatedCard(call_s)
    timer = program.timer(program.restore if in_place else None)
    assert timer.sample() == pytest.approx(call_s, rel=0.01)
    assert timer.latency_s == pytest.approx(call_s + 18e-6)
    assert timer.is_replayed == (call_s < 500e-6)


def test_one_stall_while_warming_up_does_not_decide_how_a_round_is_timed():
    program = SimulatedCard(2e-6)
    timer = CardTimer(program, program, clock=lambda: program.now)
    timer.call_s = 600e-6
    timer.choose_batch()
    assert timer.sample() == pytest.approx(2e-6, rel=0.01)


def test_calls_that_cannot_be_recorded_are_still_queued_behind_one_wait():
    timer = SimulatedCard(20e-6, records=False).timer()
    assert (timer.sample(), timer.is_replayed) == (pytest.approx(20e-6, rel=0.01), False)


def test_a_cold_batch_takes_every_copy_equally_often():
    assert SimulatedCard(20e-6).timer(copies=37).calls_per_sample == 4 * 37


def test_work_that_finishes_later_is_waited_for():
    program = Simulated(0.05)
    assert program.timer().sample() == pytest.approx(0.05)
    assert program.events == ["pose", "run", "note"]


def test_short_calls_are_batched_after_an_untimed_opening():
    program = Simulated(1e-5)
    timer = program.timer()
    assert timer.sample() == pytest.approx(1e-5)
    assert MIN_SAMPLE_S <= timer.calls_per_sample * 1e-5 < 2 * MIN_SAMPLE_S
    assert program.events.count("run") == 2 * timer.calls_per_sample


def test_any_call_of_a_batch_may_be_the_challenged_one():
    program, places = Simulated(MIN_SAMPLE_S / 3), set()
    timer = program.timer()
    for _ in range(200):
        program.events.clear()
        timer.sample()
        places.add(place := program.events.index("pose"))
        assert program.events[place:][:3] == ["pose", "run", "note"]
    assert places == {4, 5, 6, 7}


def test_in_place_is_never_batched_and_is_restored_outside_the_timing():
    program = Simulated(1e-5)
    assert program.timer(program.restore).sample() == pytest.approx(1e-5)
    assert program.events == ["restore", "run", "restore", "pose", "run", "note"]


def test_the_turn_waits_for_spinning_threads(monkeypatch):
    readings = iter([True, True, False])
    monkeypatch.setattr(system, "threads_are_running", lambda: next(readings))
    assert timing.settle()
    assert next(readings, None) is None


def test_a_thread_that_never_rests_is_reported(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_SETTLE_S", 0.05)
    arguments = "sha256", b"", b"", 3_000_000  # a second or so, without the GIL
    busy = threading.Thread(target=hashlib.pbkdf2_hmac, args=arguments)
    busy.start()
    time.sleep(0.02)
    assert not timing.settle()
    busy.join()
