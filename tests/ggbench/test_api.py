import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ggbench import compare, compute, load, measure, ops
from ggbench.process import Worker
from tests.runs import case, save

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
    assert (done.stdout, "Traceback" in done.stderr) == ("ok\n", False)


def add(dtype):
    return ops.add(ops.tensor(dtype, (1024,)), ops.tensor(dtype, (1024,)))


def test_measure_does_what_the_command_line_does(cli):
    Path("mine.py").write_text("def kernel(out, a, b): out[...] = a + b")
    run = measure(
        graphs=[add("f32"), add("f16")],
        backend="cpu",
        device=["cpu"],
        threads=[1, 2],
        kernel_file={"mine": Path("mine.py")},
        fill=[1.5, 2.5],
        baseline={"dtype": "half"},
        ceiling=True,
        head=1,
        rounds=1,
        samples=1,
    )
    line = "add --size 1K --dtype f32,f16 --backend cpu --device cpu --threads 1,2 --dry-run --json"
    planned = cli(f"{line} --kernel-file mine=mine.py").json["cases"]
    fields = ("op", "dtype", "shape", "params", "build", "threads")
    assert [[getattr(c, f) for f in fields] for c in run.cases] == [
        [c[f] for f in fields] for c in planned
    ]
    assert all(case.head == [4] and case.ceiling_share for case in run.cases)
    assert (4, 0) in [(c.baseline, c.case) for c in run.comparisons]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"threads": 0}, ValueError, "from 1 to"),
        ({"threads": 1.5}, ValueError, "whole numbers"),
        ({"backend": []}, ValueError, "empty list"),
        ({"rounds": [1, 2]}, ValueError, "one value"),
        ({"graphs": [add("f16")]}, ValueError, "one graph's outputs"),
        ({"baseline": {"dtype": "f16"}}, ValueError, "no case has dtype=f16"),
        ({"dtype": "f16"}, TypeError, "'dtype'"),
    ],
)
def test_measure_refuses_bad_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        measure(add("f32"), **arguments)


def test_saved_runs_load_compare_and_print_as_their_tables(cli):
    old = save(case(0.2), label="old")
    save(case(0.1, dtype="f16"))
    assert (load("old").id, load(Path("results", f"{old.id}.json")).label) == (old.id, "old")
    assert cli("show").out.startswith(f"{load()}\n")
    assert "| f16 | cpu |" in load()._repr_markdown_()
    compared = compare(load("old"), "latest", drift="0%")
    assert (compared.comparisons[0].time_ratio, len(compared.cases)) == (pytest.approx(0.5), 2)
    assert f"{compare()}\n" == cli("compare").out
    assert compare(baseline={"dtype": "f16"}).comparisons[0].baseline == 1
    assert pickle.loads(pickle.dumps(load())) == load()


def test_rows_are_the_csvs_with_plain_values(cli):
    save(case(0.1), label="=1")
    (row,) = load().rows()
    assert ",".join(row) == cli("export").out.splitlines()[0]
    assert (row["median_s"], row["label"], row["inplace"], row["vram_peak_bytes"]) == (
        0.1,
        "=1",
        False,
        None,
    )


def test_any_iterable_is_a_list():
    run = measure(add("f32"), {"numpy": 0}.keys(), threads=np.array([1, 2]), rounds=1, samples=1)
    assert [case.backend for case in run.cases] == ["numpy"] * 2


def test_tensors_take_operators_and_numbers():
    a, b = ops.tensor("f32", (8, 2)), ops.tensor("f32", (8,))
    x, y = np.arange(1, 17, dtype=np.float32).reshape(2, 8), np.full(8, 4, np.float32)
    out = (1 - a * b) / 2 + 8 / b + -a - np.float32(0.5)
    expected = (1 - x * y) / 2 + 8 / y + -x - 0.5
    np.testing.assert_array_equal(compute(out, {a: x, b: y}, "cpu")[0, 0], expected)
    with pytest.raises(TypeError):
        a + "1"
    with pytest.raises(ValueError, match="finite"):
        a * float("nan")
    with pytest.raises(ValueError, match="infinite in f16"):
        ops.tensor("f16", (8,)) / 1e5


def test_named_graphs_give_each_kernel_its_share():
    a = ops.tensor("f32", (256, 64))
    graphs = {"gate": ops.silu(a * 2 + a)}
    run = measure(graphs=graphs, backend="cpu", fusion=[True, False], breakdown=True, rounds=1)
    fused, unfused = run.cases
    assert [(each.name, each.share) for each in fused.breakdown] == [("mul+add+silu", 1)]
    assert [each.name for each in unfused.breakdown] == ["mul", "add", "silu"]
    assert sum(each.share for each in unfused.breakdown) == pytest.approx(1)
    assert repr(run).startswith("gate of")
    assert "Kernels of unfused: mul " in repr(run)


def test_compute_starts_no_process(monkeypatch):
    monkeypatch.setattr(Worker, "__init__", lambda *_, **__: pytest.fail("a worker started"))
    a = ops.tensor("f32", (4,))
    assert compute(-a, {a: np.ones(4)}, "numpy").sum() == -4
