"""Holds the estimates of `ggbench model` against the real llama-bench.

    python scripts/model_study.py BUILD

BUILD is a llama.cpp build folder with shared libraries and llama-bench. This writes models of
random weights, some gigabytes each, and then results/reference/studies/models.json.
Run nothing else meanwhile.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ggbench.backends.cpu.target import Target
from ggbench.backends.limits import default_threads
from ggbench.cases.known_models import KNOWN_MODELS, KnownModel
from ggbench.ops.dtypes import DType
from ggbench.worker.inputs import ordinary_blocks

RESULT = Path(__file__).parents[1] / "results/reference/studies/models.json"
PROMPT, GENERATED, TURNS = 256, 16, 5


def _shortened(name: str, layers: int) -> KnownModel:
    """With fewer layers and words than the original, so that the study takes minutes."""
    return replace(KNOWN_MODELS[name], layers=layers, vocabulary=32000)


MODELS = {  # with the dtype, and the context at which generating ends
    "2048 wide, tied, q4_K and q6_K": (_shortened("llama-3.2-1b", 10), "q4_K", PROMPT),
    "the same in q8_0, estimated from that file": (_shortened("llama-3.2-1b", 10), "q8_0", PROMPT),
    "4096 wide, q4_0": (_shortened("llama-3-8b", 4), "q4_0", PROMPT),
    "1536 wide, f16": (KnownModel("llama", 8, 1536, 12, 2, 8960, 32000), "f16", PROMPT),
    "128 experts, q4_0": (_shortened("qwen3-30b-a3b", 6), "q4_0", PROMPT),
    "sliding windows, q4_0, context 4,096": (_shortened("gemma-3-4b", 6), "q4_0", 4096),
}


def write_model(path: Path, model: KnownModel, main_dtype: str, **splitting: int) -> None:
    """With q4_K, some matrices are q6_K, as in a Q4_K_M file."""
    writer, chance = (
        gguf.GGUFWriter(path, model.architecture, **splitting),
        np.random.default_rng(0),
    )
    for key, value in model.keys.items():
        writer.add_uint32(f"{model.architecture}.{key}", value)
    writer.add_value_length(model.head_size)
    writer.add_expert_count(model.experts)
    writer.add_expert_feed_forward_length(model.feed_forward)
    writer.add_context_length(4096)
    writer.add_embedding_length(model.width)
    writer.add_block_count(model.layers)
    writer.add_feed_forward_length(model.feed_forward)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(model.vocabulary)
    writer.add_tokenizer_model("none")
    for name, shape in model.shapes.items():
        is_finer = main_dtype == "q4_K" and any(part in name for part in ("_v.", "down", "embd"))
        dtype = DType(
            "f32" if len(shape) == 1 or "_inp" in name else "q6_K" if is_finer else main_dtype
        )
        if dtype.is_quantised:
            some = ordinary_blocks(dtype, 0)
        else:  # small norms keep the activations ordinary beside weights of about 1
            some = dtype.encoded(chance.normal(0, 1, 65521) if len(shape) > 1 else np.full(1, 0.02))
        data = np.resize(some, math.prod(shape) // dtype.block_elements)
        data = data.view("u1") if dtype.is_quantised else data
        writer.add_tensor(name, data.reshape(*shape[:0:-1], -1), raw_dtype=dtype.in_gguf)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _json_of(*words: object) -> Any:
    return json.loads(subprocess.run([*map(str, words)], check=True, stdout=subprocess.PIPE).stdout)


def compare(build: Path, real: Path, source: Path, dtype: str, context: int) -> dict[str, Any]:
    """The two take turns, since the machine drifts. Each turn gives a real rate and an estimate."""
    bench = build / "bin/llama-bench", "-m", real, "-t", default_threads(), "-o", "json"
    ours = sys.executable, "-m", "ggbench", "model", source, "--ggml-lib", f"same={build}"
    ours += "--dtype", dtype, "--context", context, "--rounds", 2, "--no-save", "--json"
    tests = {
        "token": (1, ("-p", 0, "-n", GENERATED, "-d", context - GENERATED, "-r", 8)),
        "prompt": (PROMPT, ("-p", PROMPT, "-n", 0, "-d", context - PROMPT, "-r", 3)),
    }
    found: dict[str, Any] = {name: [] for name in tests}
    for name, (batch, options) in tests.items():
        for _ in range(TURNS):
            (estimate,) = _json_of(*ours, "--batch", batch)["estimates"]
            if estimate["tokens_per_s"] is None:  # as for a prompt with experts
                break
            (test,) = _json_of(*bench, *options)
            rates = statistics.median(test["samples_ts"]), estimate["tokens_per_s"]
            found[name].append([round(rate, 2) for rate in rates])
    return found | {"bytes": [test["model_size"], estimate["weight_bytes"]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    build, results = parser.parse_args().build.resolve(), {}
    with tempfile.TemporaryDirectory() as folder:
        first_files: dict[KnownModel, Path] = {}
        for name, (model, dtype, context) in MODELS.items():
            write_model(path := Path(folder, f"{len(results)}.gguf"), model, dtype)
            source = first_files.setdefault(model, path)
            asked = "file" if source == path else dtype
            results[name] = compare(build, path, source, asked, context)
            print(name, results[name], flush=True)
    RESULT.write_text(
        json.dumps(
            {"threads": default_threads(), "target": Target.host().cpu, "models": results}, indent=1
        )
        + "\n"
    )


if __name__ == "__main__":
    main()
