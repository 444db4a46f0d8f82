"""Our published ratios are against the fastest of torch's stock forms."""

import time
from contextlib import closing
from dataclasses import replace

import pytest

from ggbench import ops
from ggbench.backends.racing import fastest
from ggbench.backends.registry import BACKENDS
from ggbench.ops.definitions.copying import Cont
from tests.helpers import job_of


@pytest.mark.parametrize("costs", [(1, 2, 3), (3, 1, 2), (3, 2, 1)])
def test_the_form_whose_work_ends_soonest_wins(costs, monkeypatch):
    now, queued = [0.0], []

    def synchronize():
        now[0] += queued.pop()

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    forms = [lambda cost=cost: queued.append(cost / 1000) for cost in costs]
    assert fastest(forms, synchronize) == costs.index(1)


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
