"""Against the real libggml of the `ggml` extra."""

import ctypes
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from ggbench import compute, measure, ops
from ggbench.backends.cpu.backend import CpuBackend
from ggbench.backends.cpu.target import Target
from ggbench.backends.ggml.backend import GgmlBackend
from ggbench.backends.ggml.library import SIGNATURES, InitParams, Library
from ggbench.backends.ggml.locate import default_library, find_library
from ggbench.backends.ggml.lowerings import LOWERINGS
from ggbench.backends.ggml.program import GgmlProgram
from ggbench.measuring.round import Round
from ggbench.ops.definitions.rows import GetRows
from ggbench.ops.dtypes import FLOATS, QUANTISED
from ggbench.worker.trial import run_trial
from ggbench.worker.verify import WrongResultError
from tests.helpers import QUICK, job_of, needs

pytestmark = needs("ggml")
HAS_AMX = Target.host().has("amx-tile")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's library files")


def copy_of_the_build(folder):
    return shutil.copytree(default_library().parent, Path(folder, "deep", "bin")).resolve()


@pytest.mark.parametrize(
    "chosen",
    [
        "--dtype f32",
        "--dtype f16,bf16 --op add,gelu,geglu,cast,get-rows",
        "--dtype f16,q4_0,q4_K --op mul-mat,flash-attn",
    ],
)
def test_ggml_agrees_with_the_reference(cli, chosen):
    result = cli(f"check --backend ggml {chosen} --json")
    cases = result.json["cases"]
    faults = [case for case in cases if case["status"] in ("wrong", "failed")]
    # GCC 12 drops the stores that configure AMX, so its builds of ggml really crash there.
    crashes = [c for c in faults if (c["op"], c["status"], HAS_AMX) == ("mul-mat", "failed", True)]
    assert faults == crashes
    assert {case["op"] for case in cases if case["status"] == "passed"} == {c["op"] for c in cases}
    assert result.code == bool(crashes)


@on_linux
def test_two_builds_race_each_with_its_own_files(cli, monkeypatch):
    old, new = copy_of_the_build("old"), copy_of_the_build("new")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(old))
    line = "add --shape 256x64 --ggml-lib old=old --ggml-lib new=new --rounds 2 --samples 2"
    result = cli(f"{line} --baseline build=new --fail-if-larger 50% --json")
    run = result.json
    for case, folder, name in zip(run["cases"], (old, new), ("old", "new"), strict=True):
        assert (case["backend"], case["build"], case["status"]) == ("ggml", name, "ok")
        assert case["library_path"] == str(folder / "libggml.so")
        assert [Path(file).parent for file in case["loaded_files"]] == [folder] * 3
        assert {"ggml", "ggml commit", "ggml features"} <= case["versions"].keys()
    assert [(c["baseline"], c["case"]) for c in run["comparisons"]] == [(1, 0)]
    assert (result.code, run["gate"]["passed"]) == (0, True)
    assert cli("check --ggml-lib new=new --op neg --dtype f32").code == 0


@pytest.mark.parametrize(("option", "mib"), [("", 96), ("--inplace", 64)])
def test_its_allocator_keeps_the_inputs_unless_asked_not_to(cli, option, mib):
    (case,) = cli(f"mul --shape 4096x2048 --backend ggml {option} {QUICK} --json").json["cases"]
    assert (case["status"], case["host_peak_bytes"] >> 20) == ("ok", pytest.approx(mib, abs=2))


def test_what_ggml_cannot_do_is_unsupported_and_one_axis_is_warned_of(cli):
    result = cli(f"add --shape 1M --dtype f32,f32:f16 --backend ggml --threads 2 {QUICK} --json")
    assert (result.code, [c["status"] for c in result.json["cases"]]) == (0, ["ok", "unsupported"])
    assert "does not combine f32 with f16" in result.json["cases"][1]["reason"]
    assert "tensor of one row to a single core" in result.message


@pytest.mark.parametrize("offset", [-1, 4 * 33])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_byte_written_beside_a_result_is_found(offset, inplace, monkeypatch):
    out, allocate = ops.neg(ops.tensor("f32", [33])), GgmlProgram.allocate

    def allocate_and_overrun(program):
        allocate(program)
        right, address = program.run, program.read(out, 0, 1).ctypes.data
        program.run = lambda: (right(), ctypes.memset(address + offset, 0, 1))

    monkeypatch.setattr(GgmlProgram, "allocate", allocate_and_overrun)
    with pytest.raises(WrongResultError, match="wrote beside its output, in neg"):
        run_trial(GgmlBackend(), job_of(out, fuses=False, inplace=inplace), "ordinary", 0)


def test_tensors_too_large_for_one_buffer_get_several(monkeypatch):
    monkeypatch.setattr(Library, "backend_buft_get_max_size", lambda *_: 30_000, raising=False)
    a, b = (ops.tensor("f32", [4000]) for _ in "ab")
    result = compute(ops.add(a, b), {a: np.arange(4000), b: np.ones(4000)}, "ggml")
    assert (result.ravel() == np.arange(4000) + 1).all()


@pytest.mark.parametrize("dtype", ["f16", "q4_0"])
def test_it_runs_as_in_llama_cpp_with_a_weights_buffer_and_a_thread_pool(dtype, monkeypatch):
    pools, optional = [], Library.optional

    def watching(library, device, name, *signature):
        function = optional(library, device, name, *signature)
        if name != "backend_cpu_set_threadpool":
            return function
        return lambda backend, pool: (pools.append(pool), function(backend, pool))

    monkeypatch.setattr(Library, "optional", watching)
    out = ops.mul_mat(ops.tensor(dtype, (256, 64)), ops.tensor("f32", [256]))
    job, backend = job_of(out, fuses=False), GgmlBackend()
    program = backend.prepare(job.plan, job.on, 2)
    program.allocate()
    get_usage = backend._library._function(
        "backend_buffer_get_usage", ctypes.c_int, ctypes.c_void_p
    )
    # A tensor's buffer is its second field.
    buffers = (ctypes.c_void_p.from_address(program._made(t) + 8) for t in out.sources)
    assert [get_usage(buffer) for buffer in buffers] == [1, 0]
    assert [bool(pool) for pool in pools] == [True]
    program.close()


def test_a_recorded_batch_runs_every_call():
    out = ops.add(*(ops.tensor("f32", [8]) for _ in "ab"))
    job = job_of(out, fuses=False, inplace=True)
    program = GgmlBackend().prepare(job.plan, job.on, 2)
    program.allocate()
    both = program, program.twin(job.plan)
    for each in both:
        for source in out.sources:
            each.fill(source, np.ones(8, "f4"))
    program.record([*both, *both, program])()
    assert [each.read(out, 0, 1)[0] for each in both] == [4, 3]


def test_an_abort_is_a_failed_row_with_ggmls_own_message(cli):
    cases = cli(f"add --size 64 --dtype f32:f16,f32 --backend recklessggml {QUICK} --json").json[
        "cases"
    ]
    assert [case["status"] for case in cases] == ["failed", "ok"]
    assert "unsupported types" in cases[0]["reason"]


@on_linux
def test_bad_folders_are_refused_before_measuring(cli, monkeypatch):
    monkeypatch.setattr(Round, "run", lambda _: pytest.fail("something was measured"))
    Path("empty").mkdir()
    Path("broken").mkdir()
    Path("broken/libggml.so").write_text("not a library")
    for option, cause in [
        ("a=empty", "BUILD_SHARED_LIBS"),
        ("a=nowhere", "no folder"),
        ("a=broken", "does not load"),
        ("empty", "name and a value"),
        ("a=empty --ggml-lib a=broken", "twice"),
    ]:
        result = cli(f"add --size 1K --backend cpu --ggml-lib {option}")
        assert (result.code, cause in result.message) == (2, True)


@on_linux
def test_a_folder_with_different_builds_is_ambiguous():
    copy_of_the_build("tree/one")
    other = copy_of_the_build("tree/two")
    assert find_library(Path("tree")).name == "libggml.so"
    with (other / "libggml-cpu.so").open("ab") as file:
        file.write(b"changed")
    with pytest.raises(ValueError, match="several builds"):
        find_library(Path("tree"))


@pytest.mark.parametrize("fault", ["crashed", "was wrong"])
def test_a_named_build_is_tried_and_keeps_the_limits_that_it_has(cli, fault):
    line = {"crashed": "silu --size 1K", "was wrong": "pool1d --size 1K"}[fault]
    library = default_library()
    result = cli(f"{line} --dtype f32,bf16 --ggml-lib stock={library} --dry-run --json")
    usual, limited = result.json["cases"]
    assert (usual["status"], limited["status"], result.err) == ("planned", "unsupported", "")
    assert (
        f"bf16{' as f16' * (fault != 'crashed')}; in a small trial this build {fault}"
        in limited["reason"]
    )


def test_a_named_build_that_has_learnt_something_is_measured_and_checked(cli):
    both = "--backend ggmlwithoutf16,ggmlthatlearntf16 --dtype f16"
    cases = cli(f"silu --size 1K {both} {QUICK} --json").json["cases"]
    assert [case["status"] for case in cases] == ["unsupported", "ok"]
    cases = cli(f"check --op silu --case 1 {both} --json").json["cases"]
    assert [case["status"] for case in cases] == ["unsupported", "passed"]


def test_a_function_that_the_build_lacks_means_unsupported(cli):
    result = cli(f"neg --size 1K --backend olderggml,numpy {QUICK} --json")
    older = result.json["cases"][0]
    assert (result.code, older["status"]) == (0, "unsupported")
    assert older["reason"] == "this ggml has no function ggml_not_yet_written"


def test_every_signature_is_the_one_in_ggmls_headers():
    headers = (default_library().parents[2] / "include").glob("ggml*.h")
    text = re.sub(r"//.*|/\*.*?\*/", "", "".join(header.read_text() for header in headers))
    plain = {"void": None, "bool": ctypes.c_bool, "float": ctypes.c_float, "int": ctypes.c_int}
    plain |= {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "uint8_t": ctypes.c_uint8}

    def c_type(declaration):
        words = re.sub("const|struct", "", declaration).replace("*", " * ").split()
        if "*" in words or re.fullmatch(r"ggml_\w+_(t|callback)", words[0]):
            return ctypes.c_char_p if words[0] == "char" else ctypes.c_void_p
        return (plain | {"enum": ctypes.c_int, "ggml_init_params": InitParams})[words[0]]

    declared = SIGNATURES | {
        builder.build: (ctypes.c_void_p,) * (2 + len(op.operands)) + tuple(builder.argument_types)
        for op, builder in LOWERINGS.items()
    }
    declared["cast"] += (ctypes.c_int,)  # its number for the type comes from the build
    del declared["prec_set_acc"]  # from 1.0 on
    for name, signature in declared.items():
        result, parameters = re.search(
            rf"GGML_API ([^;(]*?)\bggml_{name}\s*\(([^)]*)\)", text
        ).groups()
        found = [result, *([] if parameters == "void" else parameters.split(","))]
        assert (name, tuple(map(c_type, found))) == (name, signature)


def test_auto_falls_to_ggml_for_an_op_that_we_lack(monkeypatch):
    monkeypatch.delitem(CpuBackend.lowerings, GetRows)
    table, ids = ops.tensor("f32", (1, 2)), ops.tensor("i32", [1])
    out, inputs = ops.get_rows(table, ids), {table: [[3], [4]], ids: [1]}
    assert compute(out, inputs, threads=1).item() == 4
    with pytest.raises(ValueError, match="cpu has no get-rows"):
        compute(out, inputs, "cpu")


def test_every_type_that_gguf_decodes_is_verified(cli):
    cases = cli("check --backend ggml --op mul-mat,cast,get-rows --case 1 --json").json["cases"]
    assert {(c["dtype"], c["status"]) for c in cases} == {(d, "passed") for d in FLOATS + QUANTISED}


def test_weights_are_repacked_where_ggml_offers_that_unless_asked_not_to(cli):
    line = f"mul-mat --shape 4096x4096 --dtype q4_0 --backend ggml --repack on,off {QUICK}"
    on, off = cases = cli(f"{line} --cache cold --json").json["cases"]
    assert [(case["status"], case["repack"]) for case in cases] == [("ok", True), ("ok", False)]
    assert (on["weights_buffer"] in ("CPU_REPACK", "AMX"), off["weights_buffer"]) == (True, "CPU")
    assert on["host_peak_bytes"] < 1.3 * on["planned_bytes"]  # the staging copy is gone
    assert f"ggml repacks q4_0 into {on['weights_buffer']}" in cli("show").text
    # No layout of ggml's takes an odd number of rows, and writing them to one would crash.
    (odd,) = cli(f"matmul --shape 256x33 --dtype q4_0 --backend ggml {QUICK} --json").json["cases"]
    assert (odd["status"], odd["weights_buffer"]) == ("ok", "CPU")


@pytest.mark.parametrize(
    "line",
    [
        "mul-mat --shape 256x64 --batch 9",
        "mul-mat --shape 256x64 --dtype iq4_xs",
        "flash-attn --context 64 --dtype q5_0:f16",
    ],
)
def test_auto_takes_ggml_for_what_we_have_no_kernel_for(cli, line):
    (case,) = cli(f"{line} --threads 2 {QUICK} --json").json["cases"]
    assert (case["backend"], case["status"]) == ("ggml", "ok")


def test_get_rows_from_python_and_an_id_out_of_range():
    table, ids = ops.tensor("f16", (2, 3)), ops.tensor("i32", (4,))
    out, values = ops.get_rows(table, ids), [[1, 2], [3, 4], [5, 6]]
    found = compute(out, {table: values, ids: [2, 0, 2, 1]})
    assert (found.dtype, found[0, 0].tolist()) == ("float32", [[5, 6], [1, 2], [5, 6], [3, 4]])
    for bad, cause in (
        (3, "id 3 is not"),
        (-1, "id -1 is not"),
        (2**32, "fit i32"),
        (0.5, "whole"),
    ):
        with pytest.raises(ValueError, match=cause):
            compute(out, {table: values, ids: [0, 0, 0, bad]})


def test_a_few_rows_of_a_large_table_are_marked_as_cached_and_shared_ids_fit_each_table():
    ids = ops.tensor("i32", (4,))
    outputs = [ops.get_rows(ops.tensor("f32", (1024, rows)), ids) for rows in (6, 100_000)]
    run = measure(outputs, "ggml", ceiling=True, rounds=1, samples=1)
    assert (run.cases[0].status, run.cases[0].fits_in_cache) == ("ok", True)
    assert run.ceilings[0].planned_bytes < 1 << 20
