"""Races a whole model on two builds of llama.cpp, through `ggbench model`."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ggbench.cases.options import GGML_LIB
from ggbench.listener import Listener
from ggbench.model.llama_cpp import BENCH, FIT, QUANTIZE
from ggbench.model.measuring import ModelMeasurement
from ggbench.model.options import PROMPT_ON_A_CARD
from ggbench.model.question import ModelQuestion
from ggbench.model.sources import Model, find_model
from ggbench.ops.options import Given
from ggbench.planning.job import Job
from ggbench.records.run import Run
from ggbench.records.store import Saving

PROGRAMS = BENCH, QUANTIZE, FIT
# A gate needs many rounds, so each must be short.
_PROMPT_ON_A_PROCESSOR = 64


@dataclass(frozen=True)
class ModelChoice:
    """What --model and --context ask for."""

    text: str
    context: int | None
    scratch: Path
    found: Model

    @classmethod
    def find(cls, text: str, context: int | None, scratch: Path) -> "ModelChoice":
        return cls(text, context, scratch, find_model(text))

    @property
    def architecture(self) -> str:
        return self.found.header.architecture

    def protect(self, written: Path | None) -> None:
        self.found.protect(written)

    def measurement(
        self,
        builds: dict[str, Path],
        target: Job,
        given: Given,
        threshold: float,
        listener: Listener,
        saving: Saving,
    ) -> ModelMeasurement:
        prompt = PROMPT_ON_A_CARD if target.on.is_card else _PROMPT_ON_A_PROCESSOR
        options = {name: given.get(name) for name in ("dtype", "threads", "seed", "max_time")}
        options |= {GGML_LIB.name: builds, "device": target.on.id}
        options["context"] = context = self.context or prompt
        options["batch"] = sorted({1, min(prompt, context)})
        question = ModelQuestion(self.text, options, self.scratch, "")
        return question.measurement(False, listener, saving, threshold)


def with_names(run: Run) -> Run:
    """Name each case for a reader of the review."""
    cases = []
    for case, estimate in zip(run.cases, run.estimates, strict=True):
        work = "generating" if estimate.batch == 1 else f"prompt of {estimate.batch}"
        cases.append(replace(case, name=f"{case.params['name']} {work}"))
    return replace(run, cases=cases)
