"""A model's results so far, and their record."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from ggbench.measuring.environment import capture_environment
from ggbench.model.bench import BenchResult, BenchTest
from ggbench.model.llama_cpp import BENCH
from ggbench.model.options import OWN_TYPES
from ggbench.model.own_ops import device_of
from ggbench.model.recipes import Ingredient, Recipe, Recipes
from ggbench.model.record import MODEL_OP, Estimate, EstimatePart, ModelFacts, Timing
from ggbench.model.scenarios import Scenario, mix_named, read_bytes
from ggbench.model.shortening import Layers
from ggbench.model.sources import Model
from ggbench.planning.job import CaseError
from ggbench.records import stats
from ggbench.records.case import CaseRecord
from ggbench.records.deciding import Decision
from ggbench.records.pairing import Pair, compare_in_run, pair_up, unconfirmed
from ggbench.records.run import SCHEMA, Comparison, Method, Run
from ggbench.records.store import new_id
from ggbench.records.yardstick import Yardstick

BACKEND = "llama.cpp"
_WIDEST_SHARE_INTERVAL = 0.3


class ModelRecording:
    def __init__(
        self,
        model: Model,
        scenarios: Sequence[Scenario],
        method: Method,
        label: str | None,
        command: str,
    ) -> None:
        self._model, self.scenarios, self._method = model, scenarios, method
        self._layers = Layers(model.header).count
        self._run = empty_run(model, method, label, command)
        self.warnings = self._run.warnings
        self.recipes: Recipes = {}
        self.errors: dict[Scenario, CaseError] = {}
        self.results: dict[BenchTest, dict[int, BenchResult]] = defaultdict(dict)  # by round
        self.ceilings: dict[tuple[str | None, int], CaseRecord] = {}  # by device and threads
        self.races: dict[Scenario, Run] = {}
        self.yardstick: Yardstick | None = None
        works = [f"{each.batch} {each.context}" for each in scenarios]
        self.pairs = pair_up(works, [_settings(each) for each in scenarios], {})
        self.decisions: dict[Pair, Decision] = {}
        assert self._run.model
        self._run.model.notes = [*dict.fromkeys(_notes(model, scenarios))]

    def times_s(self, scenario: Scenario) -> dict[int, float]:
        """The time of one batch, for each round that ran all of the scenario's tests."""
        if scenario in self.errors or (recipe := self.recipes.get(scenario)) is None:
            return {}
        rounds = set.intersection(*(set(self.results[test]) for test in recipe.tests))
        return {number: self._sum_s(recipe.total, number) for number in sorted(rounds)}

    def so_far(self, complete: bool = False) -> Run:
        cases = [self._case(each) for each in self.scenarios]
        estimates = [self._estimate(n, each, cases[n]) for n, each in enumerate(self.scenarios)]
        comparisons = [found for pair in self.pairs if (found := self._comparison(cases, pair))]
        for scenario, race in self.races.items():
            first = len(cases)
            cases += race.cases
            comparisons += [
                replace(each, baseline=first + each.baseline, case=first + each.case)
                for each in race.comparisons
                if race.cases[each.baseline].dtype == race.cases[each.case].dtype
            ]
            for estimate, each in zip(estimates, self.scenarios, strict=True):
                if each.batch == 1 and race_key(each) == race_key(scenario):
                    estimate.parts = _parts(race, first)
        rounds = max((len(case.samples_s) for case in cases[: len(estimates)]), default=0)
        return replace(
            self._run,
            complete=complete,
            settings=replace(self._method, rounds=rounds or self._method.rounds),
            cases=cases,
            comparisons=comparisons,
            ceilings=list(self.ceilings.values()),
            estimates=estimates,
            yardstick=self.yardstick,
        )

    def _sum_s(self, ingredients: Sequence[Ingredient], number: int) -> float:
        """Add up the ingredients' times in one round, to no less than any part that is added.

        A disturbance in a test that is subtracted could otherwise make the whole too fast.
        """
        terms = [
            (factor, statistics.median(self.results[test][number].samples_s[batch, depth]))
            for test, batch, depth, factor in ingredients
        ]
        parts_s = (time_s for factor, time_s in terms if factor > 0)
        return max(math.fsum(factor * time_s for factor, time_s in terms), *parts_s)

    def _attention_share(self, recipe: Recipe, times_s: dict[int, float]) -> float | None:
        """The share of the time that goes to attention, or None if the noise hides it."""
        shares = (self._sum_s(recipe.with_empty_cache, n) / time_s for n, time_s in times_s.items())
        logs = [math.log(share) for share in shares]
        if not any(each.depth for each in recipe.total):
            return None
        empty = stats.mean_ratio(logs)
        low, high = empty.interval or (0, math.inf)
        return max(0, 1 - empty.value) if high - low <= _WIDEST_SHARE_INTERVAL else None

    def _comparison(self, cases: Sequence[CaseRecord], pair: Pair) -> Comparison | None:
        if (decision := self.decisions.get(pair)) is None or not decision.counted:
            return compare_in_run(cases, pair, paired=True)
        found = compare_in_run(cases, pair, True, [*decision.counted], decision.error_rate)
        return unconfirmed(found) if found and decision.is_unconfirmed else found

    def _case(self, scenario: Scenario) -> CaseRecord:
        cards = {card.name: card.description for card in scenario.llama.cards}
        used = [
            each.device for each in scenario.memory if each.device in cards and each.total_bytes
        ]
        weights = read_bytes(scenario.header) if scenario.batch == 1 else 0
        parameters = self._run.model.parameters if self._run.model else 1
        case = CaseRecord(
            dtype=scenario.mix,
            backend=BACKEND,
            build=scenario.llama.name,
            device=device_of(scenario) or "+".join([*used, "cpu"]),
            threads=scenario.placement.threads,
            inplace=False,
            op=MODEL_OP,
            shape=[parameters, 1, 1, 1],
            elements=parameters,
            params={
                "name": self._model.name,
                "batch": scenario.batch,
                "context": scenario.context,
                "kv_dtype": scenario.placement.kv_dtype,
            },
            device_name=" and ".join(cards[name] for name in used)
            or self._run.environment.processor,
            library_path=str(scenario.llama.programs[BENCH]),
            status="planned",
            bytes_moved=weights and weights + scenario.cache_bytes_read,
            input_bytes=scenario.header.weight_bytes,
            planned_bytes=sum(each.total_bytes for each in scenario.memory),
        )
        if error := self.errors.get(scenario):
            return replace(case, status=error.status, reason=error.reason)
        if not (times_s := self.times_s(scenario)):
            return case
        median_s = statistics.median(times_s.values())
        bandwidth_gbs = case.bytes_moved / median_s / 1e9 or None
        ceiling = self.ceilings.get((device_of(scenario), scenario.placement.threads))
        ceiling_gbs = ceiling.bandwidth_gbs if ceiling and bandwidth_gbs else None
        return replace(
            case,
            status="ok",
            versions=self.results[self.recipes[scenario].tests[0]][next(iter(times_s))].versions,
            samples_s=[[time_s] for time_s in times_s.values()],
            heats=list(times_s),
            median_s=median_s,
            spread=stats.spread(list(times_s.values())),
            bandwidth_gbs=bandwidth_gbs,
            ceiling_gbs=ceiling_gbs,
            ceiling_share=bandwidth_gbs and ceiling_gbs and bandwidth_gbs / ceiling_gbs,
        )

    def _estimate(self, index: int, scenario: Scenario, case: CaseRecord) -> Estimate:
        estimate = Estimate(
            dtype=scenario.dtype,
            kv_dtype=scenario.placement.kv_dtype,
            backend=BACKEND,
            build=case.build,
            device=case.device,
            threads=case.threads,
            batch=scenario.batch,
            context=scenario.context,
            case=index,
            file_bytes=scenario.header.file_bytes,
            weight_bytes=scenario.header.weight_bytes,
            read_bytes=read_bytes(scenario.header),
            kv_bytes=sum(each.kv_bytes for each in scenario.memory),
            compute_bytes=sum(each.compute_bytes for each in scenario.memory),
            free_bytes=scenario.memory[0].free_bytes,
            memory=scenario.memory,
            split=" ".join(scenario.placement.split) or None,
        )
        if not (times_s := self.times_s(scenario)):
            return estimate
        recipe = self.recipes[scenario]
        rate = stats.mean_ratio([math.log(scenario.batch / time_s) for time_s in times_s.values()])
        factors = dict.fromkeys(
            ((test, depth) for test, _, depth, _ in recipe.with_empty_cache), 0.0
        )
        factors |= {(test, depth): factor for test, _, depth, factor in recipe.total}
        return replace(
            estimate,
            tokens_per_s=rate.value,
            interval=rate.interval,
            scaled=any(test.cut.layers < self._layers for test in recipe.tests),
            attention_share=self._attention_share(recipe, times_s),
            timings=[
                Timing(
                    layers=test.cut.layers,
                    depth=depth,
                    factor=factor,
                    samples_s=[
                        self.results[test][number].samples_s[scenario.batch, depth]
                        for number in times_s
                    ],
                )
                for (test, depth), factor in factors.items()
            ],
        )


def race_key(scenario: Scenario) -> object:
    """A key that is equal for the scenarios that can share one timing of the matrices."""
    return scenario.header, scenario.llama, device_of(scenario), scenario.placement.threads


def empty_run(model: Model, method: Method, label: str | None, command: str) -> Run:
    facts = ModelFacts(
        name=model.name,
        architecture=model.header.architecture,
        parameters=min(2**62, sum(tensor.elements for tensor in model.header.tensors.values())),
        layers=Layers(model.header).count,
    )
    return Run(
        schema=SCHEMA,
        id=new_id(),
        label=label,
        created=datetime.now(UTC),
        complete=False,
        command=command,
        settings=method,
        environment=capture_environment(),
        cases=[],
        comparisons=[],
        model=facts,
    )


def own_sizes(model: Model, command: str) -> Run:
    """Make a run of the sizes that the header gives without llama.cpp's help."""
    estimate = Estimate(
        dtype=OWN_TYPES,
        kv_dtype="f16",
        backend=BACKEND,
        build=None,
        device=None,
        threads=None,
        batch=1,
        context=0,
        file_bytes=model.header.file_bytes,
        weight_bytes=model.header.weight_bytes,
        kv_bytes=0,
        free_bytes=None,
    )
    return replace(empty_run(model, Method(), None, command), estimates=[estimate])


def _settings(scenario: Scenario) -> dict[str, str]:
    placement = scenario.placement
    return {
        "dtype": scenario.mix,
        "kv_dtype": placement.kv_dtype,
        "llama.cpp": str(scenario.llama.name),
        "device": str(placement.device),
        "threads": str(placement.threads),
    }


def _notes(model: Model, scenarios: Sequence[Scenario]) -> Iterator[str]:
    trained = model.header.number(".context_length")
    for each in scenarios:
        if each.dtype != OWN_TYPES:
            own_name, _ = mix_named(each.dtype, scenarios[0].llama)
            if own_name.startswith(f"{each.dtype.upper()}_"):
                yield f"To llama-quantize, {each.dtype} means {own_name}."
        if 0 < trained < each.context:
            yield f"The model was trained for a context of only {trained:,}."


def _parts(race: Run, first: int) -> list[EstimatePart]:
    return [
        EstimatePart(
            name=str(case.name),
            kind=case.dtype,
            count=case.count or 1,
            case=first + number,
            seconds=case.median_s and case.median_s * (case.count or 1),
        )
        for number, case in enumerate(race.cases)
        if case.backend == "ggml"
    ]
