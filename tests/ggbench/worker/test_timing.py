import hashlib
import threading
import time

import pytest

from ggbench.backends import system
from ggbench.worker import timing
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

    def restore(self):
        self.events.append("restore")
        self.queued_s += 5.0

    def timer(self, restore=None):
        timer = Timer(self, self, restore, clock=lambda: self.now)
        timer.warm_up()
        timer.choose_batch()
        self.events.clear()
        return timer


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
