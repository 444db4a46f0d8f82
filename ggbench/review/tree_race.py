"""Races the performance cases of ggml's test-backend-ops, for the ops that we do not define."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from msgspec.structs import asdict

from ggbench.listener import Listener
from ggbench.ops.declaration import OPS
from ggbench.planning.job import CaseError, Job
from ggbench.records import stats
from ggbench.records.case import CaseRecord, derive_figures
from ggbench.records.deciding import FEWEST_ROUNDS, Decision
from ggbench.records.judge import Policy
from ggbench.records.pairing import compare_in_run, unconfirmed
from ggbench.records.run import Comparison
from ggbench.review.backend_ops import BASE, CHANGE, BackendOps, Timed, TimedRound, TreeCase
from ggbench.review.reach import Reach
from ggbench.review.record import TREE_CASE

TREE_RACE_S = 50
_CASES_OF_AN_OP, _MOST_LATE_ROUNDS = 4, 27
_PATIENCE_S, _PATIENCE_FOR_OTHERS_S = (
    25,
    2,
)  # with a case of an op that is reached, and of any other


@dataclass
class _Pair:
    case: TreeCase
    decision: Decision
    latest: Timed | None = None
    rounds: tuple[list[TimedRound], ...] = field(default_factory=lambda: ([], []))  # by side
    errors: dict[int, CaseError] = field(default_factory=dict)  # likewise

    @property
    def count(self) -> int:
        return min(map(len, self.rounds))

    @property
    def is_open(self) -> bool:
        return not (self.decision.is_done or self.errors)


class TreeRace:
    def __init__(
        self,
        program: BackendOps,
        targets: Sequence[Job],
        are_apart: Callable[[str], bool],
        threshold: float,
        listener: Listener,
    ) -> None:
        """`are_apart` says for an op whether each side must time it in a process of its own."""
        self._program, self._targets, self._are_apart = program, targets, are_apart
        self._policy, self._listener = Policy(threshold), listener
        self._pairs: list[_Pair] = []

    def run(
        self,
        reach: Reach,
        is_wanted: Callable[[TreeCase], bool],
        seconds: float,
        on_round: Callable[[], None],
    ) -> None:
        start, cases = time.monotonic(), self._choose(reach, is_wanted)

        def share_of_time() -> float:
            return (time.monotonic() - start) / seconds

        def run_round(pair: _Pair) -> None:
            self._listener.progress(min(0.99, share_of_time()), f"racing {pair.case.op}")
            self._run_round(pair)
            on_round()

        for case in cases:
            is_first = reach.has(case.op) and all(p.case.op != case.op for p in self._pairs)
            if is_first or share_of_time() < 0.6:  # the rest is for those that stay undecided
                pair = _Pair(case, Decision(len(cases), self._policy, is_thorough=True))
                self._run_round(pair, _PATIENCE_S if reach.has(case.op) else _PATIENCE_FOR_OTHERS_S)
                self._pairs += [pair] if pair.latest else []  # else the base cannot run it
                while pair.is_open and pair.count < FEWEST_ROUNDS:
                    run_round(pair)
        while share_of_time() < 1 and (waiting := [p for p in self._pairs if p.is_open]):
            run_round(max(waiting, key=lambda pair: pair.decision.urgency))

        for pair in (pair for pair in self._pairs if pair.is_open):
            if pair.decision.is_suspect:
                pair.decision.start_afresh()
            most_rounds = pair.count + _MOST_LATE_ROUNDS
            while pair.is_open and pair.decision.hangs and pair.count < most_rounds:
                run_round(pair)

    def so_far(self) -> tuple[list[CaseRecord], list[Comparison]]:
        cases: list[CaseRecord] = []
        comparisons = []
        for pair in self._pairs:
            cases += [self._record(pair, side) for side in (BASE, CHANGE)]
            places, decision = (len(cases) - 2, len(cases) - 1), pair.decision
            if found := compare_in_run(
                cases, places, True, [*decision.counted], decision.error_rate
            ):
                comparisons.append(unconfirmed(found) if decision.is_unconfirmed else found)
        return cases, comparisons

    def _choose(self, reach: Reach, is_wanted: Callable[[TreeCase], bool]) -> list[TreeCase]:
        """Give a few cases of each op that is reached, and one of any other that may be."""
        on_both = {*self._program.performance_cases(CHANGE)}
        by_op = defaultdict(list)
        for case in self._program.performance_cases(BASE):
            if case in on_both and case.op not in OPS and is_wanted(case):
                by_op[case.op].append(case)
        reached, others = [], []
        for op, own in by_op.items():
            likely = [case for case in own if reach.serves(case.dtypes)] or own
            by_size = sorted(likely, key=lambda case: case.size)
            if reach.has(op):
                reached.append(by_size[:: math.ceil(len(by_size) / _CASES_OF_AN_OP)])
            elif reach.is_general:
                others.append(by_size[len(by_size) // 4])
        return [case for turn in zip_longest(*reached) for case in turn if case] + others

    def _run_round(self, pair: _Pair, patience_s: int | None = None) -> None:
        before = pair.count
        if self._are_apart(pair.case.op) or not self._time_together(pair, patience_s):
            order = (BASE, CHANGE) if patience_s else random.Random().sample((BASE, CHANGE), 2)
            for side in order:
                try:
                    self._time(pair, [side], patience_s if side == BASE else None)
                except CaseError as error:
                    pair.errors[side] = error
                if not pair.latest:
                    return
        for number in range(before, pair.count):
            samples_s = (rounds[number].samples_s for rounds in pair.rounds)
            pair.decision.add(number, stats.round_log_ratio(*samples_s))

    def _time_together(self, pair: _Pair, patience_s: int | None) -> bool:
        """Give False after a crash, so that each side can show whose it is."""
        try:
            self._time(pair, [BASE, CHANGE], patience_s)
        except CaseError as error:
            if error.status == "failed":
                return False
            pair.errors = dict.fromkeys((BASE, CHANGE), error)
        return True

    def _time(self, pair: _Pair, sides: Sequence[int], patience_s: int | None) -> None:
        pair.latest = self._program.time(pair.case, sides, patience_s)
        for side, rounds in pair.latest.rounds.items():
            pair.rounds[side].extend(rounds)

    def _record(self, pair: _Pair, side: int) -> CaseRecord:
        assert pair.latest
        timed, job, error = pair.latest, self._targets[side], pair.errors.get(side)
        rounds = [] if error else pair.rounds[side]
        settings = asdict(job.settings)
        settings.update(dtype=":".join(pair.case.dtypes) or "f32", repack=None)
        case = CaseRecord(
            **settings,
            name=pair.case.op,
            op=pair.case.op,
            shape=timed.shape,
            elements=math.prod(timed.shape),
            params={TREE_CASE: str(pair.case)},
            device_name=job.on.name,
            versions=job.versions,
            status=error.status if error else "ok",
            reason=error.reason if error else None,
            heats=[*range(len(rounds))],
            samples_s=[each.samples_s for each in rounds],
            calls_per_sample=[each.calls for each in rounds],
            bytes_moved=0,  # it is not known
            planned_bytes=timed.all_bytes,
            input_bytes=max(0, timed.all_bytes - timed.result_bytes),
        )
        derive_figures(case)
        return case
