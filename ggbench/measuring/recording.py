"""The results of a run so far, and its record."""

import dataclasses
import hashlib
import math
import statistics
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from msgspec.structs import asdict, replace

from ggbench.measuring.environment import capture_environment
from ggbench.ops.graph import op_of
from ggbench.planning.job import CaseError, Job
from ggbench.planning.schedule import Group, Schedule
from ggbench.records import stats
from ggbench.records.case import FIGURES, CaseRecord, derive_figures
from ggbench.records.deciding import Decision
from ggbench.records.judge import Policy
from ggbench.records.pairing import Pair, compare_in_run, unconfirmed
from ggbench.records.run import SCHEMA, Comparison, Method, Run
from ggbench.records.store import new_id
from ggbench.records.yardstick import Yardstick
from ggbench.worker.result import Result


class Recording:
    def __init__(
        self, schedule: Schedule, slower: float | None = None, is_thorough: bool = False
    ) -> None:
        """`slower` is the threshold of a gate. `Decision` explains `is_thorough`."""
        self._schedule, self._id, request = schedule, new_id(), schedule.request
        self._created, self._environment = datetime.now(UTC), capture_environment()
        self.results: list[dict[int, Result]] = [{} for _ in schedule.jobs]  # by round
        self.errors = {index: job.refusal for index, job in enumerate(schedule.jobs) if job.refusal}
        self.warnings: list[str] = []
        self.apart_because = schedule.builds_apart()
        self.yardstick: Yardstick | None = None
        self._seconds: dict[int, float] = {}  # that each round took
        gated = dict.fromkeys(request.gated_pairs, slower)
        self.decisions = {
            pair: Decision(len(request.pairs), Policy(gated.get(pair)), is_thorough)
            for pair in (request.pairs if request.max_time_s else ())
        }
        self._drop_broken_pairs()

    def add(self, number: int, results: Mapping[int, Result | CaseError], seconds: float) -> None:
        self._seconds[number] = seconds
        for index, result in results.items():
            if isinstance(result, CaseError):
                self.errors[index] = result
                continue
            self.results[index][number] = result
            if result.files:
                self._schedule.jobs[index] = _with_files(self._schedule.jobs[index], result.files)
        self._drop_broken_pairs()
        for pair, decision in self.decisions.items():
            if all(number in self.results[index] for index in pair):
                samples = (self.results[index][number].samples_s for index in pair)
                decision.add(number, stats.round_log_ratio(*samples))

    def fail(self, errors: Mapping[int, CaseError]) -> None:
        self.errors |= errors
        self._drop_broken_pairs()

    def open_in(self, group: Group) -> dict[Pair, Decision]:
        members = {*group.members}
        return {p: d for p, d in self.decisions.items() if not d.is_done and {*p} <= members}

    def undecided(self, group: Group) -> list[int]:
        """The members that a comparison still needs, with their copies."""
        needed = {index for pair in self.open_in(group) for index in pair}
        needed |= {copy for index in needed for copy in self._schedule.copies_of.get(index, [])}
        return [index for index in group.members if index in needed]

    def planned(self) -> Run:
        """Make a run that lists every case with its memory, before any is measured."""
        return self._run(range(len(self._schedule.asked)), complete=False)

    def so_far(self, complete: bool = False) -> Run:
        """The cases that have a verified round or a final status."""
        return self._run([*filter(self._is_known, range(len(self._schedule.asked)))], complete)

    def _drop_broken_pairs(self) -> None:
        self.decisions = {p: d for p, d in self.decisions.items() if not self.errors.keys() & p}

    def _comparison(
        self, cases: Sequence[CaseRecord], pair: Pair, places: Pair
    ) -> Comparison | None:
        paired = all(g.take_turns for g in self._schedule.groups if g.members == pair)
        if (decision := self.decisions.get(pair)) is None or not decision.counted:
            return compare_in_run(cases, places, paired)
        found = compare_in_run(cases, places, paired, [*decision.counted], decision.error_rate)
        if found and (rounds := decision.rounds_needed()):
            # At the pace at which it got its last rounds, beside the other groups.
            numbers = sorted(decision.counted)[-3:]
            since = sum(self._seconds[n] for n in self._seconds if numbers[0] < n <= numbers[-1])
            found.time_needed_s = rounds * (
                since / max(1, len(numbers) - 1) or self._seconds[numbers[0]]
            )
        return unconfirmed(found) if found and decision.is_unconfirmed else found

    def _method(self) -> Method:
        request, done = self._schedule.request, [rounds for rounds in self.results if rounds]
        method = replace(request.method, max_time_s=request.max_time_s)
        if not (request.max_time_s and done):
            return method
        samples = max(len(result.samples_s) for rounds in done for result in rounds.values())
        return replace(method, rounds=max(map(len, done)), samples=samples)

    def _is_known(self, index: int) -> bool:
        return bool(self.results[index]) or index in self.errors

    def _case(self, index: int) -> CaseRecord:
        """Make a case's record. One that was wrong or failed in any round shows no time."""
        job, results = self._schedule.jobs[index], self.results[index]
        if error := self.errors.get(index):
            return replace(_planned(job), status=error.status, reason=error.reason)
        case = _measured(job, results) if results else _planned(job)
        return replace(case, apart_because=self.apart_because.get(index))

    def _fastest_copies(self) -> dict[int, int]:
        """Give each case the fastest of its copies, if any has run or failed."""
        fastest = {}
        for index, copies in self._schedule.copies_of.items():
            shares = {
                copy: _with_ceiling(self._case(index), self._case(copy)).ceiling_share or math.inf
                for copy in filter(self._is_known, copies)
            }
            if shares:
                fastest[index] = min(shares, key=shares.__getitem__)
        return fastest

    def _run(self, included: Sequence[int], complete: bool) -> Run:
        request, copy_of = self._schedule.request, self._fastest_copies()
        copies = {i: self._case(i) for i in dict.fromkeys(copy_of.values())}
        cases = [_with_ceiling(self._case(i), copies.get(copy_of.get(i, -1))) for i in included]
        position = {index: number for number, index in enumerate(included)}
        comparisons = [
            self._comparison(cases, (a, b), (position[a], position[b]))
            for a, b in request.pairs
            if a in position and b in position
        ]
        return Run(
            schema=SCHEMA,
            id=self._id,
            label=request.label,
            created=self._created,
            complete=complete,
            command=request.command,
            settings=self._method(),
            environment=self._environment,
            cases=cases,
            comparisons=[comparison for comparison in comparisons if comparison],
            ceilings=list(copies.values()),
            warnings=list(self.warnings),
            yardstick=self.yardstick,
        )


def _with_files(job: Job, loaded: dict[str, str]) -> Job:
    """Add the loaded files to a job. Each keeps its first hash, so a change in mid-run shows."""
    files = job.files | {path: digest for path, digest in loaded.items() if path not in job.files}
    together = hashlib.sha256(repr(sorted(files.values())).encode()).hexdigest()[:12]
    versions = job.versions | {"loaded code sha256": together}
    return dataclasses.replace(job, files=files, versions=versions)


def _planned(job: Job) -> CaseRecord:
    work, device = job.case.work, job.device
    cache_bytes = job.cache_bytes if device else None
    return CaseRecord(
        **asdict(job.settings),
        name=job.case.name,
        count=job.case.count,
        op=work.op,
        shape=work.shape,
        elements=work.elements,
        params=work.params,
        device_name=device.name if device else None,
        library_path=next(iter(job.files), None),
        loaded_files=list(job.files),
        file_hashes={Path(path).name: digest for path, digest in job.files.items()},
        versions=job.versions,
        nominal_bandwidth_gbs=device.nominal_bandwidth_gbs if device else None,
        status="planned",
        bytes_moved=job.bytes_moved or job.plan.graph.bytes_moved,
        flops=job.graph.flops,
        bits_per_weight=work.bits_per_weight,
        cache_bytes=cache_bytes,
        fits_in_cache=job.working_set_bytes * (1 + job.copies) <= cache_bytes
        if cache_bytes
        else None,
        input_bytes=job.graph.input_bytes,
        planned_bytes=job.plan.size_bytes,
    )


def _measured(job: Job, results: Mapping[int, Result]) -> CaseRecord:
    case = replace(_planned(job), status="ok", heats=list(results))
    for name, figure in FIGURES.items():
        readings = [one.readings.get(name) for one in results.values()]
        known = [reading for reading in readings if reading is not None]
        if figure.combine and known:
            setattr(case, name, figure.combine(known))
    derive_figures(case)
    result = job.graph.results[0]
    if op_of(result).compute_bound and case.median_s:
        case.elements_per_s = result.elements / case.median_s
    return case


def _with_ceiling(case: CaseRecord, copy: CaseRecord | None) -> CaseRecord:
    """Add the copy's bandwidth as the case's ceiling, from the rounds that both ran in.

    The share pairs samples as a comparison does, since the machine's speed may jump within a run.
    It is not capped at 1.
    """
    if copy is None or not (shared := set(case.heats) & set(copy.heats)):
        return case

    def rounds(record: CaseRecord) -> list[list[float]]:
        return [s for n, s in zip(record.heats, record.samples_s, strict=True) if n in shared]

    ceiling_gbs = copy.bytes_moved / statistics.median(chain(*rounds(copy))) / 1e9
    time_ratio = stats.paired_ratio(rounds(copy), rounds(case)).value
    share = case.bytes_moved / copy.bytes_moved / time_ratio
    return replace(case, ceiling_gbs=ceiling_gbs, ceiling_share=share)
