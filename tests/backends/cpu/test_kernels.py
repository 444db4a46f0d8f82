import itertools
import re
import resource
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggbench import compute, measure, ops
from ggbench.backends.cpu import elements, row_walks
from ggbench.backends.cpu.backend import CpuProgram, generate
from ggbench.backends.cpu.code import I8, I64, POINTER
from ggbench.backends.cpu.kernel import Memory
from ggbench.backends.cpu.preferences import BY_PROCESSOR, Preferences
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.threads import pool_module
from ggbench.backends.cpu.tuning import Tuning
from ggbench.ops.fusion import fuse
from ggbench.ops.graph import Graph
from ggbench.ops.planner import plan_memory
from tests.helpers import (
    BASELINE_TARGET,
    BINARY,
    DTYPES,
    TINY_CACHES,
    WIDE_TARGET,
    assert_same_bits,
    binary_problems,
    every_value,
    plain_binary,
    random_values,
)

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target(X86, "skylake-avx512", "+avx,+avx2,+avx512f,+avx512bw,+f16c,+fma"),
    "avx2": Target(X86, "haswell", "+avx,+avx2,+f16c,+fma"),
    "plain": Target(X86, "x86-64"),
    "arm": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
HOST = Target.host()
RUNNABLE = {"host": HOST, "baseline": BASELINE_TARGET}
AWKWARD = [0.0, -0.0, 1, -1, 3, 1 / 3, 2**-24, 2**-14, 1 + 2**-10, 2**-133, 65504, 3e38]
AWKWARD += [np.inf, -np.inf, np.nan, 2**-11, 2**-8]


def run(out, inputs, target=HOST, tuning=TINY_CACHES, inplace=False):
    with closing(CpuProgram(plan_memory(Graph.of(out), inplace), target, tuning)) as program:
        program.allocate()
        for tensor, values in inputs.items():
            program.write(tensor, 0, values.ravel())
        program.run()
        return program.read(out, 0, out.elements).copy()


def assembly(out, target, tuning=TINY_CACHES):
    return target.assembly(generate(plan_memory(Graph.of(out)), target, tuning)[0])


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_all_65536_values_against_awkward_operands(dtype, target):
    for name, b_dtype in itertools.product(BINARY, [dtype, "f32"]):
        a, b = ops.tensor(dtype, (65536, len(AWKWARD))), ops.tensor(b_dtype, (1, len(AWKWARD)))
        x = np.tile(every_value(dtype), (len(AWKWARD), 1))
        y = b.dtype.encoded(np.array(AWKWARD)[:, None])
        result = run(getattr(ops, name)(a, b), {a: x, b: y}, RUNNABLE[target])
        assert_same_bits(result, plain_binary(name, x, y))


@pytest.mark.skipif(not HOST.has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: ops.gelu(a),
        ops.swiglu,
        lambda a, b: ops.silu(ops.mul(b, a)),
        lambda a, b: ops.add(ops.mul(ops.sigmoid(ops.sub(a, b)), b), a),
    ],
)
def test_a_table_changes_no_result(dtype, build, monkeypatch):
    a, b = (ops.tensor(dtype, (65536, 5)) for _ in "ab")
    values = {a: np.tile(every_value(dtype), (5, 1)), b: random_values(b, 1)}
    graph = fuse(Graph.of(build(a, b)))
    (out,), inputs = graph.nodes, {each: values[each] for each in graph.inputs}
    assert "is_filled" in assembly(out, TARGETS["avx2"])
    with_table = run(out, inputs, TARGETS["avx2"])
    monkeypatch.setattr(elements, "_FEWEST_FOR_A_TABLE", 1 << 30)
    assert_same_bits(with_table, run(out, inputs, TARGETS["avx2"]))


def test_a_bf16_tie_goes_the_same_way_in_a_fused_chain():
    """silu halves a subnormal, so every other one gives a tie."""
    a, one = ops.tensor("bf16", [65536]), ops.tensor("f32", [1])
    out, inputs = ops.mul(ops.silu(a), one), {a: every_value("bf16"), one: np.ones(1, "f4")}
    assert_same_bits(run(*fuse(Graph.of(out)).nodes, inputs), run(out, inputs))


@pytest.mark.parametrize("processor", BY_PROCESSOR)
def test_no_processors_preferences_change_a_result(processor, monkeypatch):
    x, narrow, half = map(ops.tensor, ("f32", "f32", "f16"), [(1104, 301), (531, 6), (304, 1120)])
    outs = [ops.cont(ops.transpose(each)) for each in (x, narrow, half)]
    outs += [ops.pool_2d(x, "avg", 3, 3, 2, 2, 1, 1), ops.soft_max(x), ops.gelu(half)]
    outs.append(ops.mul_mat(x, ops.tensor("f32", (1104, 2))))
    for out in outs:
        inputs = {each: random_values(each) for each in Graph.of(out).inputs}
        monkeypatch.setattr(Target, "prefers", Preferences())
        expected = run(out, inputs)
        monkeypatch.setattr(Target, "prefers", BY_PROCESSOR[processor])
        assert_same_bits(run(out, inputs), expected)


def test_threads_share_a_lone_row_and_keep_several_rows_whole():
    def units(*shape):
        graph = Graph.of(ops.soft_max(ops.tensor("f32", shape)))
        (stages,) = generate(plan_memory(graph), HOST, TINY_CACHES)[1].values()
        return [work.count for work in stages.values()]

    assert (units(32000), units(32000, 6), units(4096)) == ([3, 3, 3], [6], [1])


@given(binary_problems(), st.booleans(), st.sampled_from(list(RUNNABLE.values())))
def test_streamed_threaded_and_in_place_paths(problem, inplace, target):
    out, inputs, expected = problem
    assert_same_bits(run(out, inputs, target, inplace=inplace), expected)


@pytest.mark.parametrize(("dtype", "shape"), [("f32", [400_003]), ("f16", [131_075, 5])])
@pytest.mark.parametrize("by_lines", [False, True])
def test_both_halves_of_a_long_row_meet(dtype, shape, by_lines, monkeypatch):
    monkeypatch.setattr(Target, "prefers", Preferences(halves_by_lines=by_lines))
    a, b = ops.tensor(dtype, shape), ops.tensor(dtype, shape[:1])
    inputs = {a: random_values(a), b: random_values(b)}
    assert_same_bits(run(ops.add(a, b), inputs, HOST), inputs[a] + inputs[b])


@pytest.mark.parametrize(
    ("dtype", "shape"), [("f32", (48, 1)), ("f32", (208, 4, 5)), ("f16", (2080, 4, 5))]
)
def test_overlapped_passes_give_the_bits_of_separate_ones(dtype, shape):
    x, mask = ops.tensor(dtype, shape), ops.tensor("f16", shape[:2])
    view = ops.permute(x, (0, 2, 1, 3))
    for out in (ops.soft_max(x, mask, 0.5), ops.norm(view), ops.mul(ops.rms_norm(x), x)):
        inputs = {each: random_values(each) for each in Graph.of(out).inputs}
        assert_same_bits(run(out, inputs, HOST), compute(out, inputs, "cpu"))


@pytest.mark.parametrize(
    ("dtype", "shape"), [("f32", (101, 519)), ("f16", (2051, 7, 2)), ("bf16", (16, 5, 2, 3))]
)
def test_a_transposed_views_rows_are_summed_crosswise(dtype, shape):
    x = ops.tensor(dtype, shape)
    values = x.dtype.encoded(np.random.default_rng(0).integers(-9, 9, x.shape[::-1]))
    expected = x.dtype.encoded(values.astype("f8").sum(axis=2))
    assert_same_bits(run(ops.sum_rows(ops.transpose(x)), {x: values}), expected)


@pytest.mark.parametrize("run_rows", [2, 3, 100])
@pytest.mark.parametrize(("dtype", "length"), [("f32", 5), ("f16", 100)])
def test_a_large_views_rows_are_summed_in_runs(dtype, length, run_rows, monkeypatch):
    monkeypatch.setattr(row_walks, "_RUN_ELEMENTS", run_rows * length)
    x = ops.tensor(dtype, (length, 7, 27, 2))
    values = x.dtype.encoded(np.random.default_rng(0).integers(-9, 9, x.shape[::-1]))
    expected = x.dtype.encoded(values.astype("f8").sum(axis=3).transpose(0, 2, 1))
    assert_same_bits(run(ops.sum_rows(ops.permute(x, (0, 2, 1, 3))), {x: values}), expected)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("dtype", "length"), [("f32", 257), ("f32", 1000), ("f16", 515)])
def test_fetched_rows_may_start_anywhere_in_a_line(dtype, length, target):
    table, ids = ops.tensor(dtype, (length, 50)), ops.tensor("i32", [37])
    inputs = {table: random_values(table), ids: np.arange(37, dtype="i4") * 7 % 50}
    out = ops.get_rows(table, ids)
    expected = inputs[table].reshape(50, length)[inputs[ids]].astype(out.dtype.numpy)
    assert_same_bits(run(out, inputs, RUNNABLE[target]), expected)
    assert "movnt" in assembly(out, TARGETS["avx2"])


@pytest.mark.parametrize("axes", [(1, 0, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize(
    ("dtype", "shape"), [("f32", (37, 531, 3)), ("f16", (64, 96, 5)), ("bf16", (40, 131, 7))]
)
def test_a_formula_of_a_view_equals_that_of_its_copy(dtype, shape, axes):
    x = ops.tensor(dtype, shape)
    view, inputs = ops.permute(x, axes), {x: random_values(x, 1)}
    expected = run(ops.silu(ops.cont(view)), inputs)
    assert_same_bits(run(ops.silu(view), inputs, inplace=True), expected)


@pytest.mark.parametrize("target", [HOST, WIDE_TARGET], ids=["host", "wide"])
@pytest.mark.parametrize("tuning", [TINY_CACHES, Tuning.for_host(2)], ids=["streamed", "cached"])
@pytest.mark.parametrize(("dtype", "to"), [*itertools.product(["f32", "f16"], repeat=2)])
def test_transposed_rows_may_start_anywhere_in_a_line(dtype, to, tuning, target):
    shapes = [(601, 641), (9, 513), (33, 769), (530, 672), (70, 95), (40, 528), (99, 22)]
    for x in (ops.tensor(dtype, (*shape, 2)) for shape in shapes):
        values = random_values(x)
        out = ops.cont(ops.transpose(x)) if to == dtype else ops.cast(ops.transpose(x), to)
        result = run(out, {x: values}, target, tuning)
        assert_same_bits(result, out.dtype.encoded(values.swapaxes(-1, -2)))


@pytest.mark.parametrize("target", [HOST, WIDE_TARGET], ids=["host", "wide"])
@pytest.mark.parametrize("tuning", [TINY_CACHES, Tuning.for_host(2)], ids=["streamed", "cached"])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("inplace", [False, True])
def test_transposed_operands_meet_plain_ones(dtype, inplace, tuning, target):
    """In place, a row that two tiles computed would be wrong."""
    a, row = ops.tensor(dtype, (531, 301, 2)), ops.tensor("f32", (531,))
    b, c = ops.tensor("f16", (301, 531, 2)), ops.tensor(dtype, (301, 531))
    graph = fuse(Graph.of(ops.sub(ops.add(ops.mul(a, ops.transpose(b)), ops.transpose(c)), row)))
    (out,), inputs = graph.nodes, {x: random_values(x, n) for n, x in enumerate((a, b, c, row))}
    expected = plain_binary("mul", inputs[a], inputs[b].swapaxes(-1, -2))
    expected = plain_binary("add", expected, inputs[c].swapaxes(-1, -2))
    expected = plain_binary("sub", expected, inputs[row])
    assert_same_bits(run(out, inputs, target, tuning, inplace), expected)


@pytest.mark.parametrize("tuning", [TINY_CACHES, Tuning.for_host(2)], ids=["streamed", "cached"])
def test_operands_may_be_contiguous_along_three_axes(tuning):
    a, b = ops.tensor("f16", (45, 531, 5)), ops.tensor("f32", (5, 45, 531))
    inputs = {a: random_values(a, 1), b: random_values(b, 2)}
    out = ops.add(ops.transpose(a), ops.permute(b, (2, 1, 0, 3)))
    expected = plain_binary("add", inputs[a].swapaxes(-1, -2), inputs[b].swapaxes(-1, -3))
    assert_same_bits(run(out, inputs, HOST, tuning), expected)


@pytest.mark.parametrize(
    ("width", "kernel", "stride"),
    [(3, 3, 1), (5, 2, 4), (8, 2, 2), (9, 2, 3), (8, 3, 2), (49, 49, 1)],
)
def test_no_window_spans_two_short_rows(width, kernel, stride):
    x = ops.tensor("f16", (width, 37, 3))
    values = random_values(x)
    windows = np.lib.stride_tricks.sliding_window_view(values, kernel, axis=-1)[..., ::stride, :]
    result = run(ops.pool_1d(x, "max", kernel, stride), {x: values})
    assert_same_bits(result, windows.max(axis=-1).astype("f4"))


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    ("width", "kernel", "stride", "padding"),
    [(1, 3, 1, 1), (5, 3, 1, 1), (12, 7, 2, 3), (24, 2, 1, 0)],
)
def test_a_padded_window_takes_nothing_from_the_next_row(width, kernel, stride, padding, mode):
    x = ops.tensor("f32", (width, 211, 3))
    values = np.random.default_rng(0).integers(-99, 9, x.shape[::-1]).astype("f4")
    padded = np.pad(values, [(0, 0)] * 3 + [(padding, padding)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel, axis=-1)[..., ::stride, :]
    expected = (np.nanmean if mode == "avg" else np.nanmax)(windows, axis=-1)
    assert_same_bits(run(ops.pool_1d(x, mode, kernel, stride, padding), {x: values}), expected)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    ("plane", "kernel", "stride", "padding"),
    [((2, 2), 2, 1, 1), ((3, 41), 2, 1, 0), ((7, 7), 3, 2, 1), ((14, 15), 2, 2, 0)],
)
def test_a_window_takes_nothing_from_the_next_small_plane(plane, kernel, stride, padding, mode):
    x = ops.tensor("f16", (*plane, 53, 2))
    values = np.random.default_rng(0).integers(-99, 9, x.shape[::-1]).astype("f4")
    padded = np.pad(values, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel), axis=(2, 3))
    total = (np.nansum if mode == "avg" else np.nanmax)(windows[:, :, ::stride, ::stride], (4, 5))
    out = ops.pool_2d(x, mode, kernel, kernel, stride, stride, padding, padding)
    expected = total / kernel**2 if mode == "avg" else total
    assert_same_bits(run(out, {x: values.astype("f2")}), expected)


@pytest.mark.parametrize("length", [1, 2, 31, 33, 8200, 3_000_017])
def test_any_length_on_more_threads_than_there_is_work(length):
    a, b = ops.tensor("f32", (length, 3)), ops.tensor("f16", (length,))
    inputs = {a: random_values(a, 1), b: random_values(b, 2)}
    assert_same_bits(run(ops.sub(a, b), inputs), plain_binary("sub", *inputs.values()))


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        ("avx512", [r"vdivps.*zmm", r"vcvtph2ps.*zmm", r"vmovnt"]),
        ("avx2", [r"vdivps.*ymm", r"vcvtph2ps", r"vmovnt", "sfence"]),
        ("plain", [r"\bdivps", r"movnt"]),
        ("arm", [r"fdiv\s+v\d+\.4s", "fcvtl", "fcvtn"]),
    ],
)
def test_other_processors_get_vector_code_and_no_library_calls(target, wanted):
    outs = [ops.div(ops.tensor(a, (999, 9)), ops.tensor("f16", (999,))) for a in DTYPES]
    x = ops.tensor("f16", (999, 99))
    outs += [ops.cont(ops.transpose(x)), ops.pool_2d(x, "max", 3, 3, 2, 2, 1, 1), ops.gelu(x)]
    outs += [ops.log(x), ops.timestep_embedding(ops.tensor("f32", (9,)), 320)]
    text = assembly(outs, TARGETS[target])
    assert [pattern for pattern in wanted if not re.search(pattern, text)] == []
    assert not re.search(r"__extend|__trunc|\b(fma|sqrt|exp|log)f\b", text)
    assert "serve" in TARGETS[target].assembly(pool_module(TARGETS[target]))


@pytest.mark.parametrize(
    ("shape", "b_shape"),
    [
        ((8201, 99), (8201,)),
        ((8201, 99), (1, 99)),
        ((8201, 99), (1,)),
        ((3, 9999), (3,)),
        ((3, 9999), (1, 9999)),
    ],
)
def test_broadcasts_run_on_the_vector_path(shape, b_shape):
    out = ops.mul(ops.tensor("f16", shape), ops.tensor("f16", b_shape))
    assert len(re.findall(r"vmulps.*ymm", assembly(out, TARGETS["avx2"]))) >= 4


def test_f16_instructions_are_used_and_their_results_are_streamed():
    target = Target(X86, "sapphirerapids", TARGETS["avx512"].features + ",+avx512fp16")
    x = ops.tensor("f16", (4096, 8))
    assert "vaddph" in assembly(ops.add(x, ops.tensor("f16", (4096,))), target)
    for out in (ops.add(x, x), ops.silu(x), ops.rms_norm(x), ops.soft_max(x)):
        assert "vmovnt" in assembly(out, target)


def test_a_maximum_of_f16_stays_in_f32_until_it_is_written():
    out = ops.pool_2d(ops.tensor("f16", (999, 99)), "max", 3, 3, 1, 1)
    assert not re.search("vpblendvb|vcvtps2ph", assembly(out, TARGETS["avx2"]))


def test_data_that_fits_in_cache_is_not_streamed():
    out = ops.add(ops.tensor("f32", (4096,)), ops.tensor("f32", (4096,)))
    assert "movnt" not in assembly(out, TARGETS["avx2"], Tuning.for_host(1))


@pytest.mark.parametrize(
    ("operands", "kib", "prefetches", "streams"),
    [(1, 48, False, False), (1, 96, True, False), (1, 120, True, False), (2, 120, True, True)],
)
def test_data_that_the_cache_partly_keeps_is_prefetched(operands, kib, prefetches, streams):
    tuning = Tuning(1, 1, 100 << 10, partly_cached_bytes=range(60 << 10, 140 << 10))
    inputs = [ops.tensor("f32", [kib * 256 // (operands + 1)]) for _ in range(operands)]
    code = assembly((ops.neg, ops.add)[operands - 1](*inputs), TARGETS["avx2"], tuning)
    assert ("prefetch" in code, "movnt" in code) == (prefetches, streams)


@pytest.mark.parametrize(
    ("dtype", "table_rows", "rows", "streams"),
    [("f32", 99, 40, True), ("f32", 9, 70, False), ("f16", 99, 50, False), ("f16", 99, 80, True)],
)
def test_near_the_caches_size_only_a_large_f32_table_streams_early(
    dtype, table_rows, rows, streams
):
    tuning = Tuning(1, 1, 100 << 10, partly_cached_bytes=range(60 << 10, 140 << 10))
    out = ops.get_rows(ops.tensor(dtype, (256, table_rows)), ops.tensor("i32", [rows]))
    assert tuning.streams(out) == streams


@pytest.mark.parametrize(("planes", "streams"), [(2, False), (4, True)])
def test_a_view_of_scattered_rows_streams_before_it_fills_the_cache(planes, streams):
    tuning = Tuning(1, 1, 100 << 10, partly_cached_bytes=range(60 << 10, 140 << 10))
    view = ops.permute(ops.tensor("f32", (256, 10, planes)), (0, 2, 1, 3))
    assert tuning.streams(ops.abs(view)) == streams


def test_a_run_takes_almost_no_page_faults():
    out = ops.add(ops.tensor("f32", (16 << 20,)), ops.tensor("f32", (16 << 20,)))
    with closing(CpuProgram(plan_memory(Graph.of(out)), HOST, Tuning.for_host(2))) as program:
        program.allocate()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        program.run()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 16


def test_threads_wake_from_sleep_and_leave_on_close():
    a = ops.tensor("f32", (4096,))
    out, threads_before = ops.add(a, a), threading.active_count()
    with closing(CpuProgram(plan_memory(Graph.of(out)), HOST, TINY_CACHES)) as program:
        program.allocate()
        for turn in range(200):
            program.fill(a, np.float32([turn] * 4096))
            time.sleep(turn % 8 * 2e-4)  # around the moment at which spinning ends
            program.run()
            assert (program.read(out, 0, 4096) == 2 * turn).all()
    assert threading.active_count() == threads_before


@pytest.mark.memory(gib=8)
def test_indexes_pass_2_to_the_31():
    out = ops.add(ops.tensor("f16", (176384, 12200)), ops.tensor("f16", (1, 12200)))
    assert out.elements > 2**31
    (case,) = measure(out, "cpu", inplace=True, rounds=1, samples=1, warmup=1).cases
    assert (case.status, case.reason) == ("ok", None)


@pytest.mark.memory(gib=12)
def test_a_transpose_passes_2_to_the_31_bytes():
    out = ops.cont(ops.transpose(ops.tensor("f32", (32768, 16385))))
    (case,) = measure(out, "cpu", rounds=1, samples=1, warmup=1).cases
    assert (case.status, case.reason) == ("ok", None)


@pytest.mark.parametrize(
    "build",
    [ops.sqr, ops.rms_norm, ops.sum_rows, lambda x: ops.pool_2d(x, "avg", 2, 2, 2, 2)],
)
def test_a_sweep_across_pages_prefetches_every_line(build, monkeypatch):
    x, group_lines = ops.tensor("f32", (1024, 128)), 4 * 4096 // 64
    is_fetched = np.zeros(1 << 16, np.uint8)  # by the low bits of a line's number

    def note(memory, ahead_bytes, level=2):
        code, builder = memory.code, memory.code.builder
        line = (code.index(builder.ptrtoint(memory.pointer, I64)) + ahead_bytes) // 64
        place = line % len(is_fetched) + is_fetched.ctypes.data
        builder.store(I8(1), builder.inttoptr(place.value, POINTER))

    monkeypatch.setattr(Memory, "prefetch", note)
    tuning = replace(TINY_CACHES, pages_at_once=4)
    with closing(CpuProgram(plan_memory(Graph.of(build(x))), HOST, tuning)) as program:
        program.allocate()
        program.run()
        lines = program.memory(x).ctypes.data // 64 + np.arange(x.size_bytes // 64)
    fetched = is_fetched[lines % len(is_fetched)]
    assert not fetched[:64].any()
    assert fetched[3 * group_lines :].all()
