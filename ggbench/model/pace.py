"""Guesses how long a test will take, from a short pilot. No guess reaches a result."""

import statistics
import time
from dataclasses import dataclass

from ggbench.model.bench import Bench, BenchTest, Cut
from ggbench.model.header import layer_of
from ggbench.model.scenarios import Scenario, matrix_reads

_PILOT_PROMPT, _PILOT_TOKENS = 48, 2
_SPARED_LAYERS = 0.75  # only a prompt's last token goes through most of the last layer


@dataclass(frozen=True)
class Pace:
    token_s_per_byte: float
    prompt_s_per_token_and_layer: float
    loading_s_per_byte: float

    @classmethod
    def of(cls, scenario: Scenario, cut: Cut, bench: Bench) -> "Pace":
        def median_s(batch: int, tokens: int) -> float:
            test = BenchTest(cut, scenario.llama, scenario.placement, batch, tokens, (0,), 1)
            return statistics.median(bench.run(test).samples_s[batch, 0])

        bench.file(cut)
        start = time.monotonic()
        token_s = median_s(1, _PILOT_TOKENS)
        loading_s = time.monotonic() - start - (_PILOT_TOKENS + 1) * token_s
        tokens = min(_PILOT_PROMPT, max(2, scenario.context))
        prompt_s = median_s(tokens, tokens)
        layers_s = max(prompt_s - token_s, prompt_s / 3)
        return cls(
            token_s / _read_bytes(cut),
            layers_s / tokens / (max(1, cut.layers) - _SPARED_LAYERS),
            max(0, loading_s) / cut.header.weight_bytes,
        )

    def batch_s(self, cut: Cut, batch: int, depth: int) -> float:
        token_s = self.token_s_per_byte * _read_bytes(cut)
        # Attention does about this much arithmetic for each token in the cache, and less well.
        attention = (
            4 * cut.whole.number(".embedding_length") * (depth + batch / 2) / _layer_weights(cut)
        )
        layers = cut.layers * attention + (max(1, cut.layers) - _SPARED_LAYERS) * (batch > 1)
        return token_s + batch * layers * self.prompt_s_per_token_and_layer * (
            1 if batch > 1 else 4
        )

    def test_s(self, test: BenchTest) -> float:
        total_s = self.loading_s_per_byte * test.cut.header.weight_bytes
        for depth in test.depths:
            total_s += self.batch_s(test.cut, depth, 0) if depth else 0  # filling the cache
            total_s += self.batch_s(test.cut, test.batch, 0)  # warming up
            batches = test.repetitions * test.tokens // test.batch
            total_s += batches * self.batch_s(test.cut, test.batch, depth)
            total_s += test.repetitions * test.also_generated * self.batch_s(test.cut, 1, depth)
        return total_s


def _read_bytes(cut: Cut) -> int:
    return max(1, sum(count * size for count, size in matrix_reads(cut.header).values()))


def _layer_weights(cut: Cut) -> float:
    """The mean number of weights that a token meets in one layer."""
    tensors, total = cut.header.tensors, 0
    for name, (count, size_bytes) in matrix_reads(cut.header).items():
        if layer_of(name)[0] is not None:
            total += count * size_bytes * tensors[name].elements // tensors[name].size_bytes
    return max(1, total / max(1, cut.layers))
