"""One run of llama-bench, and the stand-ins that it runs on."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ggbench.listener import Listener
from ggbench.model.header import Header
from ggbench.model.llama_cpp import LlamaCpp, LlamaError, Placement
from ggbench.model.shortening import Layers
from ggbench.model.sources import Model
from ggbench.model.stand_in import ModelFile, Scratch
from ggbench.model.turns import TurnTaker
from ggbench.units import format_bytes


@dataclass(frozen=True)
class Cut:
    """A model under one mix, perhaps with fewer layers."""

    whole: Header
    layers: int
    first: int = 0  # the layers of the shortest stand-in

    @cached_property
    def header(self) -> Header:
        return Layers(self.whole).shortened(self.layers, self.first)


@dataclass(frozen=True)
class BenchTest:
    cut: Cut
    llama: LlamaCpp
    placement: Placement
    batch: int
    tokens: int  # in one repetition: a prompt's, or so many generated ones
    depths: tuple[int, ...]
    repetitions: int
    also_generated: int = 0  # tokens after a prompt's test, which then share its filled cache


class BenchResult(NamedTuple):
    samples_s: dict[tuple[int, int], list[float]]  # of one batch, by its size and the depth
    versions: dict[str, str]


class Bench:
    def __init__(self, model: Model, scratch: Scratch, listener: Listener) -> None:
        self._model, self.scratch, self._listener = model, scratch, listener
        self._files: dict[Cut, ModelFile] = {}
        self._written_bytes, self._writing_s = 0, 0.0

    @property
    def writing_s_per_byte(self) -> float:
        return self._writing_s / self._written_bytes if self._written_bytes else 1e-9

    def bytes_to_write(self, cut: Cut) -> int:
        return 0 if cut in self._files or self._is_users(cut) else cut.header.weight_bytes

    def file(self, cut: Cut) -> ModelFile:
        if cut in self._files:
            return self._files[cut]
        if self._model.whole_file and self._is_users(cut):
            self._files[cut] = ModelFile.of_user(self._model.whole_file)
            return self._files[cut]
        activity, start = (
            f"writing a stand-in of {format_bytes(cut.header.weight_bytes)}",
            time.monotonic(),
        )
        self._files[cut] = self.scratch.filled(
            cut.header, lambda share: self._listener.progress(share, activity)
        )
        self._written_bytes += cut.header.weight_bytes
        self._writing_s += time.monotonic() - start
        return self._files[cut]

    def run(self, test: BenchTest, turns: TurnTaker | None = None) -> BenchResult:
        prompt, generated = (
            (0, test.tokens) if test.batch == 1 else (test.tokens, test.also_generated)
        )
        arguments = ["-p", str(prompt), "-n", str(generated)]
        try:
            records = test.llama.bench(
                self.file(test.cut), test.placement, arguments, test.depths, test.repetitions, turns
            )
        except LlamaError as error:
            raise LlamaError(f"{error} {self._advice(test)}") from None
        samples_s = {
            (record["n_prompt"] or 1, record["n_depth"]): [
                elapsed_ns / 1e9 / (record["n_gen"] or 1) for elapsed_ns in record["samples_ns"]
            ]
            for record in records
        }
        if len(samples_s) < len(test.depths) * (bool(prompt) + bool(generated)):
            raise LlamaError("llama-bench printed no times. Use a newer llama.cpp.")
        build = f"{records[0]['build_number']} ({records[0]['build_commit']})"
        return BenchResult(samples_s, {"llama.cpp": build, "backends": records[0]["backends"]})

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _advice(self, test: BenchTest) -> str:
        trained = self._model.header.number(".context_length")
        if 0 < trained < max(test.depths) + test.tokens:
            return f"Lower --context to the model's own, {trained}."
        if test.cut.header is not test.cut.whole:
            return f"That was with only {test.cut.layers} layers. Raise --max-time."
        return "Try another llama.cpp, or other options."

    def _is_users(self, cut: Cut) -> bool:
        return bool(self._model.whole_file) and cut.header is self._model.header
