"""Chooses what llama-bench times for each scenario, so that all of it fits the time and the memory.

Filling the cache is most of the cost. If the whole model is too slow for that, it is timed with
an empty cache, and a few layers show what a full one adds. If it is too slow or too large even
then, two shorter stand-ins give its time.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ggbench.model.bench import Bench, BenchTest, Cut
from ggbench.model.llama_cpp import LlamaError
from ggbench.model.pace import Pace
from ggbench.model.scenarios import Scenario
from ggbench.model.shortening import Layers, is_alike
from ggbench.planning.job import CaseError

_PERIODS = 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1
_LONG_CONTEXT = 1 << 17  # at which a layer with a sliding window has next to no cache
_SHORT_PROMPT = 1 / 15  # of the cache
_SAMPLE_S, _SAMPLING_S = 0.2, 0.8
_MOST_TOKENS, _MOST_REPETITIONS = 32, 5


class Ingredient(NamedTuple):
    test: BenchTest
    batch: int
    depth: int
    factor: float


@dataclass(frozen=True)
class Recipe:
    """Says how to estimate a time: add up the ingredients' times, each multiplied by its factor."""

    total: Sequence[Ingredient]
    with_empty_cache: Sequence[Ingredient]

    @property
    def tests(self) -> list[BenchTest]:
        return [*dict.fromkeys(each.test for each in (*self.with_empty_cache, *self.total))]


Recipes: TypeAlias = dict[Scenario, Recipe]


class RecipePlanner:
    def __init__(
        self, scenarios: Sequence[Scenario], bench: Bench, rounds: int, samples: int | None
    ) -> None:
        self._scenarios, self._bench = scenarios, bench
        self._rounds, self._samples = rounds, samples
        self._layers = Layers(scenarios[0].header)
        self._cache_bytes = functools.cache(self._ask_cache_bytes)
        self._cut = functools.cache(Cut)  # each works its header out once
        self._ladder = self._layers.find_ladder(self._cache_bytes)
        self._paces: dict[object, Pace] = {}
        self.refusals: dict[Scenario, CaseError] = {}

    def run_pilots(self, on_progress: Callable[[float], None]) -> None:
        for number, scenario in enumerate(self._scenarios):
            on_progress(number / len(self._scenarios))
            layers = self._layers.count if scenario.placement.split else self._lengths[-1]
            cut = self._cut_of(scenario, layers)
            if not self._fits(scenario, cut):
                reason = "it does not fit in memory, even with as few layers as llama.cpp will take"
                self.refusals[scenario] = CaseError("too_large", reason)
            elif _pace_key(scenario) not in self._paces:
                try:
                    self._paces[_pace_key(scenario)] = Pace.of(scenario, cut, self._bench)
                except LlamaError as error:
                    self.refusals[scenario] = CaseError("failed", str(error))

    def plan(self, budget_s: float) -> Recipes:
        """Choose the recipes. Start from the fewest layers, and add as many as the time allows.

        Scenarios of one batch get the same kind of recipe, so that its errors cancel.
        """
        wanted = [each for each in self._scenarios if each not in self.refusals]
        direct = {each: self._direct(each) for each in wanted}
        # How llama.cpp divides a model among devices does not carry over to a shorter one.
        scalable = [each for each in wanted if self._ladder and not each.placement.split]
        if not scalable or self._is_affordable(direct, budget_s):
            return direct
        deep_lengths = [*self._lengths, *([self._first] if self._first_is_typical() else [])]
        # The layers with an empty cache, for each batch; and under None, those with a full one.
        choices: dict[int | None, list[int]] = {each.batch: self._lengths for each in scalable}
        choices[None] = deep_lengths
        chosen = {part: lengths[-1] for part, lengths in choices.items()}

        def recipes(layers: Mapping[int | None, int]) -> Recipes:
            empty = {each: self._empty(each, layers[each.batch]) for each in scalable}
            return direct | self._with_depth(empty, layers[None])

        for number, (part, lengths) in enumerate(choices.items()):
            # Generating gains the most from more layers, so it comes first and may take all.
            spent_s = self.cost_s(recipes(chosen))
            allowed_s = spent_s + (budget_s - spent_s) / (2 if number else 1)
            fitting = (
                n for n in lengths if self._is_affordable(recipes(chosen | {part: n}), allowed_s)
            )
            chosen[part] = next(fitting, chosen[part])
        return recipes(chosen)

    def cost_s(self, recipes: Recipes) -> float:
        tests = {test: scenario for scenario, recipe in recipes.items() for test in recipe.tests}
        round_s = sum(self.test_s(test) for test in tests)
        return self._rounds * round_s + self._new_bytes(recipes) * self._bench.writing_s_per_byte

    def test_s(self, test: BenchTest) -> float:
        return self._paces[test.cut.whole, test.llama, test.placement].test_s(test)

    def _direct(self, scenario: Scenario) -> Recipe:
        test = self._test(scenario, self._layers.count, is_deep=True)
        full, empty = (Ingredient(test, scenario.batch, depth, 1) for depth in (test.depths[0], 0))
        return Recipe([full], [empty])

    def _empty(self, scenario: Scenario, layers: int) -> Recipe:
        long = self._test(scenario, layers, is_deep=False)
        ingredients = [Ingredient(long, long.batch, 0, 1)]
        if layers < self._layers.count:
            short = self._test(scenario, self._first, is_deep=False)
            factor = (self._layers.count - self._first) / (layers - self._first)
            ingredients = [
                Ingredient(short, short.batch, 0, 1 - factor),
                Ingredient(long, long.batch, 0, factor),
            ]
        return Recipe(ingredients, ingredients)

    def _with_depth(self, empty: Recipes, layers: int) -> Recipes:
        """Add attention's time. It does not depend on the weights, so the first mix serves all."""
        whole, own = self._cache_bytes(self._layers.count), self._cache_bytes(layers)
        is_resolved = whole and own and own >= 16 << 20  # since llama.cpp rounds to MiB
        factor = whole / own if whole and own and is_resolved else self._layers.count / layers
        recipes, deep = dict(empty), [each for each in empty if each.context > each.batch]
        tests: dict[tuple[object, int], BenchTest] = {}
        for each in deep:
            tests.setdefault((_cache_key(each), each.batch), self._test(each, layers, is_deep=True))
        wanted_depths = {key: test.depths[0] for key, test in tests.items()}
        # A short prompt's cache is nearly as full as generating needs, so one filling serves both.
        for (place, batch), test in [*tests.items()]:
            token = tests.get((place, 1))
            if token and token.batch == 1 and 1 < batch <= test.depths[0] * _SHORT_PROMPT:
                tests[place, batch] = tests[place, 1] = replace(test, also_generated=token.tokens)
        for each in deep:
            test = tests[key := (_cache_key(each), each.batch)]
            scale = factor * wanted_depths[key] / test.depths[0]
            added = [
                Ingredient(test, each.batch, test.depths[0], scale),
                Ingredient(test, each.batch, 0, -scale),
            ]
            recipes[each] = replace(empty[each], total=[*empty[each].total, *added])
        return recipes

    def _test(self, scenario: Scenario, layers: int, is_deep: bool) -> BenchTest:
        cut, batch = self._cut_of(scenario, layers), scenario.batch
        batch_s = self._paces[_pace_key(scenario)].batch_s(cut, batch, 0)
        tokens = batch
        if batch == 1:  # few, so that the context hardly grows meanwhile
            most = min(_MOST_TOKENS, max(1, scenario.context // 8))
            tokens = min(most, max(2, round(_SAMPLE_S / batch_s)))
        affordable = round(_SAMPLING_S / (batch_s * tokens / batch))
        repetitions = self._samples or min(max(affordable, 1), _MOST_REPETITIONS)
        depth = scenario.context - tokens if is_deep else 0
        depths = (depth, 0) if depth else (0,)  # in this order, no filling lies between the two
        return BenchTest(
            cut, scenario.llama, scenario.placement, batch, tokens, depths, repetitions
        )

    def _is_affordable(self, recipes: Recipes, budget_s: float) -> bool:
        cuts = ((scenario, test.cut) for scenario, each in recipes.items() for test in each.tests)
        return (
            all(self._fits(scenario, cut) for scenario, cut in cuts)
            and self._new_bytes(recipes) <= self._bench.scratch.free_bytes
            and self.cost_s(recipes) <= budget_s
        )

    def _new_bytes(self, recipes: Mapping[Scenario, Recipe]) -> int:
        cuts = {test.cut for recipe in recipes.values() for test in recipe.tests}
        return sum(map(self._bench.bytes_to_write, cuts))

    def _fits(self, scenario: Scenario, cut: Cut) -> bool:
        weights = cut.header.weight_bytes / scenario.header.weight_bytes
        layers = cut.layers / self._layers.count if cut.layers else 1
        return all(
            weights * each.weight_bytes + layers * each.kv_bytes + each.compute_bytes
            <= (each.free_bytes or 0)
            for each in scenario.memory
        )

    @property
    def _first(self) -> int:
        return self._ladder.first if self._ladder else 0

    @functools.cached_property
    def _lengths(self) -> list[int]:
        """List the layer counts to try: the whole model's, then ever fewer that llama.cpp takes."""
        whole = self._layers.count
        if self._ladder is None:
            return [whole]
        *longer, shortest = (self._first + periods * self._ladder.period for periods in _PERIODS)
        return [whole, *(layers for layers in longer if layers <= 0.6 * whole), shortest]

    def _first_is_typical(self) -> bool:
        whole, first = self._cache_bytes(self._layers.count), self._cache_bytes(self._first)
        return bool(whole and first and is_alike(first / self._first, whole / self._layers.count))

    def _cut_of(self, scenario: Scenario, layers: int) -> Cut:
        return self._cut(scenario.header, layers, self._first)

    def _ask_cache_bytes(self, layers: int) -> int | None:
        scenario = self._scenarios[0]
        on_host = replace(scenario.placement, device="none", kv_dtype="f16", split=())
        with closing(self._bench.scratch.sparse(self._layers.shortened(layers))) as file:
            try:
                return sum(m.kv_bytes for m in scenario.llama.memory(file, on_host, _LONG_CONTEXT))
            except LlamaError:
                return None


def _cache_key(scenario: Scenario) -> object:
    return scenario.llama, scenario.placement, scenario.context


def _pace_key(scenario: Scenario) -> object:
    return scenario.header, scenario.llama, scenario.placement
