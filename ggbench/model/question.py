"""From what was asked to a measurement. All that can be refused is refused first."""

from pathlib import Path

from ggbench.backends import registry
from ggbench.cases.options import SEED
from ggbench.cases.request import read_label
from ggbench.listener import Listener
from ggbench.model import options
from ggbench.model.bench import Bench
from ggbench.model.llama_cpp import NoLlamaError
from ggbench.model.measuring import ModelMeasurement
from ggbench.model.own_ops import matrices
from ggbench.model.recording import ModelRecording, own_sizes
from ggbench.model.scenarios import find_builds, read_mixes, read_scenarios
from ggbench.model.sources import find_model
from ggbench.model.stand_in import Scratch
from ggbench.ops.errors import InputError
from ggbench.ops.options import Given
from ggbench.records.run import Method, Run
from ggbench.records.store import Saving


class ModelQuestion:
    def __init__(self, name: str, given: Given, scratch: Path, command: str) -> None:
        self._given, self._command = given, command
        self._label, self._rounds = read_label(given), options.ROUNDS.value(given)
        self._samples = options.SAMPLES.value(given)
        self._method = Method(
            samples=1,  # each round gives one figure
            seed=SEED.value(given) or 0,
            timeout_s=options.TIMEOUT.value(given),
            max_time_s=options.MAX_TIME.value(given) or options.USUAL_TIME_S,
        )
        self._model = find_model(name)
        self._scratch = Scratch(scratch, self._method.seed)

    def protect(self, *written: Path | None) -> None:
        self._model.protect(*written)

    def sizes(self, listener: Listener) -> Run:
        try:
            return self._recording().so_far()
        except NoLlamaError as error:
            if read_mixes(self._model, self._given) != [options.OWN_TYPES]:
                raise
            listener.note(f"Only the file's own size is known: {error}")
            return own_sizes(self._model, self._command)

    def measurement(
        self, races_matrices: bool, listener: Listener, saving: Saving, slower: float | None = None
    ) -> ModelMeasurement:
        named = (registry.find_backend(each) for each in options.PEERS.values(self._given))
        peers = [entry.name for entry in named if entry and entry.name != "ggml"]
        if peers and not races_matrices:
            raise InputError(
                f"llama.cpp runs the model, so {peers[0]} can only race its matrices. "
                "Add --ops, or choose where llama.cpp runs with --device."
            )
        recording = self._recording()
        if races_matrices and not any(each.batch == 1 for each in recording.scenarios):
            raise InputError("--ops races the products of one token. Add 1 to --batch.")
        if races_matrices and not all(each.llama.ggml for each in recording.scenarios):
            raise InputError("--ops needs ggml as a library. Build with -DBUILD_SHARED_LIBS=ON.")
        if races_matrices and not all(any(matrices(each.header)) for each in recording.scenarios):
            raise InputError("this model has no matrix that is large enough to race. Omit --ops.")
        return ModelMeasurement(
            recording,
            Bench(self._model, self._scratch, listener),
            self._method,
            self._rounds,
            self._samples,
            peers if races_matrices else None,
            listener,
            saving,
            slower,
        )

    def _recording(self) -> ModelRecording:
        builds = find_builds(self._given)
        scenarios = read_scenarios(self._model, builds, self._given, self._scratch)
        return ModelRecording(self._model, scenarios, self._method, self._label, self._command)
