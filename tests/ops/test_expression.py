import contextlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggbench import ops
from ggbench.ops.errors import InputError
from ggbench.ops.expression import Expression
from ggbench.ops.graph import Graph
from ggbench.ops.reference import Reference
from ggbench.worker.inputs import input_blocks


def build(text, **inputs):
    expression = Expression(text)
    return expression.build(
        {n: inputs.get(n) or ops.tensor("f16", (4096,)) for n in expression.names}
    )


def values(out, fill=None):
    reference = Reference(input_blocks(Graph.of(out), 0, fill))
    return reference.at(out, np.arange(out.elements)).value


def test_precedence_numbers_and_unary_minus():
    assert values(build("-a + 2*(b - 1)/sqrt(4) - 3/a"), [1.5, 2.5])[0] == -2


def test_a_result_is_like_its_larger_operand_and_the_left_on_a_tie():
    row, matrix = ops.tensor("f32", (8,)), ops.tensor("f16", (8, 4))
    assert repr(build("a-b", a=row, b=matrix)) == "<Tensor sub f16 8x4>"
    assert build("a*b", a=row, b=ops.tensor("bf16", (8,))).dtype == "f32"
    assert [source.dtype for source in build("0.1*a").sources] == ["f16", "f16"]


def test_equal_parts_are_one_node_and_spelling_does_not_matter():
    assert len(Graph.of(build("exp(a)*exp( (a) )")).nodes) == 2
    assert Expression(" (a \N{MULTIPLICATION SIGN} b)\n+ c ").text == "a*b+c"


@pytest.mark.parametrize(
    "text",
    ["log(a)", "sqrt(-a)", "log(a-b)", "sqrt(log(b-a))/c", "exp(exp(exp(a)))", "log(a)*log(-b)"],
)
def test_generated_inputs_keep_every_step_in_its_domain(text):
    found = values(build(text))
    assert np.isfinite(found).all()
    assert len(set(found.tolist())) > 50


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "a + sliu(b)",
            "column 5 of the expression: unknown function 'sliu'. Did you mean 'silu'?",
        ),
        ("(a) ** 2", "column 5 of the expression: unknown operator. For a square write sqr(a)"),
        ("a * (b + c", "column 5"),
        ("a +", "column 4"),
        ("silu(a, b)", "wrong number of arguments"),
        ("silu + a", "silu is a function"),
        ("a.b", "not part of an expression"),
        ("__import__('os').system('true')", "not part of an expression"),
        ("a * 'x'", "column 5"),
        ("a * 1e999", "finite"),
        ("a * (1/0)", "these numbers give inf"),
        ("a # b", "column 3"),
        ("a", "needs an input and an op"),
        ("1 + 2", "needs an input and an op"),
        ("a" + "+a" * 600, "at most 1,000 characters"),
        ("-" * 900 + "a", "nesting is limited"),
    ],
    ids=lambda text: text[:24],
)
def test_errors_point_at_the_column(text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        build(text)


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*"ab2.+-*/(),= \0é[", "exp", "1e", "if", "None"]), max_size=8))
def test_any_text_gives_a_graph_or_a_message(tokens):
    with contextlib.suppress(InputError):
        assert build("".join(tokens)).op is not None
