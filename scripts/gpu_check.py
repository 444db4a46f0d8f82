"""Tests and benchmarks on a real card, leaving one archive of logs and saved runs.

python scripts/gpu_check.py [PART ...]
"""

import os
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

_RACE = "--backend cuda,torch,cupy --device cuda --rounds 3 --ceiling"
_OPS = "--dtype f32,f16 --backend cuda,torch --device cuda --rounds 3"
_OURS = "--backend cuda --rounds 3"
# Its workers are child processes, and 9 is an exit status that ggbench never uses.
_SANITIZED = "compute-sanitizer --target-processes all --error-exitcode 9"

PARTS = {
    "tests": [
        "pytest -m gpu",
        "ggbench add --dtype f16 --size 2100M --inplace --verify full --backend cuda --rounds 1",
        f"{_SANITIZED} ggbench check --backend cuda --dtype f32,f16",
    ],
    "binary": [
        *(f"ggbench add --dtype {dtype} --size 500M {_RACE}" for dtype in ("f32", "f16", "bf16")),
        f"ggbench add --dtype f32,f16 --size 500M --inplace {_OURS}",
        f"ggbench mul --shape 8200x16000 --b-shape 8200 --b-shape 1x16000 --b-shape 1 {_OPS}",
    ],
    "ops": [
        f"ggbench cont --shape 8192x8192 --shape 6001x9973 {_OPS} --ceiling",
        f"ggbench cont --shape 256x256x1024 --permute 1,2,0,3 --permute 0,2,1,3 {_OPS}",
        f"ggbench pool2d --shape 1024x1024x64 --mode avg,max --kernel 2x2 {_OPS}",
        f"ggbench pool2d --shape 1024x1024x64 --kernel 3x3 --stride 1 --padding 1 {_OPS}",
        f"ggbench pool1d --shape 1Mx64 --kernel 3 {_OPS}",
        f"ggbench timestep-embedding --size 64K --dim 320 {_RACE}",
    ],
    "fusion": [
        f"ggbench expr silu(a*b+c) --size 100M --fusion on,off {_OPS} --ceiling",
        *(f"ggbench {op} --size 100M {_OPS}" for op in ("silu", "gelu")),
    ],
}


def run(line: str, log: Path) -> str:
    """Run one command, showing and logging its output, and say how it went."""
    words = shlex.split(line)
    if words[0] == "compute-sanitizer" and not shutil.which(words[0]):
        return "skipped (no compute-sanitizer on PATH)"
    module = next(n for n, word in enumerate(words) if word in ("ggbench", "pytest"))
    words[module:module] = [sys.executable, "-m"]
    environment = os.environ | {"GGBENCH_RESULTS_DIR": str(log.parent / "runs")}
    print(f"\n$ {line}", flush=True)
    with (
        log.open("a", encoding="utf-8") as file,
        subprocess.Popen(
            words,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            env=environment,
        ) as process,
    ):
        print(f"\n$ {line}", file=file)
        for text in process.stdout or []:
            print(text, end="", flush=True)
            file.write(text)
    return "ok" if process.returncode == 0 else f"FAILED (exit {process.returncode})"


def main(parts: list[str]) -> int:
    if unknown := set(parts) - PARTS.keys():
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from: {', '.join(PARTS)}.")
    folder = Path("results", f"gpu-check-{datetime.now(UTC):%Y%m%d-%H%M%S}")
    folder.mkdir(parents=True)
    # Without a card every test would skip, and that must not pass for success.
    first = "ggbench add --backend cuda --size 1K --rounds 1 --no-save"
    outcomes = {line: run(line, folder / "machine.log") for line in ("ggbench devices", first)}
    if outcomes[first] == "ok":
        outcomes |= {
            line: run(line, folder / f"{part}.log") for part in parts for line in PARTS[part]
        }
    summary = "".join(f"{outcome}: {line}\n" for line, outcome in outcomes.items())
    (folder / "summary.txt").write_text(summary, encoding="utf-8")
    archive = shutil.make_archive(str(folder), "gztar", folder.parent, folder.name)
    shutil.rmtree(folder)
    print(f"\n{summary}\nLogs and runs: {archive}")
    return int("FAILED" in summary)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PARTS)))
