import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ggbench import compute, measure, ops

A, B = ops.tensor("f16", (4, 2)), ops.tensor("f16", (4,))


def test_results_have_four_axes_and_inputs_may_be_any_real_arrays():
    strided = np.arange(8.0).reshape(4, 2).T
    result = compute(ops.add(A, B), {A: strided, B: [10, 20, 30, 40]}, backend="cpu")
    assert (result.shape, result.dtype) == ((1, 1, 2, 4), np.float16)
    assert result[0, 0].tolist() == [[10, 22, 34, 46], [11, 23, 35, 47]]


def test_a_view_of_an_input_is_an_output_too():
    values = np.arange(8).reshape(2, 4)
    assert (compute(ops.transpose(A), {A: values}, "cpu")[0, 0] == values.T).all()


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({A: np.ones((2, 4))}, "no values"),
        ({A: np.ones((4, 2)), B: np.ones(4)}, "axes reversed"),
        ({A: np.ones((2, 4), complex), B: np.ones(4)}, "real numbers"),
    ],
)
def test_bad_inputs_are_refused(inputs, cause):
    with pytest.raises(ValueError, match=cause):
        compute(ops.add(A, B), inputs, "cpu")


def test_measure_takes_whole_graphs_and_saves_only_when_asked():
    total = ops.add(A, B)
    run = measure([total, ops.mul(total, B)], ["cpu", "numpy"], rounds=2, samples=2)
    assert [(case.op, case.status) for case in run.cases] == [("graph", "ok")] * 2
    assert run.comparisons[0].verdict is not None
    assert not Path("results").exists()
    saved = measure(total, "numpy", rounds=1, samples=1, results_dir="kept")
    assert Path("kept", f"{saved.id}.json").exists()


def test_measure_refuses_a_graph_without_work():
    with pytest.raises(ValueError, match="only inputs and views"):
        measure(ops.transpose(A))


def test_measure_needs_no_main_guard():
    Path("script.py").write_text(
        "from ggbench import measure, ops\n"
        "a = ops.tensor('f16', (64,))\n"
        "print(measure(ops.add(a, a), backend='cpu', rounds=1, samples=1).cases[0].status)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("ok\n", "")
