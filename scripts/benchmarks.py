"""Measures the CPU runs behind the docs, into results/reference/.

    python scripts/benchmarks.py [--other-ggml DIR] [NAME_PREFIX ...]

All of them take about half an hour and 20 GiB of memory. Run nothing else meanwhile.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REFERENCE = Path("results/reference")
_TORCH = "--backend cpu,torch"
_BRIEF = "--rounds 3 --samples 5"  # where a peer takes seconds for each call
_BOTH = f"--dtype f32,f16 {_TORCH} --ceiling {_BRIEF}"
_POOL = f"pool2d --shape 1024x1024x64 {_BOTH}"
# ggml needs rows to use more than one core.
_SWEEP = " ".join(f"--shape 1024x{4**power}" for power in range(1, 10))

RUNS = {
    "main": "add --dtype f16 --size 500M",
    "demo": "add --dtype f32,f16 --size 500M",
    "binary-add": f"add --dtype f32,f16 --size 500M {_TORCH}",
    "binary-add-bf16": f"add --dtype bf16 --size 500M {_TORCH} --ceiling",
    "binary-div": f"div --dtype f32,f16 --size 500M {_TORCH}",
    "binary-div-bf16": f"div --dtype bf16 --size 500M {_TORCH}",
    "binary-broadcast": "mul --dtype f16 --shape 8200x16000 --b-shape 8200 --b-shape 1x16000 "
    f"--b-shape 1 {_TORCH}",
    "memory-inplace": f"add --dtype f32,f16 --size 500M --inplace --fill 1.5,2.5 "
    f"--head 10 {_BRIEF}",
    "memory-past-2-31": "add --dtype f16 --size 2100M --verify full --rounds 1 --samples 3",
    "ops-transpose": f"cont --shape 8192x8192 --shape 6001x9973 {_BOTH}",
    "ops-permute": f"cont --shape 256x256x1024 --permute 1,2,0,3 --permute 0,2,1,3 {_BOTH}",
    "ops-pool2d": f"{_POOL} --mode avg,max --kernel 2x2",
    "ops-pool2d-overlap": f"{_POOL} --kernel 3x3 --stride 1 --padding 1",
    "ops-pool2d-other": f"pool2d --shape 1000x999x64 {_BOTH} --kernel 7x7 --kernel 3x2",
    "ops-pool1d": f"pool1d --shape 1Mx64 {_BOTH} --kernel 3",
    "ops-pool1d-other": f"pool1d --shape 1Mx64 {_BOTH} --mode max "
    "--kernel 5 --stride 2 --padding 2",
    "ops-timestep": f"timestep-embedding --size 64K --dim 320,321 {_TORCH} --ceiling {_BRIEF}",
    "fusion-silu": f"expr silu(a*b+c) --size 100M --dtype f32,f16 {_TORCH} --fusion on,off",
    "fusion-gelu": f"expr gelu(a+b)*c --size 100M {_BOTH}",
    "unary-silu": f"silu --size 100M {_BOTH}",
    "unary-gelu": f"gelu --size 100M {_BOTH}",
    "peers-f32": "add --shape 16Kx32000 --backend cpu,torch,ggml",
    "peers-f16": f"add --shape 16Kx32000 --dtype f16 --backend cpu,torch,ggml --ceiling {_BRIEF}",
    "sweep-f32": f"add {_SWEEP} --backend cpu,numpy,torch,ggml --ceiling {_BRIEF}",
    "sweep-f16": f"add {_SWEEP} --dtype f16 --backend cpu,numpy,torch,ggml --ceiling {_BRIEF}",
}


def without_local_paths(text: str) -> str:
    for folder, short in ((sys.prefix + os.sep, ".venv/"), (str(Path.cwd()) + os.sep, "")):
        text = text.replace(folder, short)
    return text


def record(name: str, arguments: str) -> None:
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
        (REFERENCE / f"{name}.json").write_text(without_local_paths(saved.read_text()))
    if name == "main":
        (REFERENCE / "studies/whole-command.json").write_text(json.dumps({"seconds": elapsed_s}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--other-ggml", help="a second ggml build, to race against the default")
    options = parser.parse_args()
    runs = dict(RUNS)
    if options.other_ggml:
        from ggbench.backends.ggml.locate import default_library

        builds = f"--ggml-lib old={options.other_ggml} --ggml-lib new={default_library().parent}"
        runs["builds"] = f"add --dtype f32,f16 --shape 4096x4096 {builds}"
    (REFERENCE / "studies").mkdir(parents=True, exist_ok=True)
    for name, arguments in runs.items():
        if name.startswith(tuple(options.prefixes)):
            record(name, arguments)


if __name__ == "__main__":
    main()
