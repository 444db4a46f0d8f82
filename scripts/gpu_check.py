"""Tests and benchmarks on a real card, leaving one archive of logs and saved runs.

    python scripts/gpu_check.py [PART ...]

It exits 1 if a step failed, a target was missed or nothing passed, and 2 if it could not start.
Only the standard library is imported at the top, so that a missing package can be named.
"""

import sys
from importlib.util import find_spec

_OURS = "--backend cuda --rounds 3"
_RACE = "--backend cuda,torch,cupy --device cuda --rounds 3 --ceiling"
_OPS = "--dtype f32,f16 --backend cuda,torch --device cuda --rounds 3 --ceiling"
_QUANTISED = "q8_0,q4_0,q4_K,q6_K"
# Workers are child processes. A failed CUDA call raises in CuPy, or is one that CuPy expects.
_SANITIZER = "compute-sanitizer --target-processes all --report-api-errors no"
# Without padding, one allocation may begin where another ends.
_MEMCHECK = f"{_SANITIZER} --tool memcheck --padding 4096"
_OWN_ALLOCATIONS = "tests/backends/cuda/test_own_allocations.py::test_on_a_card"

PARTS = {
    "tests": [
        "pytest -m gpu",
        "ggbench add --dtype f16 --size 2100M --inplace --verify full --backend cuda --rounds 1",
    ],
    "memcheck": [
        f"{_MEMCHECK} ggbench check --backend cuda --dtype f32,f16,{_QUANTISED}",
        f"{_MEMCHECK} pytest {_OWN_ALLOCATIONS}",
    ],
    # These kernels use shared memory, which is all that racecheck watches.
    "racecheck": [
        f"{_SANITIZER} --tool racecheck pytest "
        + " ".join(f"{_OWN_ALLOCATIONS}[{op}]" for op in ("cont", "mul-mat", "norm"))
    ],
    # Each case takes over 200 MiB, so that the driver's rounding to 2 MiB stays within 1%.
    "binary": [
        *(f"ggbench add --dtype {dtype} --size 500M {_RACE}" for dtype in ("f32", "f16", "bf16")),
        f"ggbench add --dtype f32,f16 --size 500M --inplace {_OURS}",
        f"ggbench mul --shape 8200x16000 --b-shape 8200 --b-shape 1x16000 --b-shape 1 {_OPS}",
    ],
    "ops": [
        f"ggbench cont --shape 8192x8192 --shape 6001x9973 {_OPS}",
        f"ggbench cont --shape 256x256x1024 --permute 1,2,0,3 --permute 0,2,1,3 {_OPS}",
        f"ggbench pool2d --shape 1024x1024x128 --mode avg,max --kernel 2x2 {_OPS}",
        f"ggbench pool2d --shape 1024x1024x64 --kernel 3x3 --stride 1 --padding 1 {_OPS}",
        f"ggbench pool1d --shape 1Mx64 --kernel 3 {_OPS}",
        f"ggbench timestep-embedding --size 256K --dim 320 {_RACE}",
    ],
    "transformer": [
        *(f"ggbench {op} --shape 4096x32K {_OPS}" for op in ("rms-norm", "norm", "sum-rows")),
        *(f"ggbench {op} --shape 11008x8K {_OPS}" for op in ("swiglu", "geglu")),
        f"ggbench soft-max --shape 512x512x512 --mask f16 --scale 0.125 {_OPS}",
        f"ggbench rope --shape 128x32x32K --mode normal,neox {_OPS}",
        f"ggbench get-rows --shape 4096x32000 --rows 16K {_OPS}",
        f"ggbench cast --shape 4096x32K --dtype f32:f16,f32:bf16 {_RACE}",
        f"ggbench expr rms_norm(x+r)*w --shape 4096x32K --input w=4096 {_OPS}",
    ],
    "quants": [
        f"ggbench mul-mat --shape 8192x57344 --batch 1,8 {_OPS}",
        f"ggbench mul-mat --shape 8192x57344 --batch 1,4,8 --dtype {_QUANTISED} {_OURS} --ceiling",
        f"ggbench get-rows --shape 4096x32000 --rows 16K --dtype {_QUANTISED} {_OURS} --ceiling",
        f"ggbench cast --shape 4096x32K --dtype f32:q8_0,f32:q4_0,q4_K:f16 {_OURS} --ceiling",
    ],
    "fusion": [
        f"ggbench expr silu(a*b+c) --size 100M --fusion on,off {_OPS}",
        *(f"ggbench {op} --size 100M {_OPS}" for op in ("silu", "gelu")),
    ],
}

_ESSENTIAL = "ggbench cupy gguf llvmlite ml_dtypes msgspec numpy psutil pynvml rich scipy typer"
# What else a command needs, by a word in it. Without these, the check still runs.
_NEEDED_FOR = {"pytest": ("pytest", "hypothesis"), "torch": ("torch",)}
_INSTALL_NAMES = {"cupy": "cupy-cuda12x or cupy-cuda13x", "pynvml": "nvidia-ml-py"}


def lacking(modules: list[str]) -> str | None:
    """Which of these are not installed, and what to do about it."""
    absent = [_INSTALL_NAMES.get(name, name) for name in modules if find_spec(name) is None]
    if not absent:
        return None
    return (
        f"this Python lacks {', '.join(absent)}. Install {'them' if absent[1:] else 'it'} with "
        "pip, or let `make gpu-check INSTALL=yes` set up all that is needed."
    )


def obstacle(command: str) -> str | None:
    words = command.replace(",", " ").split()
    return lacking([name for word in words for name in _NEEDED_FOR.get(word, ())])


def main(parts: list[str]) -> int:
    unknown = [part for part in parts if part not in PARTS]
    problem = lacking(_ESSENTIAL.split())
    if unknown:
        problem = f"there is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}."
    if problem:
        print(f"error: {problem}", file=sys.stderr)
        return 2
    from gpu_steps import check_card

    commands = {part: PARTS[part] for part in parts or PARTS}
    obstacles = {c: why for part in commands.values() for c in part if (why := obstacle(c))}
    for why in dict.fromkeys(obstacles.values()):
        print(f"warning: some steps will fail, because {why}", file=sys.stderr)
    return check_card(commands, obstacles)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
