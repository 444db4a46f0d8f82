import importlib.util
import json
import shlex
import sys
from dataclasses import astuple, dataclass, replace
from itertools import cycle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

from ggbench import ops
from ggbench.backends.blocks import FORMATS
from ggbench.backends.cpu.backend import LOWERINGS as CPU_LOWERINGS
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.cuda.kernels import LOWERINGS as CUDA_LOWERINGS
from ggbench.backends.host import host_device
from ggbench.backends.registry import Entry
from ggbench.cases.case import Case
from ggbench.cli.main import main
from ggbench.ops.catalog import CHECKED, trials
from ggbench.ops.declaration import OPS, has_special_values
from ggbench.ops.dtypes import FLOATS, DType, bits
from ggbench.ops.graph import Graph
from ggbench.ops.work import Work
from ggbench.planning.job import Job
from ggbench.worker import trial as worker_trial
from ggbench.worker.trial import run_trial
from ggbench.worker.verify import WrongResultError

DTYPES = ["f32", "f16", "bf16"]
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
QUICK = "--rounds 1 --samples 2 --warmup 1"
ROOT = Path(__file__).parents[1]
BASELINE_TARGET = Target(Target.host().triple, "x86-64" if Target.host().is_x86 else "generic")
# With caches this small, small tensors take the paths of large ones.
TINY_CACHES = Tuning(threads=3, first_level_bytes=1, last_level_bytes=1)


class WideTarget(Target):
    """Gets the kernels of AVX-512, whose vectors the compiler splits for this processor."""

    def has(self, feature):
        return feature == "avx512f" or super().has(feature)


WIDE_TARGET = WideTarget(*astuple(Target.host()))


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def ops_of(backend):
    """Those that one of our own backends has kernels for."""
    lowerings = {"cpu": CPU_LOWERINGS, "cuda": CUDA_LOWERINGS}[backend]
    return [op for op in CHECKED if op not in OPS or issubclass(OPS[op], tuple(lowerings))]


def job_of(outputs, device=None, threads=2, fuses=True, **settings):
    entry = Entry("in a test", "", fuses=fuses)
    case = Case.of(Work.of(Graph.of(outputs)), entry, **settings)
    return Job(case, entry, device or host_device(), threads)


def chosen_trials(op, seed=0, small_only=False, compiles=True):
    """Compiling every case takes minutes, so each generator gets the sweeps for one op and dtype.

    Where only the small cases are compiled, the dtypes take turns at them, and sweeps are thinned.
    For peers they take turns at the sweeps and the pools, whose reference is slow.
    """
    swept = {("add", "f16"), ("cont", "f16"), ("pool1d", "f32"), ("timestep-embedding", "f32")}
    swept |= {("soft-max", "f16"), ("mul-mat", "f16")}
    found = [trial for trial in trials(seed, [op], FLOATS) if trial.is_small or not small_only]
    if compiles and op in ("mul-mat", "flash-attn"):
        in_turn = (t for t in found if t.systematic or t.dtype is FLOATS[(t.number + seed) % 3])
        found = [trial for trial in (found if small_only else in_turn) if is_bound_by_memory(trial)]
    if not compiles:
        has_floats = {*FLOATS} <= {trial.dtype for trial in found}
        slow = (t for t in found if t.systematic or op.startswith("pool"))
        shared = {t.number for t in slow if small_only and has_floats}
        whose = {number: FLOATS[(number + CHECKED.index(op)) % 3] for number in shared}
        return [trial for trial in found if whose.get(trial.number, trial.dtype) is trial.dtype]
    sweeps = [trial for trial in found if trial.systematic and (op, trial.dtype) in swept]
    others = [trial for trial in found if not trial.systematic]
    quantised = [t for t in _quantised_in_turns(op, seed) if not (small_only and t.systematic)]
    if not small_only:
        return others + sweeps + quantised
    turns = cycle(FLOATS)
    whose = {number: next(turns) for number in sorted({trial.number for trial in others})}
    dtypes = {trial.dtype for trial in others}
    others = [t for t in others if t.dtype is whose[t.number] or not {*FLOATS} <= dtypes]
    thinned = [replace(trial, outputs=trial.outputs[seed::5]) for trial in sweeps]
    return others + thinned + [trial for trial in quantised if trial.is_small]


def conform_on_another_target(backend, op, half):
    """Products and attention compile slowly, so two targets share their cases."""
    cases = chosen_trials(op, half, small_only=True)
    cases = cases[half::2] if op in ("mul-mat", "flash-attn") else cases
    return conform(backend, op, fuses=True, seed=half, small_only=True, cases=cases)


def is_bound_by_memory(trial):
    """Our kernels take only products of a few columns, and attention of a few queries."""
    axis = {"mul-mat": 1, "flash-attn": 2}.get(trial.op)
    return axis is None or all(node.shape[axis] <= 8 for node in trial.graph.nodes)


def _quantised_in_turns(op, seed):
    """Each case in one of our types. Of the sweeps, every third node."""
    dtypes = [DType.Q8_0, DType.Q4_0] if op == "flash-attn" else [*FORMATS]
    for trial in trials(seed, [op], dtypes):
        is_its_turn = trial.dtype is dtypes[(trial.number + seed) % len(dtypes)]
        if is_its_turn and is_bound_by_memory(trial):
            yield replace(trial, outputs=trial.outputs[seed::3]) if trial.systematic else trial


def conform(backend, op, fuses, seed=0, device=None, small_only=False, compiles=True, cases=()):
    """Run one op's cases of `ggbench check` in this process, and give the unsupported ones."""
    device, unsupported = device or host_device(), []
    # Repeats find stale answers. A generator's other targets keep no state, and are slow to run.
    repeats = 0 if small_only and compiles else worker_trial._REPEATS
    for trial in cases or chosen_trials(op, seed, small_only, compiles):
        if backend.unsupported(trial.graph, device):
            unsupported.append(trial)
        elif not has_special_values(trial.values) or not backend.special_values_differ(
            trial.graph, device
        ):
            job = job_of(
                trial.outputs,
                device,
                trial.threads or 2,
                fuses,
                inplace=trial.inplace,
                fusion=trial.fusion,
            )
            try:
                with mock.patch.object(worker_trial, "_REPEATS", repeats):
                    run_trial(backend, job, trial.values, seed)
            except WrongResultError as error:
                pytest.fail(f"{op} {trial.dtype} case {trial.number} ({trial.about}): {error}")
    return unsupported


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return strict_json(self.out)

    @property
    def message(self):
        """stderr without its line wrapping."""
        return " ".join(self.err.split())

    @property
    def text(self):
        return " ".join(self.out.split())


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))


def run_in_process(line, more, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["ggbench", *shlex.split(line), *map(str, more)])
    with pytest.raises(SystemExit) as stopped:
        main()
    return Result(stopped.value.code or 0, *capfd.readouterr())


def random_values(tensor, seed=0):
    values = np.random.default_rng(seed).normal(0, 3, tensor.shape[::-1])
    return tensor.dtype.encoded(values)


def every_value(dtype):
    return np.arange(65536, dtype=np.uint16).view(DType(dtype).numpy)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.size) == (expected.dtype, expected.size)
    actual, expected = actual.ravel(), expected.ravel()
    with np.errstate(invalid="ignore"):
        differ = (bits(actual) != bits(expected)) & ~(np.isnan(actual) & np.isnan(expected))
    assert not differ.any(), (np.flatnonzero(differ)[:4], actual[differ][:4], expected[differ][:4])


def plain_binary(name, a, b):
    """ggml's rule on whole NumPy arrays, sharing no code with the op layer."""
    tiled = np.tile(b, [whole // part for whole, part in zip(a.shape, b.shape, strict=True)])
    with np.errstate(all="ignore"):
        return BINARY[name](a.astype(np.float32), tiled.astype(np.float32)).astype(a.dtype)


def plain_permute(array, axes):
    return np.moveaxis(array, [3, 2, 1, 0], [3 - axis for axis in axes])


@st.composite
def operands(draw, shape, seed):
    """A tensor of `shape`, perhaps a view; with its storage's values and its own."""
    axes = draw(st.just((0, 1, 2, 3)) | st.permutations(range(4)))
    storage = ops.tensor(draw(st.sampled_from(DTYPES)), [shape[axis] for axis in axes])
    values = random_values(storage, seed)
    return ops.permute(storage, axes), {storage: values}, plain_permute(values, axes)


@st.composite
def binary_problems(draw):
    """An output, its inputs' values and the right result."""
    first = draw(st.sampled_from([1, 2, 3, 6, 8, 12, 31, 32, 33, 64, 100, 600]))
    shape = [first, *(draw(st.sampled_from([1, 1, 2, 3, 4, 6, 35])) for _ in range(2))]
    shape.append(draw(st.integers(1, 3)))
    tile = [draw(st.sampled_from([n, *(d for d in range(1, n) if n % d == 0)])) for n in shape]
    a, a_input, a_values = draw(operands(shape, 1))
    b, b_input, b_values = draw(operands(tile, 2))
    name = draw(st.sampled_from(list(BINARY)))
    return getattr(ops, name)(a, b), a_input | b_input, plain_binary(name, a_values, b_values)
