"""The jobs of a run, and which of them are alive together."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain

from ggbench.backends import limits, registry
from ggbench.cases.case import Case
from ggbench.cases.request import Request
from ggbench.listener import Listener
from ggbench.ops import Tensor, add, cast, cont, neg, sum_rows, tensor
from ggbench.ops.graph import Graph
from ggbench.ops.work import Work, mostly_reads
from ggbench.planning.fit import Budget
from ggbench.planning.job import Job
from ggbench.planning.parties import form_parties, why_apart
from ggbench.planning.placement import is_unsupported, place
from ggbench.planning.probe import Prober
from ggbench.records.pairing import Pair

_FEW_WRITES, _MANY_WRITES = 0.4, 0.6  # of the bytes moved, of which a plain copy writes half


@dataclass(frozen=True)
class Group:
    """Jobs that are measured in the same rounds."""

    members: tuple[int, ...]
    take_turns: bool = True  # else they cannot be alive together, and run one after the other
    parties: tuple[tuple[int, ...], ...] = ()  # the members that share a worker


@dataclass(frozen=True)
class Schedule:
    request: Request
    jobs: list[Job]  # one for each case, and then the copies of --ceiling
    copies_of: dict[int, list[int]]  # the fastest of a case's copies is its ceiling
    groups: list[Group]

    @classmethod
    def of(cls, request: Request, listener: Listener) -> "Schedule":
        for note in dict.fromkeys(case.work.note for case in request.cases if case.work.note):
            listener.note(note)
        with closing(Prober(listener)) as prober:
            jobs = place(request.cases, prober)
        unsupported = (index for index, job in enumerate(jobs) if is_unsupported(job))
        request = replace(request, unsupported=frozenset(unsupported))
        budget = Budget(limits.host_memory())  # once the prober's workers are gone
        jobs = [budget.admit(job) for job in jobs]
        copies = _copies(jobs) if request.method.ceiling else {}
        for index, job in enumerate(jobs if request.method.ceiling else []):
            if job.refusal is None and index not in copies:
                listener.note(f"We have no copy on {job.on.id}, so --ceiling leaves it out.")
                break
        distinct = list(dict.fromkeys(chain(*copies.values())))
        copies_of = {
            index: [len(jobs) + distinct.index(copy) for copy in own]
            for index, own in copies.items()
        }
        with_copies = [(index, copy) for index, own in copies_of.items() for copy in own]
        with closing(Prober(listener)) as prober:
            jobs += [budget.admit(job) for job in place(distinct, prober)]
        works = dict(enumerate(request.works))
        works |= {copy: works[index] for index, copy in with_copies}
        groups = form_groups(
            {index: work for index, work in works.items() if jobs[index].refusal is None},
            [*request.pairs, *with_copies],
            lambda members: budget.fits([jobs[index] for index in members]),
        )
        groups = [
            replace(group, parties=form_parties({index: jobs[index] for index in group.members}))
            if group.take_turns
            else group
            for group in groups
        ]
        return cls(request, jobs, copies_of, groups)

    def builds_apart(self) -> dict[int, str]:
        """Give the reason for each build of ggml that cannot share a worker with its rival."""
        reasons: dict[int, str] = {}
        for pair in self.request.pairs:
            jobs = [self.jobs[index] for index in pair]
            are_builds = {job.entry.name for job in jobs} == {"ggml"} and jobs[0].entry != jobs[
                1
            ].entry
            for group in (g for g in self.groups if are_builds and {*pair} <= {*g.members}):
                if not any({*pair} <= {*party} for party in group.parties):
                    reason = (
                        why_apart(*jobs)
                        if group.take_turns
                        else "they do not fit in memory together"
                    )
                    reasons |= dict.fromkeys(pair, reason)
        sharing = {index for group in self.groups for party in group.parties for index in party}
        return {index: reason for index, reason in reasons.items() if index not in sharing}

    @property
    def asked(self) -> list[Job]:
        return self.jobs[: len(self.request.cases)]


def form_groups(
    works: Mapping[int, str], pairs: Sequence[Pair], fits: Callable[[Sequence[int]], bool]
) -> list[Group]:
    """Keep jobs that do the same work together; failing that, each with its baseline."""
    groups = []
    for work in dict.fromkeys(works.values()):
        members = tuple(index for index in works if works[index] == work)
        if fits(members):
            groups.append(Group(members))
            continue
        within = [pair for pair in pairs if set(pair) <= set(members)]
        groups += [Group(pair, take_turns=fits(pair)) for pair in within]
        groups += [Group((index,)) for index in members if not any(index in p for p in within)]
    return groups


def _copies(jobs: Sequence[Job]) -> dict[int, list[Case]]:
    """Give each runnable job its copy cases, with its device, threads and working set.

    Some jobs share them.
    """
    distinct: dict[object, Case] = {}
    copies: dict[int, list[Case]] = {}
    for index, job in enumerate(jobs):
        if job.refusal is None and (job.on.id == "cpu" or job.on.is_cuda):
            settings = job.settings
            entry = registry.CUDA_COPY if job.on.is_cuda else registry.CPU_COPY
            alike = {"device": job.on.id, "threads": settings.threads, "cache": settings.cache}
            for traffic, inplace in _traffic(job):
                work = Work.of(Graph.of(traffic))
                key = job.case.work.key, work.key, inplace, *alike.values()
                copy = distinct.setdefault(key, Case.of(work, entry, inplace=inplace, **alike))
                copies.setdefault(index, []).append(copy)
    return copies


def _traffic(job: Job) -> list[tuple[Tensor, bool]]:
    """Give the ops that a job is held against, and whether each runs in place.

    A processor writes to a line that it has just read more quickly than to any other.
    """
    traffic = [(op, False) for op in _plain_traffic(job)]
    if job.on.is_cuda or not job.settings.inplace:
        return traffic
    elements = max(2, job.working_set_bytes // 4)
    if _share_written(job) >= _FEW_WRITES:
        return [*traffic, (neg(tensor("f32", [elements])), True)]
    return [*traffic, (add(*(tensor("f32", [elements // 2]) for _ in range(2))), True)]


def _share_written(job: Job) -> float:
    graph = job.plan.graph
    return sum(node.size_bytes for node in graph.nodes) / graph.bytes_moved


def _plain_traffic(job: Job) -> list[Tensor]:
    """Build copies as large as the job's traffic, or sums of long rows if its op mostly reads.

    A processor may read faster than it writes, or the reverse. So an op that does more of one
    also gets the simplest kernel that does twice as much of it.
    """
    elements = max(2, job.working_set_bytes // 4)
    if mostly_reads(job.case.work.op):
        longest = 12 if job.on.is_cuda else 16  # a card needs many more rows to be busy
        length = 1 << min(longest, max(8, elements.bit_length() - 8))
        return [sum_rows(tensor("f32", [length, max(1, elements // length)]))]
    copy, third = cont(tensor("f32", [elements // 2])), max(1, elements // 3)
    written = _share_written(job)
    if _FEW_WRITES <= written <= _MANY_WRITES:
        return [copy]
    if written < _FEW_WRITES:
        return [copy, add(tensor("f32", [third]), tensor("f32", [third]))]
    return [copy, cast(tensor("bf16", [2 * third]), "f32")]
