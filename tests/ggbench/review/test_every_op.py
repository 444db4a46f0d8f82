"""Reviews of ops that we do not define. A small program stands in for test-backend-ops."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from ggbench.review.backend_ops import CHANGE, BackendOps
from tests.helpers import needs
from tests.standin.ggml_with_tests import make_checkout, replace_in
from tests.standin.small_ggml import git

pytestmark = [
    needs("ggml"),
    pytest.mark.skipif(
        sys.platform != "linux" or not all(map(shutil.which, ("git", "cmake", "c++"))),
        reason="needs Linux with git, CMake and a C++ compiler",
    ),
]
OPS = "llama/ggml/src/ggml-cpu/ops.c"


@pytest.fixture
def review(cli, tmp_path_factory):
    make_checkout("llama")
    Path("small.toml").write_text('[[case]]\nop = "add"\nshape = "64x4"\n')
    cache = tmp_path_factory.getbasetemp() / "builds"
    line = f"review master --repo llama --build-cache {cache} --suite small.toml --threads 1"
    # These race by the real clock, on cores that other tests share, so no time may fail them.
    return lambda options="--fail-if-slower 99999%": cli(f"{line} --max-time 0.1s {options}")


def test_a_wrong_op_fails_and_a_crash_costs_only_its_op(cli, review):
    replace_in(OPS, "// SSM_CONV", "if (dst->ne[0] == 8) __builtin_trap();")
    replace_in(OPS, "// CUMSUM", "if (dst->ne[1] == 16) *(float *)dst->data += 1;")
    result = review()
    assert (result.code, result.out.splitlines()[0]) == (
        1,
        "Failed: new faults in ssm-conv, cumsum.",
    )
    assert "CUMSUM(type=f32,ne=[8,16]): its error is 1, and ggml allows 0.001" in result.text
    assert "SSM_CONV(type=f32,ne=[8,8]): it was stopped by SIG" in result.text
    assert cli("show").out.startswith(result.out)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return ggml_sum_rows(context, x);", "its result is 1x8x1x1, and was 8x8x1x1"),
        ("__builtin_trap();", "CUMSUM(type=f32,ne=[8,8]): it was stopped by SIG"),
    ],
)
def test_a_graph_that_the_change_makes_wrongly_fails(review, body, words):
    tensor = "struct ggml_tensor *"
    maker = f"{tensor}ggml_cumsum(struct ggml_context *context, {tensor}x) {{\n{body}\n}}\n"
    replace_in(OPS, "void choose_kernel", f"{maker}void choose_kernel")
    result = review("--op cumsum")
    assert (result.code, words in result.text) == (1, True), result.text


def test_a_fault_of_the_base_is_not_the_changes_and_the_answer_says_what_it_covers(cli, review):
    replace_in(OPS, "// CUMSUM", "if (dst->ne[1] == 8) __builtin_trap();")
    git("llama", "commit", "-am", "a crash")
    replace_in(OPS, "// SSM_CONV", "getpid();")
    replace_in("llama/ggml/src/ggml-cuda/ssm-conv.cu", "unused", "edited")
    replace_in("llama/tests/test-backend-ops.cpp", "// MORE CASES", '{"SSM_CONV", 64},')
    result = review()
    assert (result.code, result.out.startswith("Passed: no new faults")) == (0, True), result.text
    for words in (
        "Both builds have faults in cumsum",
        "Compared 4 cases of 2 ops with the base, and raced 2 cases of 2 ops.",
        "The change reaches ssm-conv. 4 of the 4 cases of those ran.",
        "tested on each side alone: 1 case of ssm-conv.",
        "Not exercised: ggml/src/ggml-cuda/ssm-conv.cu.",
        "The timed results of ssm-conv come from the tree's own programs",
    ):
        assert words in result.text
    assert [cli(line).code for line in ("list", "report", "export", "show --format md")] == [0] * 4


@pytest.mark.parametrize("are_apart", [False, True])
def test_a_slow_op_fails_also_if_the_builds_cannot_be_loaded_together(
    review, monkeypatch, are_apart
):
    time = BackendOps.time

    def with_a_steady_clock(self, case, sides, patience_s=None):
        timed = time(self, case, sides, patience_s)
        for side, rounds in timed.rounds.items():
            for each in rounds:
                # Only the side that really sleeps can have no sample under a millisecond.
                assert min(each.samples_s) > 1e-3 or side != CHANGE
                each.samples_s[:] = [1.2 if side == CHANGE else 1.0] * 3
        return timed

    monkeypatch.setattr(BackendOps, "time", with_a_steady_clock)
    replace_in(OPS, "// SSM_CONV", "usleep(1000);")
    if are_apart:
        replace_in("llama/ggml/include/ggml.h", "GGML_OP_COUNT,", "GGML_OP_NEW, GGML_OP_COUNT,")
    result = review("--op SSM_CONV")
    assert (result.code, result.out.splitlines()[0]) == (1, "Failed: over 5% slower in ssm-conv.")
    assert "test-backend-ops perf -o 'SSM_CONV(type=f32,ne=[8,256])'" in result.out
    assert ("tested on each side alone: 3 cases of ssm-conv" in result.text) == are_apart


def test_an_edit_that_changes_no_machine_code_passes_at_once(review):
    replace_in(OPS, "// SSM_CONV", "// A comment\n// that moves an assertion.")
    replace_in(OPS, "Kernel(void *,", "Kernel(void *named,")
    result = review("--json")
    assert (result.code, result.json["verdict"], result.json["cases"]) == (0, "passed", [])
    assert review().out.startswith("Passed: no machine code differs.")


def test_a_review_that_exercises_nothing_says_what_would(cli, review):
    replace_in(OPS, "// SSM_CONV", "#ifdef ANOTHER_PROCESSOR\ngetpid();\n#endif")
    others = "ggml/src/ggml-cuda/ssm-conv.cu", "ggml/src/ggml-cpu/arch/other/quants.c"
    for name in (*others, "src/llama-graph.cpp", "tools/server/server.cpp"):
        replace_in(f"llama/{name}", "unused", "edited")
    result = review("--op add")
    assert (result.code, result.out.startswith("Not reviewed:")) == (2, True)
    for words in (
        "ssm-conv.cu. This build lacks that backend. Add --cmake-arg -DGGML_CUDA=ON.",
        "other/quants.c, ggml/src/ggml-cpu/ops.c. This build leaves that out.",
        "src/llama-graph.cpp. Only llama.cpp's programs run that. Add --model",
        "tools/server/server.cpp. A review runs only ggml",
    ):
        assert words in result.text
    assert json.loads(cli("show --json").out)["verdict"] == "unexercised"


def test_an_op_that_is_left_out_is_not_exercised(review):
    replace_in(OPS, "// SSM_CONV", "*(float *)dst->data += 1;")
    result = review("--op cumsum")
    assert (result.code, "ssm-conv. The change reaches that. Add it to --op." in result.text) == (
        2,
        True,
    )


def test_finished_builds_use_the_program_that_they_hold(cli, review):
    replace_in(OPS, "// SSM_CONV", "*(float *)dst->data += 1;")
    kept = Path(review().err.split()[4]) / "builds"
    old, new = sorted(kept.iterdir(), key=lambda path: path.stat().st_mtime_ns)[-2:]
    result = cli(f"review --ggml-lib old={old} --ggml-lib new={new} --op ssm-conv")
    assert (result.code, result.out.splitlines()[0]) == (1, "Failed: new faults in ssm-conv.")
    assert cli(f"review --ggml-lib a={old} --ggml-lib b={old}").out.startswith("Passed: no machine")
