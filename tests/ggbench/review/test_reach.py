"""Which ops an edit reaches, judged from the source alone."""

import pytest

from ggbench.review.reach import find_reach
from ggbench.review.record import Side
from ggbench.review.sources import TESTS_SOURCE, Sources

HEADER = """extern "C" {
    enum ggml_op { GGML_OP_NONE, GGML_OP_MUL_MAT, GGML_OP_CPY, GGML_OP_DUP, GGML_OP_UNARY, };
    enum ggml_unary_op { GGML_UNARY_OP_SILU, };
    void ggml_pad(int a);
}
"""
SOURCE = """#define STEP \\
    16
namespace {
template <typename T>
static void vec_dot_q4_0(T * x) {
#if A
    for (int i = 0; i < 1; i += STEP) {
#else
    for (;;) {
#endif
    }
}
}
static const struct traits table[COUNT] = {
    { .dot = vec_dot_q4_0 },
};
typedef void (*callback)(struct traits table);
std::vector<int> listed(void) {
    table;
}
void product(void);
void product(void) {
    table[0].dot("product"); // no copy
}
void copy(void) {
    barrier("copy");
}
void barrier(char * text) {
    wait(1);
}
void silu(void) {
    std::vector<int> x = exp(2);
}
void unused(void) {
    exp(3);
}
int helper(void) {
    size(5);
}
void * ggml_cpy(void) {
    helper();
    result->op = GGML_OP_CPY;
}
void choose(void) {
    switch (op) {
        case GGML_OP_MUL_MAT: {
            product();
        } break;
        case GGML_OP_CPY:
        case GGML_OP_DUP:
            {
                copy();
            } break;
        case GGML_OP_UNARY:
            switch (kind) {
                case GGML_UNARY_OP_SILU: silu(); break;
            }
    }
    finish();
}
void ggml_graph_compute(void) {
    choose();
    barrier("all");
}
"""


def reach_of(old, new):
    files = {"include/ggml.h": HEADER, "src/ops.cpp": SOURCE}
    assert "".join(files.values()).count(old) == 1
    live = [*files]
    files[TESTS_SOURCE] = "int main(void) { ggml_graph_compute(); }"
    sides = (
        Sources(Side(name=""), {k: v.replace(old, text).encode() for k, v in files.items()}, "")
        for text in (old, new)
    )
    return find_reach(*sides, live, live)


@pytest.mark.parametrize(
    ("old", "ops", "is_general"),
    [
        ("16", {"mul-mat"}, False),
        ("for (;;)", {"mul-mat"}, False),
        ('"copy"', {"cast", "dup"}, False),
        ("exp(2)", {"silu"}, False),
        ("product();", {"mul-mat"}, False),
        ("wait(1)", {"cast", "dup"}, True),
        ("finish()", set(), True),
    ],
)
def test_an_edit_reaches_the_ops_that_use_it(old, ops, is_general):
    reach = reach_of(old, f"{old} + edit")
    assert (reach.ops, reach.is_general) == (ops, is_general)
    assert not reach.moves_layouts
    assert not reach.rebuilt_ops


def test_a_changed_function_names_its_dtype_and_reaches_the_tests_of_several_ops():
    reach = reach_of("for (;;)", "while (1)")
    assert (reach.serves(["q4_0", "f32"]), reach.serves(["q8_0", "f32"])) == (True, False)
    assert reach.only_dtypes == ["q4_0"]
    assert (reach.has("mul-mat-vec-fusion"), reach.has("silu")) == (True, False)


def test_code_that_no_op_uses_is_named():
    reach = reach_of("exp(3)", "exp(4)")
    assert (reach.ops, reach.is_general, reach.unused) == (set(), False, ["unused"])


def test_edits_that_keep_the_sides_apart():
    assert reach_of("GGML_OP_NONE,", "GGML_OP_NONE, GGML_OP_NEW,").moves_layouts
    assert not reach_of("int a", "int b").moves_layouts
    assert reach_of("result->op", "set(1); result->op").rebuilt_ops == {"cast"}
    assert reach_of("size(5)", "size(6)").rebuilt_ops == {"cast"}
