"""Runs llama-bench round by round, with the types and the builds taking turns."""

import math
import random
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ggbench.listener import Listener
from ggbench.measuring.yardstick import YardstickTimer
from ggbench.model import own_ops
from ggbench.model.bench import Bench, BenchTest
from ggbench.model.llama_cpp import LlamaError
from ggbench.model.recipes import RecipePlanner
from ggbench.model.recording import ModelRecording, race_key
from ggbench.model.scenarios import Scenario
from ggbench.model.turns import TurnTaker
from ggbench.planning.job import CaseError
from ggbench.records.deciding import FEWEST_ROUNDS, MOST_ROUNDS, Decision
from ggbench.records.judge import Policy
from ggbench.records.run import Method, Run
from ggbench.records.store import Saving

_FEWEST_FOR_INTERVAL, _MOST_LATE_ROUNDS = 3, 27


class ModelMeasurement:
    def __init__(
        self,
        recording: ModelRecording,
        bench: Bench,
        method: Method,
        given_rounds: int | None,
        given_samples: int | None,
        peers: list[str] | None,
        listener: Listener,
        saving: Saving,
        slower: float | None = None,
    ) -> None:
        """`peers` is None unless the matrices are to be raced. `slower` is a gate's threshold."""
        self._recording, self._bench, self._peers = recording, bench, peers
        self._rounds, self._samples = given_rounds, given_samples
        self._listener, self.saving = listener, saving
        self._max_time_s, self._slower = method.max_time_s or math.inf, slower
        self._done_s = self._planned_s = 0.0  # both as the pilots guess them

    def so_far(self) -> Run:
        return self._recording.so_far()

    def run(self) -> Run:
        complete, self._deadline = False, time.monotonic() + self._max_time_s
        try:
            self._measure_ceilings()
            with closing(self._bench):
                self._plan()
                self._run_rounds()
            self._race_matrices()
            complete = True
        finally:
            run = self._save(complete)
        return run

    def _measure_ceilings(self) -> None:
        generating = (each for each in self._recording.scenarios if each.batch == 1)
        for device, threads in dict.fromkeys(
            (own_ops.device_of(each), each.placement.threads) for each in generating
        ):
            if device and (run := own_ops.read_ceiling(device, threads, self._listener)):
                self._recording.ceilings[device, threads] = run.cases[0]
                self._warn(run.warnings)

    def _plan(self) -> None:
        recording, rounds = self._recording, self._rounds or FEWEST_ROUNDS
        self._planner = RecipePlanner(recording.scenarios, self._bench, rounds, self._samples)
        self._planner.run_pilots(lambda share: self._listener.progress(share, "trying the model"))
        recording.errors |= self._planner.refusals
        recording.recipes = self._planner.plan(self._deadline - time.monotonic())
        tests = self._tests_of(recording.recipes)
        self._planned_s = rounds * sum(map(self._planner.test_s, tests))
        for test in tests:
            self._bench.file(test.cut)
        if self._rounds is None:
            count, policy = len(recording.pairs), Policy(self._slower)
            is_thorough = self._slower is not None
            recording.decisions = {p: Decision(count, policy, is_thorough) for p in recording.pairs}

    def _run_rounds(self) -> None:
        recording, round_s, late_rounds = self._recording, 0.0, 0
        on_host = (each for each in recording.scenarios if own_ops.device_of(each) == "cpu")
        yardstick_timer = YardstickTimer(each.placement.threads for each in on_host)
        for number in range(self._rounds or MOST_ROUNDS):
            started, wanted = time.monotonic(), recording.scenarios
            if self._rounds is None and number >= _FEWEST_FOR_INTERVAL:
                is_extra = number >= FEWEST_ROUNDS
                if late_rounds or started + round_s * (1 if is_extra else 0.5) > self._deadline:
                    late_rounds += 1
                    if self._slower is None or late_rounds > _MOST_LATE_ROUNDS:
                        return
                wanted = self._undecided(bool(late_rounds)) if is_extra or late_rounds else wanted
            if not (tests := self._tests_of(wanted)):
                return
            for together in self._paired(tests):
                self._run_tests(together, number)
                recording.yardstick = yardstick_timer.read_if_affordable()
            for pair, decision in recording.decisions.items():
                theirs, ours = (recording.times_s(recording.scenarios[index]) for index in pair)
                if number in theirs and number in ours:
                    decision.add(number, math.log(ours[number] / theirs[number]))
            round_s = time.monotonic() - started
            self._save(complete=False)

    def _undecided(self, is_late: bool) -> list[Scenario]:
        """After time is up, only what keeps a gate from passing is measured further."""
        recording = self._recording
        decisions = recording.decisions.items()
        pairs = (pair for pair, d in decisions if not d.is_done and (not is_late or d.hangs))
        sides = ([recording.scenarios[index] for index in pair] for pair in pairs)
        return [each for both in sides if not recording.errors.keys() & both for each in both]

    def _tests_of(self, scenarios: Iterable[Scenario]) -> list[BenchTest]:
        """List the tests in a new order each time, keeping together those that are compared."""
        recording = self._recording
        alive = (recording.recipes[each] for each in scenarios if each not in recording.errors)
        tests = [*{test for recipe in alive for test in recipe.tests}]
        random.Random().shuffle(tests)
        return sorted(tests, key=lambda test: (test.batch, len(test.depths), test.cut.layers))

    def _paired(self, tests: Sequence[BenchTest]) -> list[list[BenchTest]]:
        """Under a gate, the two builds run each test at once if the processor can hold both."""
        recording, partners = self._recording, dict[BenchTest, frozenset[BenchTest]]()
        for pair in recording.pairs if self._slower is not None and sys.platform == "linux" else ():
            sides = [recording.scenarios[index] for index in pair]
            host = [each.memory[-1] for each in sides]
            both_fit = sum(each.total_bytes for each in host) <= (host[0].free_bytes or 0)
            if both_fit and all(own_ops.device_of(each) == "cpu" for each in sides):
                own = (recording.recipes[each].tests for each in sides if each in recording.recipes)
                for both in zip(*own, strict=False):
                    partners |= dict.fromkeys(both, frozenset(both))
        groups = dict.fromkeys(partners.get(test, frozenset([test])) for test in tests)
        return [[test for test in tests if test in group] for group in groups]

    def _run_tests(self, tests: Sequence[BenchTest], number: int) -> None:
        share = self._done_s / self._planned_s
        self._listener.progress(min(share, 0.99), f"llama-bench, round {number + 1}")
        self._done_s += sum(map(self._planner.test_s, tests))
        if len(tests) == 1:
            self._run_test(tests[0], number)
            return
        with ThreadPoolExecutor(1) as processor, ThreadPoolExecutor(len(tests)) as sides:
            runs = [sides.submit(self._run_test, t, number, TurnTaker(processor)) for t in tests]
            for run in runs:
                run.result()

    def _run_test(self, test: BenchTest, number: int, turns: TurnTaker | None = None) -> None:
        recording = self._recording
        try:
            recording.results[test][number] = self._bench.run(test, turns)
        except LlamaError as error:
            users = (each for each, recipe in recording.recipes.items() if test in recipe.tests)
            recording.errors |= dict.fromkeys(users, CaseError("failed", str(error)))

    def _race_matrices(self) -> None:
        if self._peers is None:
            return
        distinct = {race_key(each): each for each in self._recording.scenarios if each.batch == 1}
        for scenario in distinct.values():
            run = own_ops.race_matrices(scenario, self._peers, self._listener)
            self._recording.races[scenario] = run
            self._warn(run.warnings)

    def _warn(self, texts: Sequence[str]) -> None:
        """Record warnings that the listener has already heard."""
        self._recording.warnings += [each for each in texts if each not in self._recording.warnings]

    def _save(self, complete: bool) -> Run:
        run = self._recording.so_far(complete)
        if any(case.status != "planned" for case in run.cases):
            self.saving.save(run)
        return run
