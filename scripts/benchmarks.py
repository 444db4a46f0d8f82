"""Measures the CPU runs behind the docs, into results/reference/.

    python scripts/benchmarks.py --ggml DIR [NAME_PREFIX ...]

DIR is a build of llama.cpp with ggml 1.0, made for the machine.
All the runs and the search for cliffs take about an hour and 20 GiB of memory.
The performance page refuses runs from several machines. Run nothing else meanwhile.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

REFERENCE = Path("results/reference")
GGML = "ggml-1.0"  # what the saved runs call the peer's folder
_BRIEF = "--rounds 3 --samples 7"  # a peer may take seconds for each call
_PEERS = f"--backend cpu,torch --ggml-lib 1.0={GGML} {_BRIEF}"
_RACE = f"--dtype f32,f16 {_PEERS.replace('torch', 'torch,torch-compile')} --ceiling"
_WITH_BF16 = _RACE.replace("f16", "f16,bf16")
_ROWS = "--shape 4096x8192"
_COLD = f"--dtype f16,q8_0,q4_0,q4_K,q6_K --cache cold --backend cpu --ggml-lib 1.0={GGML}"
# ggml needs rows to use more than one core.
_SWEEP = " ".join(f"--shape 1024x{4**power}" for power in range(1, 9))
_SWEEP += f" {_PEERS.replace('torch', 'numpy,torch')} --ceiling"

RUNS = {
    "main": "add --dtype f16 --size 500M",
    "demo": "add --dtype f32,f16 --size 500M",
    "model": f"model llama-3-8b --dtype Q8_0,Q4_K_M --ggml-lib 1.0={GGML}",
    "attention": "flash-attn --context 4096,32768 --dtype f16,q8_0 --cache cold --backend cpu "
    f"--ggml-lib 1.0={GGML} --rounds 5 --samples 7 --ceiling",
    "products-1-token": f"mul-mat --shape 4096x14336 {_COLD} --rounds 8 --samples 20 --ceiling",
    "products-2-columns": f"mul-mat --shape 4096x14336 --batch 2,3,8 {_COLD} --rounds 3",
    "products-3-shapes": "mul-mat --shape 14336x4096 --shape 4096x1024 --shape 2048x32000 "
    f"{_COLD} --rounds 3",
    "products-4-floats": "mul-mat --shape 4096x8192 --batch 1,8 --dtype f32,bf16 --cache cold "
    f"--backend cpu,torch,numpy --ggml-lib 1.0={GGML} --rounds 3",
    "products-5-cast": f"cast {_ROWS} --dtype f32:q8_0,f32:q4_0,q4_K:f32 --backend cpu "
    f"--ggml-lib 1.0={GGML} --rounds 5",
    "products-6-few-rows": "mul-mat --shape 5120x522 --batch 8 --dtype q8_0 --backend cpu "
    f"--ggml-lib 1.0={GGML} --rounds 8",
    "rows-rms-norm": f"rms-norm {_ROWS} {_WITH_BF16}",
    "rows-norm": f"norm {_ROWS} {_RACE}",
    "rows-soft-max": f"soft-max {_ROWS} {_RACE}",
    "rows-soft-max-masked": f"soft-max --shape 512x512x128 --mask f16 --scale 0.125 {_RACE}",
    "rows-sum": f"sum-rows --shape 4096x16K {_RACE}",
    "rows-rope": f"rope --shape 128x32x8K --mode normal,neox {_RACE}",
    "rows-swiglu": f"swiglu --shape 11008x2K {_WITH_BF16}",
    "rows-geglu": f"geglu --shape 11008x2K {_WITH_BF16}",
    "rows-cast": f"cast {_ROWS} {_RACE.replace('f32,f16', 'f32:f16,f16:f32')}",
    "rows-get": f"get-rows --shape 4096x32000 --rows 8K {_RACE}",
    "rows-weighted": f"expr rms_norm(x)*w {_ROWS} --input w=4096 {_RACE}",
    "token": f"suite scripts/one_token.toml {_PEERS.replace('torch', 'torch,torch-compile')}",
    "call": f"add --size 1 {_PEERS.replace('torch', 'numpy,torch,torch-compile')}",
    "cold": f"rms-norm --shape 4096x256 --cache warm,cold {_PEERS}",
    "fusion-silu": f"expr silu(a*b+c) {_ROWS} {_WITH_BF16} --fusion on,off",
    "fusion-gate": f"expr gelu(a+b)*c {_ROWS} {_WITH_BF16}",
    "unary-silu": f"silu {_ROWS} {_WITH_BF16}",
    "unary-gelu": f"gelu {_ROWS} {_WITH_BF16}",
    "binary-add": f"add --shape 16Kx4K {_WITH_BF16}",
    "binary-div": f"div --shape 16Kx4K {_RACE}",
    "binary-broadcast": f"mul --shape 8200x8000 --b-shape 8200 --b-shape 1x8000 {_RACE}",
    "ops-transpose": f"cont --shape 8192x8192 --shape 6001x9973 {_RACE}",
    "ops-permute": f"cont --shape 256x256x1024 --permute 1,2,0,3 --permute 0,2,1,3 {_RACE}",
    "ops-heads": f"cont --shape 40x32x32K --permute 0,2,1,3 {_RACE}",
    "ops-pool2d": f"pool2d --shape 1024x1024x64 --mode avg,max --kernel 2x2 {_RACE}",
    "ops-pool2d-overlap": "pool2d --shape 1024x1024x32 --kernel 3x3 --stride 1 "
    f"--padding 1 {_RACE}",
    "ops-pool1d": f"pool1d --shape 1Mx64 --kernel 3 {_RACE}",
    "ops-pool1d-short": f"pool1d --shape 8x8M --kernel 3 --stride 1 {_RACE}",
    "ops-timestep": f"timestep-embedding --size 64K --dim 320 {_RACE.replace('f32,f16', 'f32')}",
    "memory-inplace": "add --dtype f32,f16 --size 500M --inplace --fill 1.5,2.5 --head 10 "
    "--rounds 1 --samples 3",
    "memory-past-2-31": "add --dtype f16 --size 2100M --verify full --rounds 1 --samples 3",
    "sweep-f32": f"add {_SWEEP}",
    "sweep-f16": f"add --dtype f16 {_SWEEP}",
}


def compact(text: str, folders: dict[str, str]) -> str:
    """With six digits to a number, and no path of this machine."""
    for short, folder in {
        ".venv/": sys.prefix + os.sep,
        **folders,
        "": f"{Path.cwd()}{os.sep}",
    }.items():
        text = text.replace(folder, short)
    run = json.loads(text, parse_float=lambda number: float(f"{float(number):.6g}"))
    for case in run["cases"] + run["ceilings"]:
        # A run whose summaries do not follow from its samples opens with a warning.
        if samples := list(chain(*case["samples_s"])):
            case["median_s"] = statistics.median(samples)
            case["bandwidth_gbs"] = case["bytes_moved"] / case["median_s"] / 1e9 or None
    return json.dumps(run, separators=(",", ":")) + "\n"


def record(name: str, folders: dict[str, str]) -> None:
    arguments = RUNS[name]
    for short, path in folders.items():
        arguments = arguments.replace(f"={short}", f"={shlex.quote(path)}")
    print(f"\n$ ggbench {arguments}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "ggbench", *shlex.split(arguments)],
            env=os.environ | {"GGBENCH_RESULTS_DIR": folder},
            check=True,
        )
        elapsed_s = time.perf_counter() - start
        (saved,) = Path(folder).iterdir()
        (REFERENCE / f"{name}.json").write_text(compact(saved.read_text(), folders))
    if name == "main":
        (REFERENCE / "studies/whole-command.json").write_text(json.dumps({"seconds": elapsed_s}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--ggml", type=Path, required=True)
    options = parser.parse_args()
    folders = {GGML: str(options.ggml.resolve())}
    for name in RUNS:
        if name.startswith(tuple(options.prefixes)):
            record(name, folders)
    if "cliffs".startswith(tuple(options.prefixes)):
        search = Path(__file__).with_name("cliff_search.py")
        subprocess.run([sys.executable, search, "--ggml-lib", folders[GGML]], check=True)


if __name__ == "__main__":
    main()
