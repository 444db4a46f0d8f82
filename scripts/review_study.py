"""Does `ggbench review` find what is planted in a real tree, and how long does it take?

    python scripts/review_study.py CHECKOUT [PATCH ...] [-- OPTIONS OF THE REVIEW]

CHECKOUT is a git checkout of llama.cpp 1.0 without edits. Each patch is made there and undone.
The results go to results/reference/studies/reviews.json. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from ggbench.measuring.environment import capture_environment
from ggbench.records.reading import read_run
from ggbench.reports.machine import machine_sentence
from ggbench.review.report import ReviewReport

STUDIES = Path(__file__).parents[1] / "results/reference/studies"
_OPS = "ggml/src/ggml-cpu/ops.cpp"
# By the thread's own clock, because a review stops each build during the other's turn.
_SPIN = """const auto used = [] {{
        timespec now;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
        return now.tv_sec + now.tv_nsec * 1e-9;
    }};
    const double began = used();
    {call}
    const double end = began + (used() - began) * {factor};
    while (used() < end) {{}}"""
_SSM_CONV = "ggml_compute_forward_ssm_conv_f32(params, dst);"
_DECODE = "auto status = ggml_backend_sched_graph_compute_async(sched.get(), gf);"


class Patch(NamedTuple):
    file: str
    after: str  # the edit is made at the first place that follows this text
    old: str
    new: str
    options: tuple[str, ...] = ()


def kernel(name: str, old: str, new: str, file: str = _OPS) -> Patch:
    return Patch(file, f"static void ggml_compute_forward_{name}(", old, new)


PATCHES = {
    "wrong mul-mat-id": kernel(
        "mul_mat_id_one_chunk", "i11 = id % ne11", "i11 = 0", "ggml/src/ggml-cpu/ggml-cpu.c"
    ),
    "wrong ssm-scan": kernel("ssm_scan_f32", "expf(dt_soft_plus * A[h])", "expf(dt[h] * A[h])"),
    "wrong im2col": kernel("im2col_f16", "iow*s0 + ikw*d0 - p0", "iow*s0 + ikw - p0"),
    "wrong argsort": kernel("argsort_f32", "dst_data + ne0,", "dst_data + ne0 - 1,"),
    "wrong ssm-conv": kernel("ssm_conv_f32", "i0 < nc;", "i0 < nc - 1;"),
    "wrong group-norm": kernel(
        "group_norm_f32",
        "(ne00 * ne01 * step);\n            const float scale",
        "(ne00 * ne01 * step - 1);\n            const float scale",
    ),
    "wrong conv-transpose-1d": kernel("conv_transpose_1d_f32", "i00] += v", "i00] = v"),
    "wrong roll": kernel("roll_f32", "i2 - s2", "i2 + s2"),
    "wrong l2-norm": kernel("l2_norm_f32", "fmaxf(sqrtf(sum), eps)", "sqrtf(sum + eps)"),
    "wrong pad": kernel("pad_f32", "memcpy(dst_row + lp0,", "memcpy(dst_row,"),
    "20% slower ssm-conv": Patch(_OPS, "", _SSM_CONV, _SPIN.format(call=_SSM_CONV, factor=1.2)),
    "unrolled ssm-conv": kernel(
        "ssm_conv_f32",
        "for (int i0 = 0; i0 < nc; ++i0) {",
        """if (nc == 4) {
                    const float * x4 = s + i1*ncs, * c4 = c + i1*4;
                    sumf = (x4[0]*c4[0] + x4[1]*c4[1]) + (x4[2]*c4[2] + x4[3]*c4[3]);
                } else for (int i0 = 0; i0 < nc; ++i0) {""",
    ),
    "only CUDA": Patch("ggml/src/ggml-cuda/ssm-conv.cu", "", "sumf = 0.0f", "sumf = 1.0f"),
    "comment": Patch(_OPS, "", "// ggml_compute_forward_dup", "// One line,\n// and another."),
    "10% slower model": Patch(
        "src/llama-context.cpp",
        "",
        _DECODE,
        _SPIN.format(call=_DECODE, factor=1.1),
        ("--model", "llama-3.2-1b"),
    ),
}


def review(checkout: Path, patch: Patch, options: list[str]) -> dict[str, object]:
    path = checkout / patch.file
    original = path.read_text()
    place = original.index(patch.old, original.index(patch.after))
    includes = "#include <ctime>\n" if "timespec" in patch.new else ""
    path.write_text(includes + original[:place] + patch.new + original[place + len(patch.old) :])
    saved = checkout.parent / "review.json"
    saved.unlink(missing_ok=True)
    command = [sys.executable, "-m", "ggbench", "review", "HEAD", "--repo", str(checkout)]
    command += [*patch.options, *options, "--no-save", "-o", str(saved)]
    try:
        code, ended = subprocess.run(command).returncode, time.time()
    finally:
        path.write_text(original)
    run = read_run(saved)
    print(*ReviewReport(run).reasons(), sep="\n", flush=True)
    return {
        "exit code": code,
        "answer": ReviewReport(run).reasons(),
        "options": [*patch.options, *options],
        "seconds": round(ended - run.created.timestamp()),  # a run is made after the builds
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("patches", nargs="*", help=", ".join(PATCHES))
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, path = parser.parse_args(sys.argv[1:end]), STUDIES / "reviews.json"
    if unknown := set(options.patches) - set(PATCHES):
        parser.error(f"no such patch: {', '.join(unknown)}")
    saved = json.loads(path.read_text()) if path.exists() else {"patches": {}}
    saved["machine"] = machine_sentence(capture_environment())
    for name in options.patches or PATCHES:
        found = review(options.checkout.resolve(), PATCHES[name], sys.argv[end + 1 :])
        saved["patches"][name] = found
        print(name, found["exit code"], f"{found['seconds']} s", flush=True)
        path.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
