"""`ggbench model` on a real llama.cpp, with tiny models."""

import csv
import os
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest

from ggbench import load
from ggbench.backends import limits
from ggbench.model.header import layer_of, read_header
from ggbench.model.known import KNOWN_MODELS, KnownModel
from ggbench.model.llama_cpp import LlamaCpp
from tests.ggbench.model.files import TINY, start_of, write

pytestmark = pytest.mark.usefixtures("llama")
BRIEF = "--context 64 --threads 1 --rounds 2 --samples 1"


@pytest.fixture
def simulated(monkeypatch):
    """Gives llama-bench a known time for a token: one for each byte, and one for the cache."""
    files, position = [], threading.Lock()

    def bench(self, file, placement, test, depths, repetitions, turns):
        with position:  # two builds' threads share the open file
            file.file.seek(0)
            header, _ = read_header(file.file, "it")
        layers = {layer_of(name)[0] for name in header.tensors} - {None}
        files.append((os.fstat(file.file.fileno()).st_ino, len(layers)))
        prompt, generated, slowdown = int(test[1]), int(test[3]), 2 if self.name == "old" else 1
        return [
            {
                "n_prompt": lengths[0],
                "n_gen": lengths[1],
                "n_depth": depth,
                "samples_ns": [
                    sum(lengths) * slowdown * token_ns(header.weight_bytes, len(layers), depth)
                ]
                * repetitions,
                **dict.fromkeys(("build_number", "build_commit", "backends"), "simulated"),
            }
            for depth in depths
            for lengths in ((prompt, 0), (0, generated))
            if any(lengths)
        ]

    monkeypatch.setattr(LlamaCpp, "bench", bench)
    return files


def token_ns(weight_bytes, layers, depth):
    return 100 * weight_bytes + 100_000 * layers * depth


def test_a_header_alone_is_timed_and_the_answer_is_in_every_format(cli):
    begun = start_of(write("tiny.gguf", name="<b>[red]=1"))
    result = cli(f"model {begun} --dtype file,q4_k_m --batch 1,16 {BRIEF} --plot rates.svg")
    assert result.code == 0, result.err
    run = load()
    assert [(e.dtype, e.batch, e.scaled) for e in run.estimates] == [
        (dtype, batch, False) for batch in (1, 16) for dtype in ("file", "q4_k_m")
    ]
    for each in run.estimates:
        assert each.interval[0] <= each.tokens_per_s <= each.interval[1]
        assert (each.fits, run.cases[each.case].status) == (True, "ok")
    assert (len(run.comparisons), run.cases[0].ceiling_share > 0) == (2, True)
    for words in ("<b>[red]=1 (llama,", "Generating in a context of 64", "the fastest that fits"):
        assert words in result.text
    assert cli("show").out.startswith(result.out)
    assert "<b>" not in cli("show --format md").out + cli("show --format html").out
    rows = [*csv.DictReader(cli("show --format csv").out.splitlines())]
    assert [float(row["tokens_per_s"]) for row in rows] == [e.tokens_per_s for e in run.estimates]
    assert "tokens per second" in Path("rates.svg").read_text()
    assert list(Path("cache/ggbench").iterdir()) == []


@pytest.mark.parametrize("mix", ["Q4_K_M", "iq4_xs", "q4_K", "BF16"])
def test_sizes_are_those_of_the_file_that_llama_quantize_writes(cli, mix):
    """Rows of 288 are too odd for the K-quants, so those tensors fall back to other types."""
    path = write("odd.gguf", replace(TINY, feed_forward=288))
    subprocess.run(["llama-quantize", path, "real.gguf", mix], check=True, capture_output=True)
    (estimate,) = cli(f"model {start_of(path)} --dtype {mix} --dry-run --json").json["estimates"][
        :1
    ]
    assert estimate["file_bytes"] == Path("real.gguf").stat().st_size
    again = cli(f"model real.gguf --dtype file,{mix} --dry-run --json").json["estimates"]
    assert {each["file_bytes"] for each in again} == {estimate["file_bytes"]}


@pytest.mark.parametrize("name", KNOWN_MODELS)
def test_llama_cpp_loads_each_known_model_and_gives_its_memory(cli, name):
    estimate = cli(f"model {name} --context 1K --dry-run --json").json["estimates"][0]
    model = KNOWN_MODELS[name]
    assert estimate["kv_bytes"] == 4 * 1024 * model.layers * model.kv_heads * model.head_size
    assert estimate["memory"][0]["weight_bytes"] >= estimate["weight_bytes"] - (2 << 20)


def test_the_memory_is_what_a_real_process_takes(cli):
    path = write("wide.gguf", replace(TINY, vocabulary=8192, context=512))
    command = ["llama-bench", "-m", path, "-p", "512", "-n", "0", "-r", "1", "-fa", "1", "-v"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    real = dict(re.findall(r"(model|KV|compute) buffer size = +(\d+)", log))
    (host,) = cli(f"model {path} --dry-run --json").json["estimates"][0]["memory"]
    ours = [host[f"{name}_bytes"] >> 20 for name in ("weight", "kv", "compute")]
    assert ours == [int(real[name]) for name in ("model", "KV", "compute")]


@pytest.mark.parametrize("name", ["a,b.gguf", "-ü 'x\".gguf"])
def test_a_whole_file_of_any_name_is_run_and_left_as_it_was(cli, name):
    before = write(name).read_bytes()
    result = cli(f"model --batch 1 {BRIEF}", f"./{name}")
    assert (result.code, Path(name).read_bytes() == before) == (0, True), result.err


def test_a_whole_file_needs_no_stand_in_and_is_never_an_output(cli, simulated):
    path = write("tiny.json")
    assert cli(f"model {path} --batch 1 {BRIEF}").code == 0
    assert {inode for inode, _ in simulated} == {path.stat().st_ino}
    assert "is the model, which would be lost" in cli(f"model {path} -o {path}").message


def test_a_split_model_is_run_from_any_of_its_files(cli):
    write("part.gguf", split_max_tensors=9)
    result = cli(f"model {max(Path().glob('part-*'))} --batch 1 {BRIEF}")
    assert (result.code, load().estimates[0].tokens_per_s > 0) == (0, True), result.err


def test_builds_take_turns_and_get_a_verdict(cli, llama, simulated):
    builds = f"--ggml-lib old={llama} --ggml-lib new={llama.parent}"
    text = cli(f"model {write('tiny.gguf')} {builds} --batch 1 --context 8").text
    assert "2.00x faster" in text
    assert "llama.cpp:new is the fastest that fits." in text


def test_a_review_gates_the_model_like_any_case(cli, llama, simulated):
    """Only libllama differs, so no op is raced. The stand-in clock makes `old` the slower."""
    for name, ending in (("new", b""), ("old", b"another build")):
        Path(name, "bin").mkdir(parents=True)
        Path(name, "bin/libllama.so").write_bytes(ending)
        libraries = (path for path in llama.parent.glob("lib/*.so*") if "libllama" not in path.name)
        for path in (*llama.glob("llama-[bqf]*"), *libraries):
            Path(name, "bin", path.name).symlink_to(path)
    line = "review --ggml-lib new=new --ggml-lib old=old --device cpu"
    assert "Add --model" in cli(line).message
    result = cli(f"{line} --model {write('tiny.gguf')}")
    assert (result.code, result.out.splitlines()[0]) == (1, "Failed: over 5% slower in model.")
    assert ("generating" in result.out, "prompt of 64" in result.out) == (True, True)
    assert cli("show").out.startswith(result.out)


def test_the_spellings_of_a_mix_are_one_case_that_compare_can_name(cli, simulated):
    line = f"model {write('tiny.gguf')} --batch 1,512 --context 8,512 --rounds 2"
    assert len(cli(f"{line} --dtype q4_K,Q4_K_M,Q8_0 --label a --json").json["estimates"]) == 6
    cli(f"{line} --dtype q4_k_m,q8_0 --label b")
    assert cli("compare a b --fail-if-slower 50%").code == 0
    assert len(cli("compare a b --dtype Q4_K_M --json").json["comparisons"]) == 3
    assert "q4_k_m against q8_0" in cli("compare a --baseline dtype=Q8_0").text
    assert "q8_0 against q4_k_m" in cli("compare a --baseline dtype=Q4_K_M").text


def test_a_slow_model_is_scaled_from_fewer_layers_and_says_so(cli, simulated):
    path = start_of(write("deep.gguf", replace(TINY, layers=24)))
    result = cli(f"model {path} --dtype Q4_K_M --batch 1,16 --context 256 --max-time 8s")
    for estimate, depth in zip(load().estimates, (254, 240), strict=True):
        whole_s = token_ns(estimate.weight_bytes, 24, depth) / 1e9
        assert estimate.tokens_per_s == pytest.approx(1 / whole_s, rel=0.02)
        assert estimate.attention_share == pytest.approx(24 * depth * 1e-4 / whole_s, abs=0.02)
        assert (estimate.scaled, "is scaled" in result.text) == (True, True)
    assert max(layers for _, layers in simulated) < 24


def test_what_does_not_fit_is_timed_with_fewer_layers_and_is_not_the_answer(
    cli, simulated, monkeypatch
):
    path = start_of(write("deep.gguf", replace(TINY, layers=24)))
    line = f"model {path} --dtype file,Q4_0 --batch 1 --context 8"
    large, small = cli(f"{line} --dry-run --json").json["estimates"]
    free_bytes = large["weight_bytes"] // 2 + small["compute_bytes"] + small["kv_bytes"]
    memory = replace(limits.host_memory(), available_bytes=free_bytes)
    monkeypatch.setattr("ggbench.model.scenarios.limits.host_memory", lambda: memory)
    monkeypatch.setattr("ggbench.model.own_ops.read_ceiling", lambda *_: None)
    text = cli(line).text
    assert [(e.fits, e.scaled) for e in load().estimates] == [(False, True), (True, True)]
    assert "Q4_0 is the fastest that fits" in text


def test_with_a_card_llama_cpp_chooses_where_the_model_lies(cli, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # else ggml hides a CPU's Vulkan device
    run = cli(
        f"model {write('tiny.gguf')} --batch 1 --context 8 --rounds 1 --samples 1 --json"
    ).json
    card, host = run["estimates"][0]["memory"]
    assert (card["device"], card["weight_bytes"] > 0, host["device"]) == ("Vulkan0", True, "Host")
    assert (run["cases"][0]["status"], run["cases"][0]["device"]) == ("ok", "Vulkan0")
    text = cli("model llama-3-70b --dtype f16 --dry-run").text
    assert re.search(r"keeps a part on the host: -ngl \d+", text), text
    alone = cli("model tiny.gguf --device cpu --dry-run --json").json["estimates"][0]
    assert [each["device"] for each in alone["memory"]] == ["Host"]


def test_ops_races_each_distinct_matrix_on_the_build_and_on_our_kernels(cli, simulated):
    path = start_of(write("m.gguf", KnownModel("llama", 2, 2048, 16, 16, 2048, 16)))
    result = cli(f"model {path} --dtype Q8_0 --batch 1 {BRIEF} --ops")
    run = load()
    (part,) = run.estimates[0].parts
    assert (part.kind, part.count) == ("q8_0", 14)
    assert [(c.backend, c.verified) for c in run.cases[1:]] == [("ggml", "full"), ("cpu", "full")]
    assert "The fastest kernel for each would save" in result.text


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_stand_in_and_no_program_outlives_an_interruption(ending):
    command = [sys.executable, "-m", "ggbench", "model", start_of(write("tiny.gguf"))]
    command += ["--batch", "8", "--threads", "1", "--rounds", "1", "--samples", "10000"]
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = psutil.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_interrupts)
    while not (busy := [each for each in process.children() if "10000" in command_of(each)]):
        assert process.poll() is None, process.stderr.read()
    process.send_signal(ending)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode in (130, -ending)
    psutil.wait_procs(busy, timeout=1)
    assert not any(map(command_of, busy))
    assert list(Path("cache/ggbench").iterdir()) == []


def command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("llama-3-7b", "Did you mean"),
        ("absent.gguf", "is no file"),
        ("hf://org/repo", "names no file"),
        ("llama-3-8b --dtype file", "is built in"),
        ("llama-3-8b --dtype Q4_KM", "Did you mean 'q4_k_m'"),
        ("llama-3-8b --batch 512 --context 64", "Raise --context to 512"),
        ("llama-3-8b --kv-dtype q4_K", "--kv-dtype takes"),
        ("llama-3-8b --backend cpu", "Add --ops"),
        ("llama-3-8b --ggml-lib mine=.", "has no llama-bench"),
        ("tiny.gguf --dtype q4_0 --ops", "no matrix that is large enough"),
        ("new.gguf", "unknown model architecture: 'unheard'"),
    ],
)
def test_bad_input_is_named_in_one_message(cli, line, message):
    write("new.gguf", replace(TINY, architecture="unheard"))
    write("tiny.gguf", replace(TINY, feed_forward=256, vocabulary=64))
    result = cli(f"model {line}")
    assert (result.code, message in result.message) == (2, True), result.err
    assert len(result.message) < 600
