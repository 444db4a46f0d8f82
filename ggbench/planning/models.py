"""Turns a model's scenarios into one schedule, in which equal work is measured once."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from msgspec import structs

from ggbench import ops
from ggbench.backends.registry import AUTO
from ggbench.cases.case import Case
from ggbench.cases.expand import expand
from ggbench.cases.gguf_header import ModelHeader
from ggbench.cases.model_steps import ModelStep, ModelWalk, Scenario
from ggbench.cases.model_windows import WINDOW, layer_window
from ggbench.cases.models import OWN_TYPES
from ggbench.cases.request import read_request
from ggbench.cases.works import require_case_count
from ggbench.listener import Listener
from ggbench.ops.errors import InputError
from ggbench.ops.graph import Graph, op_of
from ggbench.ops.options import Given
from ggbench.ops.work import Work
from ggbench.planning.placement import place
from ggbench.planning.probe import Prober
from ggbench.planning.schedule import Schedule
from ggbench.records.estimates import Estimate, EstimatePart, ModelFacts
from ggbench.units import plural
from ggbench.worker.job import Job

_METHOD = {"rounds": 5, "samples": 5, "warmup": 1}
_FEWEST_COLD_BYTES = 256 << 10  # less would need thousands of copies, and counts for little


@dataclass(frozen=True)
class ModelSchedule:
    schedule: Schedule
    facts: ModelFacts
    estimates: list[Estimate]

    @classmethod
    def of(
        cls,
        header: ModelHeader,
        scenarios: Sequence[Scenario],
        given: Given,
        command: str,
    ) -> "ModelSchedule":
        places = {name: given.get(name) for name in ("backend", "device", "threads", "ggml_lib")}
        with closing(Prober(Listener())) as prober:
            casting = _Casting(places, prober)
            walks = {
                each: ModelWalk(header, each, casting.has_flash_attn(each)) for each in scenarios
            }
            estimates = [
                e
                for scenario, walk in walks.items()
                for e in casting.estimates(header, scenario, walk)
            ]
        method = _METHOD | {k: v for k, v in given.items() if v is not None and k != "dtype"}
        request = replace(read_request(casting.named(estimates), method, command), builds_only=True)
        parameters = sum(math.prod(stored.shape) for stored in header.tensors.values())
        facts = ModelFacts(
            name=header.name,
            architecture=header.architecture,
            parameters=min(parameters, 2**63 - 1),
            notes=[*dict.fromkeys(_notes(header, walks))],
        )
        return cls(Schedule.of(request, Listener()), facts, estimates)


class _Casting:
    """Finds each step a case on each of the places that were asked for."""

    def __init__(self, places: Given, prober: Prober) -> None:
        self._places, self._prober = places, prober
        self._cases: dict[object, Case] = {}
        self._numbers: dict[object, list[int]] = {}  # by work and dtype: its case on each place
        any_product = ops.mul_mat(ops.tensor("f32", [32]), ops.tensor("f32", [32]))
        self._homes = place(expand([Work.of(Graph.of(any_product))], places), prober)
        for job in (job for job in self._homes if job.device is None):
            raise InputError(f"{job.entry.title} cannot run a model: {job.refusal}")

    def has_flash_attn(self, scenario: Scenario) -> bool:
        q, k, v = (ops.tensor(dtype, [64]) for dtype in ("f32", *[scenario.kv_dtype] * 2))
        work = Work.of(Graph.of(ops.flash_attn(q, k, v)))
        return not any(job.refusal for job in self._placed(expand([work], self._places)))

    def estimates(
        self, header: ModelHeader, scenario: Scenario, walk: ModelWalk
    ) -> Iterator[Estimate]:
        counts: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
        for step in walk.steps:
            counts[step.name, step.kind, tuple(self._numbers_of(step))] += step.count
        unaccounted: Counter[str] = Counter()
        for name in walk.left:
            unaccounted[re.sub(r"^blk\.\d+\.", "", name)] += walk.size_bytes(name)
        for which, home in enumerate(self._homes):
            settings = home.settings
            yield Estimate(
                dtype=scenario.dtype.value if scenario.dtype else OWN_TYPES,
                kv_dtype=scenario.kv_dtype.value,
                backend=settings.backend,
                build=settings.build,
                device=settings.device,
                threads=settings.threads,
                batch=scenario.batch,
                context=scenario.context,
                weight_bytes=sum(map(walk.size_bytes, header.tensors)),
                read_bytes=walk.read_bytes,
                kv_bytes=walk.kv_bytes,
                free_bytes=home.on.free_bytes if walk.knows_its_cache else None,
                unaccounted=dict(unaccounted.most_common()),
                parts=[
                    EstimatePart(name=name, kind=kind, count=count, case=numbers[which])
                    for (name, kind, numbers), count in counts.items()
                ],
            )

    def named(self, estimates: Sequence[Estimate]) -> list[Case]:
        """The cases, each with the names and the count of its first estimate."""
        cases = list(self._cases.values())
        for estimate in estimates:
            for number in {part.case or 0 for part in estimate.parts}:
                own = [part for part in estimate.parts if part.case == number]
                if cases[number].name is None:
                    name, count = ", ".join(p.name for p in own), sum(p.count for p in own)
                    cases[number] = replace(cases[number], name=name, count=count)
        return cases

    def _numbers_of(self, step: ModelStep) -> list[int]:
        work = Work.of(graph := Graph.of(step.output))
        if (key := (work.key, work.dtype)) not in self._numbers:
            # A token meets each matrix, and the cache, once.
            is_cold = op_of(step.output).multiplies and graph.bytes_moved >= _FEWEST_COLD_BYTES
            cases = expand([work], {**self._places, "cache": "cold" if is_cold else "warm"})
            identities = []
            for job in self._placed(cases):
                identities.append(identity := (key, repr(job.settings)))
                self._cases.setdefault(identity, job.case)
            self._numbers[key] = [*map(list(self._cases).index, identities)]
            require_case_count(len(self._cases))
        return self._numbers[key]

    def _placed(self, cases: Sequence[Case]) -> list[Job]:
        """What a backend lacks goes to the first that has it, on the same device."""

        def elsewhere(job: Job, home: Job) -> Job:
            settings = structs.replace(
                job.case.settings, backend=AUTO, build=None, device=home.on.id
            )
            (other,) = place([replace(job.case, entry=None, settings=settings)], self._prober)
            return job if other.refusal else other

        pairs = zip(place(cases, self._prober), self._homes, strict=True)
        return [elsewhere(job, home) if job.refusal else job for job, home in pairs]


def _notes(header: ModelHeader, walks: dict[Scenario, ModelWalk]) -> Iterator[str]:
    for scenario, walk in walks.items():
        matrices = [name for name in header.tensors if walk.is_matrix(name)]
        if scenario.dtype and (
            kept := sum(walk.dtype_of(n) is not scenario.dtype for n in matrices)
        ):
            yield (
                f"{kept:,} of {len(matrices):,} matrices keep their own type, because their rows "
                f"are no whole number of {scenario.dtype}'s blocks."
            )
        if scenario.batch > 1 and header.number("expert_used_count"):
            yield "Experts are counted for one token only: a batch's work depends on their choice."
        window = header.number(WINDOW)
        if window < scenario.context and any(layer_window(header, n) is None for n in walk.layers):
            yield (
                f"Some layers may see only {plural(window, 'token')}. It is not known which, "
                "so all are counted with the whole context."
            )
