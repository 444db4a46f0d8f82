"""Tests the change on the cases of ggml's test-backend-ops, with the base as the reference."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from ggbench.listener import Listener
from ggbench.records.checks import Outcome
from ggbench.review.backend_ops import BASE, CHANGE, BackendOps, TreeCase, TreeResult
from ggbench.review.reach import Reach
from ggbench.review.record import FAILING, CheckShift, Coverage, OpCounts, Shift, shift
from ggbench.units import few

REACHED_S, OTHERS_S = 45, 45
_SAMPLE, _FIRST_BATCH = 3, 8  # cases of each op
_LARGE = 10_000_000  # such a case can take many seconds
_MOST_ARGUMENT_BYTES = 100_000  # Linux takes 128 KiB
_REPEATED_AT_ONCE, _REPEATS, _REPEATS_ON_THE_BASE = 3, 3, 3


class TreeTests:
    def __init__(
        self,
        program: BackendOps,
        reach: Reach,
        are_apart: bool,
        coverage: Coverage,
        listener: Listener,
    ) -> None:
        self._program, self._reach, self._are_apart = program, reach, are_apart
        self._coverage, self._listener = coverage, listener
        self._in_base = {*program.test_cases(BASE)}
        self._tested: dict[str, OpCounts] = {}
        self._faulty: set[str] = set()
        self._unsteady: set[str] = set()

    def run(self, is_wanted: Callable[[TreeCase], bool], seed: int) -> None:
        """Test the ops that the change reaches, and then a sample of every other."""
        cases = dict.fromkeys(self._program.test_cases(CHANGE))
        cases |= dict.fromkeys(filter(self._is_compared, self._program.test_cases(BASE)))
        by_op = defaultdict(list)
        for case in filter(is_wanted, cases):
            by_op[case.op].append(case)
        self._tested = {op: OpCounts(op=op, cases=len(own)) for op, own in by_op.items()}
        self._coverage.tested = [*self._tested.values()]

        for case, result in self._program.faults_in_graphs().items():
            if is_wanted(case) and case.op not in self._faulty:
                self._faulty.add(case.op)
                self._record(
                    "newly wrong" if result.status == "wrong" else "newly failing", case, result
                )

        chance = random.Random(seed)
        queues = {op: self._ordered(own, chance) for op, own in by_op.items()}
        with_new_cases = {op for op, own in by_op.items() if not self._in_base.issuperset(own)}
        self._coverage.reached = sorted({*self._coverage.reached, *with_new_cases})
        reached = [op for op in by_op if self._reach.has(op) or op in with_new_cases]
        others = [queue for op, queue in queues.items() if op not in reached]
        self._work_through([queues[op] for op in reached], REACHED_S, "testing what changed")
        seconds = OTHERS_S if self._reach.is_general and not self._faulty else 0
        self._work_through(others, seconds, "testing the other ops")
        if self._unsteady:
            ops = few(sorted(self._unsteady))
            self._coverage.notes.append(f"A case of {ops} failed once, and passed when repeated.")

    def _ordered(self, cases: Sequence[TreeCase], chance: random.Random) -> list[TreeCase]:
        """New cases come first, then those of a changed dtype. The largest quarter comes last."""
        large_size = sorted(case.size for case in cases)[len(cases) * 3 // 4]

        def rank(case: TreeCase) -> tuple[bool, bool, bool, float]:
            is_changed = self._reach.serves(case.dtypes)
            return case in self._in_base, not is_changed, case.size > large_size, chance.random()

        return sorted(cases, key=rank)

    def _work_through(self, queues: list[list[TreeCase]], seconds: float, activity: str) -> None:
        """Every op gets its sample, however long that takes. Other cases follow for `seconds`."""
        began = time.monotonic()
        self._listener.progress(0, activity)
        sampled = dict.fromkeys(case for queue in queues for case in _sample(queue))
        self._test([*sampled], math.inf)
        start = time.monotonic()
        for batch in _batches([[case for case in own if case not in sampled] for own in queues]):
            if (spent_s := time.monotonic() - start) >= seconds:
                return
            self._listener.progress((start - began + spent_s) / (start - began + seconds), activity)
            self._test(batch, start + seconds)

    def _test(self, cases: list[TreeCase], deadline: float) -> None:
        while cases := [case for case in cases if case.op not in self._faulty]:
            if time.monotonic() > deadline:
                return
            is_compared = self._is_compared(cases[0])
            alike = [case for case in cases if self._is_compared(case) == is_compared]
            results = self._program.test(_fitting(alike), CHANGE, is_compared, deadline)
            self._judge(results, is_compared)
            cases = [case for case in cases if case not in results]

    def _is_compared(self, case: TreeCase) -> bool:
        """The base's program makes the graph, so it must know the case."""
        return case in self._in_base and not self._are_apart

    def _judge(self, results: dict[TreeCase, TreeResult], is_compared: bool) -> None:
        doubted = [case for case, result in results.items() if result.status != "passed"]
        before = self._on_base(doubted, is_compared)
        suspects: dict[str, dict[TreeCase, Shift]] = defaultdict(dict)
        for case, result in results.items():
            kind = shift(before[case].status, result.status) if case in before else None
            if kind == "shared fault":
                self._record(kind, case, result)
            elif kind in FAILING:
                suspects[case.op][case] = kind
            if result.status == "passed" or kind in FAILING:
                self._tested[case.op].compared += is_compared
                self._tested[case.op].alone += not is_compared
        for own in suspects.values():
            self._confirm(own, results, is_compared)

    def _confirm(
        self, suspects: dict[TreeCase, Shift], first: dict[TreeCase, TreeResult], is_compared: bool
    ) -> None:
        """Inputs are not seeded. So a fault must show again, and never on the base."""
        cases = sorted(suspects, key=lambda case: case.size)
        while chosen := cases[:_REPEATED_AT_ONCE]:
            del cases[:_REPEATED_AT_ONCE]
            again = self._failing_again(chosen, is_compared)
            for _ in range(_REPEATS_ON_THE_BASE):
                before = self._on_base(again, is_compared)
                again = [c for c in again if shift(before[c].status, first[c].status) in FAILING]
            if again:
                self._faulty.add(again[0].op)
                self._record(suspects[again[0]], again[0], first[again[0]], len(suspects) - 1)
                return
        self._unsteady.add(next(iter(suspects)).op)

    def _failing_again(self, cases: Sequence[TreeCase], is_compared: bool) -> list[TreeCase]:
        for _ in range(_REPEATS):
            results = self._program.test(cases, CHANGE, is_compared)
            if again := [case for case in results if results[case].status != "passed"]:
                return again
        return []

    def _on_base(self, cases: Sequence[TreeCase], is_compared: bool) -> dict[TreeCase, TreeResult]:
        results = {case: TreeResult("unsupported") for case in cases if case not in self._in_base}
        while waiting := [case for case in cases if case not in results]:
            results |= self._program.test(waiting, BASE, is_compared)
        return results

    def _record(self, kind: Shift, case: TreeCase, result: TreeResult, others: int = 0) -> None:
        outcome = Outcome(
            op=case.op,
            dtype=":".join(case.dtypes),
            case=0,
            about=f"{case} and {others} more" if others else str(case),
            backend="ggml",
            build=None,
            device=self._program.device,
            status=result.status,
            reason=result.reason,
        )
        self._coverage.shifts.append(CheckShift(kind=kind, shape="", outcome=outcome))


def _sample(queue: list[TreeCase]) -> list[TreeCase]:
    small = [case for case in queue if case.size <= _LARGE]
    return small[:_SAMPLE] or [min(queue, key=lambda case: case.size)]


def _batches(queues: list[list[TreeCase]]) -> Iterator[list[TreeCase]]:
    """Take ever more cases from each op at a time, because each start of the program is slow."""
    start, end = 0, _FIRST_BATCH
    while parts := [queue[start:end] for queue in queues if len(queue) > start]:
        yield [case for turn in zip_longest(*parts) for case in turn if case]
        start, end = end, 3 * end


def _fitting(cases: Sequence[TreeCase]) -> Sequence[TreeCase]:
    return cases[: _MOST_ARGUMENT_BYTES // max(len(str(case)) + 1 for case in cases)]
