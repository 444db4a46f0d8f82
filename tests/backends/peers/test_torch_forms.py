"""Our published ratios are against the fastest of torch's stock forms."""

import platform
import statistics
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ggbench import compute, ops
from ggbench.backends.registry import BACKENDS
from ggbench.ops.definitions.copying import Cont
from ggbench.ops.definitions.embedding import TimestepEmbedding
from ggbench.ops.graph import Graph
from ggbench.ops.planner import plan_memory
from ggbench.worker.trial import run_trial
from tests.helpers import QUICK, job_of, needs
from tests.standin.toolchain import needs_compiler


@pytest.mark.parametrize("quick", [0, 1])
def test_torch_runs_its_fastest_form_once_tuned(quick, monkeypatch):
    pytest.importorskip("torch")
    backend, now, calls = BACKENDS["torch"].load(), [0.0], []
    stock = backend.lowerings[Cont]

    def form(number):
        calls.append(number)
        now[0] += 0.001 if number == quick else 0.01

    def build(array, node):
        return [lambda n=n: form(n) for n, _ in enumerate(stock.build(array, node))]

    monkeypatch.setitem(backend.lowerings, Cont, replace(stock, build=build))
    job = job_of(ops.cont(ops.transpose(ops.tensor("f32", (8, 4)))))
    with closing(backend.prepare(job.plan, job.device, 1)) as program:
        program.allocate()
        monkeypatch.setattr(time, "perf_counter", lambda: now[0])
        program.tune()
        calls.clear()
        program.run()
    assert calls == [quick]


@needs("torch")
@needs_compiler
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_compiled_pool_copies_its_input_in_each_call_and_ignores_the_padding(mode):
    x = ops.tensor("f16", (8, 50))
    out, backend = ops.pool_1d(x, mode, 3, 1, 1), BACKENDS["torch-compile"].load()
    with closing(backend.prepare(plan_memory(Graph.of(out)), backend.devices()[0], 1)) as program:
        program.allocate()
        for value in (-2, 5):
            program.fill(x, np.float16([value]))
            program.run()
            assert (program.read(out, 0, out.elements) == value).all()


@needs("torch")
@pytest.mark.parametrize("form", [0, 1])
def test_each_form_of_the_embedding_is_right(form, monkeypatch):
    backend = BACKENDS["torch"].load()
    stock = backend.lowerings[TimestepEmbedding]
    only_one = replace(stock, build=lambda array, node: [stock.build(array, node)[form]])
    monkeypatch.setitem(backend.lowerings, TimestepEmbedding, only_one)
    t, timesteps = ops.tensor("f32", [3]), np.float32([0, 1.5, 9])
    found = compute(ops.timestep_embedding(t, 5, 100), {t: timesteps}, "torch")
    angles = np.outer(timesteps, [1, 0.1])
    expected = np.hstack([np.cos(angles), np.sin(angles), np.zeros((3, 1))])
    np.testing.assert_allclose(found.reshape(3, 5), expected, atol=2e-6)


@needs("torch")
@pytest.mark.parametrize("inplace", ["", "--inplace"])
def test_torch_may_repeat_a_short_row_that_is_broadcast(inplace, cli):
    run = cli(f"sub,div --shape 3x32x21 --b-shape 3 --backend torch {inplace} {QUICK} --json").json
    assert [case["status"] for case in run["cases"]] == ["ok", "ok"]


@needs("torch")
def test_the_repeated_row_follows_its_operand(monkeypatch):
    monkeypatch.setattr("ggbench.backends.peers.torch_peer.fastest", lambda *_: 1)
    x, row = ops.tensor("f32", (3, 10, 7)), ops.tensor("f16", [3])
    out, backend = ops.sub(x, row), BACKENDS["torch"].load()
    values = np.arange(x.elements, dtype=np.float32)
    with closing(backend.prepare(plan_memory(Graph.of(out)), backend.devices()[0], 1)) as program:
        program.allocate()
        program.tune()
        program.write(x, 0, values)
        for own in np.float16([[1, 2, 4], [-3, 0, 9]]):
            program.write(row, 0, own)
            program.run()
            assert (program.read(out, 0, out.elements) == values - np.tile(own, 70)).all()


@needs("torch")
@needs_compiler
def test_compiled_short_rows_are_right_when_they_are_joined(monkeypatch):
    monkeypatch.setattr("ggbench.backends.peers.torch_peer.fastest", lambda forms, _: 1)
    a, row, column = (ops.tensor("f32", shape) for shape in ((3, 10, 700), (3, 2), (1, 10, 700)))
    out, backend = (a - ops.neg(row)) * column, BACKENDS["torch-compile"].load()
    values = {each: np.arange(each.elements, dtype=np.float32) % 97 for each in (a, row, column)}
    with closing(backend.prepare(plan_memory(Graph.of(out)), backend.devices()[0], 1)) as program:
        program.allocate()
        program.tune()
        for tensor, flat in values.items():
            program.write(tensor, 0, flat)
        program.run()
        expected = (values[a] + np.tile(values[row], 3500)) * np.repeat(values[column], 3)
        assert (program.read(out, 0, out.elements) == expected).all()


@needs("torch")
@needs_compiler
def test_the_compilers_rival_forms_of_rope_and_pools_are_right(monkeypatch):
    monkeypatch.setattr("ggbench.backends.peers.torch_peer.TorchSteps._chosen", [1])
    x = ops.tensor("f16", (12, 7, 5))
    outputs = [ops.rope(x, ops.tensor("i32", [5]), 8, mode) for mode in ("normal", "neox")]
    outputs += [ops.pool_2d(x, mode, 3, 2, 2, 1, 1, 1) for mode in ("avg", "max")]
    outputs += [ops.pool_1d(x, mode, 4, 2, 2) for mode in ("avg", "max")]
    job = job_of(outputs, threads=1, fuses=False)
    assert run_trial(BACKENDS["torch-compile"].load(), job, "ordinary", 0) <= 1


@needs("torch")
@needs_compiler
def test_a_compiled_result_may_overwrite_an_input_of_another_dtype():
    out = ops.cont(ops.cast(ops.tensor("bf16", (3, 64)) * 0.5, "f16"))
    job = job_of(out, fuses=False, inplace=True)
    assert run_trial(BACKENDS["torch-compile"].load(), job, "ordinary", 0) <= 1


_COUNTS_FRESH_PAGES = """
import resource, torch

def kernel(out, a, b):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    temporaries = [torch.ones(1 << 18) for _ in range(80)]
    del temporaries
    with open("pages.txt", "a") as counts:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, file=counts)
    torch.add(a, b, out=out)
"""


@needs("torch")
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is a setting of glibc")
def test_torchs_temporaries_need_no_fresh_pages_and_still_count_in_the_peak(cli):
    Path("mine.py").write_text(_COUNTS_FRESH_PAGES)
    run = cli(f"add --size 1K --backend torch --kernel-file mine=mine.py {QUICK} --json").json
    first, *later = map(int, Path("pages.txt").read_text().split())
    assert statistics.median(later) < first / 10
    assert 75 << 20 < run["cases"][-1]["host_peak_bytes"] < 160 << 20


@needs("torch")
def test_torchs_heap_does_not_grow_from_call_to_call(cli):
    line = "add --dtype f16:f32 --size 2M --backend torch --rounds 1 --samples 15 --json"
    (case,) = cli(line).json["cases"]
    assert case["host_peak_bytes"] < 4 * case["planned_bytes"]
