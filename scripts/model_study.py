"""Holds `ggbench model`, given only a header, against llama.cpp on the real file.

    python scripts/model_study.py BUILD SMOLLM2_F16.gguf GPT2_F16.gguf

BUILD is a llama.cpp build folder. The two files come from its convert_hf_to_gguf.py. The other
models get Gaussian weights, which llama-quantize then quantises, so they share no code with
stand-ins. This writes results/reference/studies/models.json. Run nothing else meanwhile.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np

from ggbench.backends.cpu.target import Target
from ggbench.backends.limits import default_threads
from ggbench.listener import Listener
from ggbench.model import own_ops
from ggbench.model.bench import Bench, BenchResult, BenchTest
from ggbench.model.known import KNOWN_MODELS, KnownModel
from ggbench.model.question import ModelQuestion
from ggbench.model.sources import find_model

RESULT = Path(__file__).parents[1] / "results/reference/studies/models.json"
PROMPT, DEEP, TURNS, ROUNDS = 64, 512, 5, 3
EXPERTS = KnownModel("qwen3moe", 6, 1024, 8, 2, 512, 8192, experts=64, experts_used=4)
SLIDING = KnownModel("gemma3", 12, 768, 4, 2, 3072, 16384, is_tied=True, window=256)


def mamba(layers: int = 12, width: int = 768) -> tuple[dict[str, Any], dict[str, tuple[int, ...]]]:
    inner, state, rank = 2 * width, 16, width // 16
    keys = {
        "context_length": 4096,
        "embedding_length": width,
        "block_count": layers,
        "vocab_size": 16384,
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": rank,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    layer = {
        "attn_norm.weight": (width,),
        "ssm_in.weight": (width, 2 * inner),
        "ssm_conv1d.weight": (4, inner),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (inner, rank + 2 * state),
        "ssm_dt.weight": (rank, inner),
        "ssm_dt.bias": (inner,),
        "ssm_a": (state, inner),
        "ssm_d": (inner,),
        "ssm_out.weight": (inner, width),
    }
    shapes = {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    return keys, {"token_embd.weight": (width, 16384), "output_norm.weight": (width,), **shapes}


def write_model(
    path: Path, architecture: str, keys: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> Path:
    writer, chance = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    writer.add_tokenizer_model("none")
    for key, value in keys.items():
        add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add(f"{architecture}.{key}", value)
    for name, shape in shapes.items():
        values = 0.02 * chance.standard_normal(shape[::-1], np.float32)
        values += 1 if "norm" in name else -1 if name.endswith("ssm_a") else 0
        is_f32 = len(shape) == 1 or re.search("_inp|conv1d|ssm_a", name)
        writer.add_tensor(name, values if is_f32 else values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run(*words: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*map(str, words)], check=True, capture_output=True, text=True)


def ask(build: Path, model: object, *options: object) -> list[dict[str, Any]]:
    command = sys.executable, "-m", "ggbench", "model", model, "--ggml-lib", f"same={build}"
    return json.loads(run(*command, *options, "--no-save", "--json").stdout)["estimates"]


def real_rate(build: Path, path: Path, batch: int, tokens: int, context: int) -> float:
    test = ("-p", 0, "-n", tokens) if batch == 1 else ("-p", batch, "-n", 0)
    bench = build / "bin/llama-bench", "-m", path, "-t", default_threads(), "-o", "json"
    (result,) = json.loads(run(*bench, *test, "-d", context - tokens, "-r", 3).stdout)
    return statistics.median(result["samples_ts"])


def real_memory_mib(build: Path, path: Path) -> list[int]:
    """The weights, the cache and the working buffer that a real process allocates."""
    test = "-m", path, "-p", 512, "-n", 0, "-r", 1, "--no-warmup", "--verbose"
    log = run(build / "bin/llama-bench", *test).stderr
    sizes = (
        re.findall(rf"(?:{kind}) buffer size = +([\d.]+)", log)
        for kind in ("model", "KV|RS", "compute")
    )
    return [math.floor(sum(map(float, each))) for each in sizes]


def take_turn(build: Path, start: Path, mix: str, real: Path) -> dict[str, list[float]]:
    """The real rate and ours, by batch and context.

    The machine drifts within seconds, so the real file is timed right after each of our tests.
    """
    real_rates: dict[str, list[float]] = defaultdict(list)
    run_ours = Bench.run

    def run_both(bench: Bench, test: BenchTest) -> BenchResult:
        result = run_ours(bench, test)
        if test.repetitions == 3:  # and so no pilot
            context = test.depths[0] + test.tokens
            rate = real_rate(build, real, test.batch, test.tokens, context)
            real_rates[f"{test.batch} {context}"].append(rate)
        return result

    given = {"ggml_lib": {"same": build}, "dtype": mix, "rounds": ROUNDS, "samples": 3}
    given |= {"batch": [1, PROMPT], "context": [PROMPT, DEEP]}
    question = ModelQuestion(str(start), given, start.parent, "")
    with (
        mock.patch.object(Bench, "run", run_both),
        mock.patch.object(own_ops, "read_ceiling", return_value=None),
    ):
        estimates = question.measurement(False, Listener(), None).run().estimates
    ours = {f"{each.batch} {each.context}": each.tokens_per_s for each in estimates}
    return {key: [statistics.geometric_mean(real_rates[key]), rate] for key, rate in ours.items()}


def compare(build: Path, source: Path, mix: str, folder: Path) -> dict[str, Any]:
    real, start = folder / "real.gguf", folder / "start.gguf"
    run(build / "bin/llama-quantize", source, real, mix)
    start.write_bytes(find_model(str(source)).header.encoded())
    rates: dict[str, list[list[float]]] = defaultdict(list)
    for _ in range(TURNS):
        for key, pair in take_turn(build, start, mix, real).items():
            rates[key].append([round(rate, 2) for rate in pair])
    sized = ask(build, start, "--dtype", mix, "--context", 512, "--dry-run")[0]
    memory = [sized["memory"][0][f"{name}_bytes"] >> 20 for name in ("weight", "kv", "compute")]
    return {
        "file_bytes": [real.stat().st_size, sized["file_bytes"]],
        "memory_mib": [real_memory_mib(build, real), memory],
        "rates": rates,
    }


def compare_scaled(build: Path, folder: Path) -> dict[str, Any]:
    """An 8B shape with a time limit that forces few layers, against all its layers."""
    rates: dict[str, list[list[float]]] = {}
    shape = "llama-3-8b", "--batch", "1,16", "--context", 64, "--scratch", folder
    for _ in range(3):
        scaled = ask(build, *shape, "--max-time", "40s")
        whole = ask(build, *shape, "--rounds", 1, "--samples", 3, "--max-time", "3600s")
        for short, long in zip(scaled, whole, strict=True):
            assert (short["scaled"], long["scaled"]) == (True, False)
            pair = [round(each["tokens_per_s"], 3) for each in (long, short)]
            rates.setdefault(str(short["batch"]), []).append(pair)
    return {"layers": KNOWN_MODELS["llama-3-8b"].layers, "rates": rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("build", "smollm2", "gpt2"):
        parser.add_argument(name, type=Path)
    given, results = parser.parse_args(), {}
    build = given.build.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        experts, sliding = (
            write_model(folder / each.architecture, each.architecture, each.keys, each.shapes)
            for each in (EXPERTS, SLIDING)
        )
        for title, source, mix in (
            *(("SmolLM2-135M", given.smollm2, mix) for mix in ("Q8_0", "Q4_K_M", "IQ4_XS")),
            ("GPT-2", given.gpt2, "Q8_0"),
            ("made up, 64 experts", experts, "Q4_0"),
            ("made up, sliding windows", sliding, "Q4_K_M"),
            ("made up, recurrent", write_model(folder / "mamba", "mamba", *mamba()), "Q8_0"),
        ):
            results[f"{title}, {mix}"] = found = compare(build, source, mix, folder)
            print(title, mix, found, flush=True)
        scaled = compare_scaled(build, folder)
    summary = {"threads": default_threads(), "target": Target.host().cpu}
    RESULT.write_text(json.dumps(summary | {"models": results, "scaled": scaled}) + "\n")


if __name__ == "__main__":
    main()
