"""The CUDA source without a card: compiled by the real NVRTC, and run on the host."""

import math
import mmap
import re
from dataclasses import replace

import numpy as np
import pytest

from ggbench import compute, ops
from ggbench.backends.blocks import FORMATS
from ggbench.backends.cuda import source
from ggbench.backends.cuda.backend import _compile, compile_to_ptx
from ggbench.backends.cuda.ceiling import four_pack_copy
from ggbench.backends.cuda.kernels import all_kernels
from ggbench.ops.catalog import trials
from ggbench.ops.dtypes import FLOATS
from ggbench.ops.fusion import fuse
from ggbench.ops.graph import Graph
from ggbench.worker.trial import run_trial
from tests.helpers import (
    DTYPES,
    assert_same_bits,
    chosen_trials,
    conform,
    every_value,
    is_bound_by_memory,
    job_of,
    needs,
    ops_of,
)
from tests.standin.emulator import CARD, HostModule, SanitizedBackend
from tests.standin.toolchain import needs_compiler, needs_sanitizers

T = ops.tensor
VECTOR_LOAD, VECTOR_STORE = r"ld\.global\S*\.v4\.[ubf]32", r"st\.global\S*\.v4\.[ubf]32"


def card_of(architecture):
    return replace(CARD, capability=int(architecture))


def ptx(outputs, architecture="86"):
    kernels = all_kernels(fuse(Graph.of(outputs)), card_of(architecture))
    return compile_to_ptx(source.module_text(kernels), architecture)


@needs("cupy")
@pytest.mark.parametrize("architecture", ["75", "86", "120"])
def test_every_kernel_family_compiles_and_keeps_subnormals(architecture):
    cases = [
        case
        for case in trials(0, ops_of("cuda"), [*FLOATS, *FORMATS])
        if not case.systematic and (case.dtype == "f16" or case.number <= 2)
        if case.number <= (1 if architecture != "86" else 4 if case.op == "mul-mat" else 99)
    ]
    cases = filter(is_bound_by_memory, cases)
    graphs = [job_of(case.outputs, fusion=case.fusion).plan.graph for case in cases]
    card = card_of(architecture)
    kernels = [k for n, graph in enumerate(graphs) for k in all_kernels(graph, card, f"g{n}_")]
    text = compile_to_ptx(source.module_text(kernels), architecture)
    assert text.count(".entry") == len(kernels)
    # That one reciprocal is only a first guess, of a divisor that is never subnormal.
    assert not re.search(r"\.ftz|\.approx|div\.full", text.replace("rcp.approx.ftz", ""))
    assert re.search(VECTOR_LOAD, text)


@needs("cupy")
@pytest.mark.parametrize("architecture", ["75", "86", "90"])
def test_aligned_layouts_move_only_16_bytes_at_a_time(architecture):
    outputs = [
        ops.add(T(a, (4096, 8)), T(b, (4096,))) for a in DTYPES for b in dict.fromkeys([a, "f32"])
    ]
    outputs += [ops.cont(ops.transpose(T(dtype, (512, 256)))) for dtype in DTYPES]
    outputs.append(ops.silu(ops.mul(T("f16", (4096,)), T("f16", (4096,)))))
    for x in (T(dtype, (4096, 8, 2)) for dtype in DTYPES):
        outputs += [ops.mul(ops.rms_norm(x), T("f32", [4096])), ops.norm(x)]
        outputs += [ops.soft_max(x, T("f16", (4096, 8))), ops.pool_2d(x, "avg", 2, 2)]
    text = ptx(outputs, architecture)
    accesses = re.findall(r"(?:ld|st)\.global\S*", text)
    assert len(accesses) > 2 * len(outputs)
    assert all(re.match(f"{VECTOR_LOAD}|{VECTOR_STORE}", access) for access in accesses)
    assert "local" not in text


@needs("cupy")
@pytest.mark.parametrize("b_shape", [(8201,), (1, 16000), (1,)])
def test_odd_broadcasts_keep_vector_accesses_and_do_not_divide_per_element(b_shape):
    text = ptx(ops.mul(T("f16", (8201, 16000)), T("f16", b_shape)))
    assert re.search(VECTOR_LOAD, text)
    assert re.search(VECTOR_STORE, text)
    assert len(re.findall(r"\b(?:div|rem|mul\.hi)\.", text)) <= 2


@needs("cupy")
def test_quantised_products_use_dp4a_and_fit_shared_memory_and_registers():
    outputs = [ops.mul_mat(T(dtype, (4096, 64)), T("f32", (4096, 8))) for dtype in ("q8_0", "q4_K")]
    text = ptx(outputs, "75")
    assert ("dp4a" in text, "local" in text) == (True, False)
    # Only the assembler knows the limit on shared memory.
    assert _compile(
        source.module_text(all_kernels(Graph.of(outputs), CARD)), "75", machine_code=True
    )


@needs("cupy")
@pytest.mark.parametrize("architecture", ["75", "120"])
def test_attention_assembles_with_its_sums_in_registers(architecture):
    outputs = [
        ops.flash_attn(T("f32", (128, 1, 32)), *(T(dtype, (128, 4096, 8)) for _ in "kv"))
        for dtype in ("f16", "q8_0")
    ]
    text = source.module_text(all_kernels(Graph.of(outputs), card_of(architecture)))
    compiled = compile_to_ptx(text, architecture)
    assert ("local" in compiled, "mma.sync" in compiled) == (False, architecture != "75")
    assert _compile(text, architecture, machine_code=True)


@pytest.mark.parametrize("multiprocessors", [20, 132])
def test_products_and_attention_fill_the_whole_card(multiprocessors):
    card = replace(CARD, multiprocessors=multiprocessors)
    product = ops.mul_mat(T("q4_K", (4096, 4096)), T("f32", [4096]))
    attention = ops.flash_attn(T("f32", (128, 1, 32)), *(T("f16", (128, 4096, 8)) for _ in "kv"))
    for out in (product, attention, ops.soft_max(T("f32", (1 << 20, 2)))):
        first, *_ = all_kernels(Graph.of(out), card)
        assert multiprocessors <= math.prod(first.grid) <= 8 * multiprocessors


@needs("cupy")
def test_bf16_rounds_in_one_instruction_where_the_card_has_it():
    out = ops.add(T("bf16", [64]), T("bf16", [64]))
    assert ["cvt.rn.bf16.f32" in ptx(out, each) for each in ("75", "86")] == [False, True]


@needs_compiler
@pytest.mark.parametrize("fault", [("__syncthreads();", ""), ("distance = 16", "distance = 8")])
def test_the_emulator_would_notice_a_faulty_reduction(monkeypatch, fault):
    x, text = T("f32", (4096, 2)), source.module_text
    inputs = {x: np.float32([[1] * 4096, [2] * 4096])}
    assert run_on_host(ops.sum_rows(x), inputs).tolist() == [4096, 8192]
    monkeypatch.setattr(source, "module_text", lambda kernels: text(kernels).replace(*fault))
    assert run_on_host(ops.sum_rows(x), inputs).tolist() != [4096, 8192]


@needs("cupy")
def test_a_product_and_a_sum_round_separately():
    a = T("f32", (64,))
    assert "fma" not in ptx(ops.add(ops.mul(a, a), a))


@needs_sanitizers
@pytest.mark.parametrize("op", ops_of("cuda"))
def test_conformance_under_the_sanitizers(op):
    cases = chosen_trials(op, small_only=True)
    backend = SanitizedBackend(
        [job_of(case.outputs, fusion=case.fusion).plan.graph for case in cases]
    )
    assert conform(backend, op, fuses=True, small_only=True) == []


@needs_sanitizers
def test_few_long_rows_and_many_rows_of_a_product_under_the_sanitizers():
    long_rows = T("f16", (33001, 2))
    outputs = [ops.soft_max(long_rows), ops.sum_rows(long_rows)]
    outputs.append(ops.mul_mat(T("q6_K", (1024, 150)), T("f32", [1024])))
    job = job_of(outputs)
    assert len(all_kernels(job.plan.graph, CARD)) == 6
    assert run_trial(SanitizedBackend([job.plan.graph]), job, "ordinary", 0) <= 1


@needs_sanitizers
@pytest.mark.parametrize(
    ("correct", "faulty", "complaint"),
    [
        ("thread >= 16", "thread > 16", "heap-buffer-overflow"),
        ("in0 + first", "in0 + first + 1", "misaligned"),
    ],
)
def test_the_sanitizers_would_notice_a_fault(monkeypatch, correct, faulty, complaint):
    text = source.module_text
    monkeypatch.setattr(
        source, "module_text", lambda kernels: text(kernels).replace(correct, faulty)
    )
    plan = job_of(ops.neg(T("f32", (64,)))).plan
    program = SanitizedBackend([plan.graph]).prepare(plan, None, 1)
    program.allocate()
    with pytest.raises(AssertionError, match=complaint):
        program.run()


def run_on_host(out, inputs):
    graph = fuse(Graph.of(out))
    kernels, arrays = all_kernels(graph, CARD), dict(inputs)
    module = HostModule(source.module_text(kernels), ".")
    for node, kernel in zip(graph.nodes, kernels, strict=True):
        arrays[node] = np.empty(node.blocks, node.dtype.numpy)
        addresses = [arrays[t.storage].ctypes.data for t in (node, *node.sources)]
        module.run(kernel, addresses)
    return arrays[graph.nodes[-1]]


@needs_compiler
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_every_value_gives_the_cpus_bits(dtype):
    a, b = T(dtype, (65536, 4)), T("f32", (1, 4))
    inputs = {
        a: np.tile(every_value(dtype), (4, 1)),
        b: np.float32([[3], [2**-130], [-0.0], [1e-4]]),
    }
    for op in (ops.add, ops.sub, ops.mul, ops.div):
        assert_same_bits(run_on_host(op(a, b), inputs), compute(op(a, b), inputs, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_card_gives_the_cpus_bits(card, dtype):
    a, b = T(dtype, (65536, 4)), T("f32", (1, 4))
    inputs = {
        a: np.tile(every_value(dtype), (4, 1)),
        b: np.float32([[3], [2**-130], [-0.0], [1e-4]]),
    }
    for op in (ops.add, ops.sub, ops.mul, ops.div):
        assert_same_bits(*(compute(op(a, b), inputs, backend) for backend in ("cuda", "cpu")))


def sparse(tensor):
    """Its full size in address space, but no memory until it is touched."""
    no_reserve = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13 on
    pages = mmap.mmap(-1, tensor.size_bytes, flags=mmap.MAP_PRIVATE | no_reserve)
    return np.frombuffer(pages, tensor.dtype.numpy)


@needs_compiler
@pytest.mark.parametrize(
    "out",
    [
        ops.add(T("f32", (176384, 8192)), T("f32", (176384, 8192))),
        ops.add(T("f16", (65539, 65537)), T("f16", (1, 65537))),
        ops.add(T("f32", (64, 262144)), T("f32", (64, 1))),
        ops.cont(ops.transpose(T("f32", (32768, 16385)))),
        ops.cont(ops.transpose(T("f16", (65600, 65537)))),
        ops.cont(ops.permute(T("f32", (1, 2, 524288)), (0, 2, 1, 3))),
        ops.pool_1d(T("f16", (2**20, 4100)), "max", 2),
    ],
    ids=repr,
)
def test_the_last_block_of_a_huge_launch_reaches_the_last_element(out):
    (kernel,) = all_kernels(Graph.of(out), CARD)
    arrays = [sparse(tensor) for tensor in (out, *out.sources)]
    for array, value in zip(arrays[1:], (5, 2), strict=False):
        array[-1] = value
    module, addresses = (
        HostModule(source.module_text([kernel]), "."),
        [a.ctypes.data for a in arrays],
    )
    module.run(kernel, addresses, first_block=kernel.grid[0] - 1)
    assert arrays[0][-2] < arrays[0][-1] == (7 if out.op.name == "add" else 5)


@needs_compiler
@pytest.mark.parametrize("elements", [1, 4096, 4099, 3 * 4096 + 1030])
def test_the_ceilings_own_copy_writes_every_element_and_no_more(elements):
    kernel = four_pack_copy(ops.cont(T("f32", [elements])))
    given, written = np.arange(1, 20_000, dtype="u4"), np.zeros(20_000, "u4")
    module = HostModule(source.module_text([kernel]), ".")
    module.run(kernel, [written.ctypes.data, given.ctypes.data])
    assert np.array_equal(written[:elements], given[:elements])
    assert not written[elements:].any()
