import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggbench import ops
from ggbench.backends.host import host_device
from ggbench.backends.registry import BACKENDS
from ggbench.ops.expression import Expression, random_text
from ggbench.ops.fusion import fuse
from ggbench.ops.graph import Graph
from ggbench.ops.reference import Reference
from ggbench.worker.inputs import input_blocks
from tests.helpers import DTYPES, assert_same_bits, job_of, random_values

A, B = (ops.tensor("f16", (12, 6)) for _ in range(2))


def kernels(outputs):
    fused = fuse(Graph.of(outputs))
    return [[m.op.name for m in getattr(n.op, "members", [n])] for n in fused.nodes]


def test_a_chain_becomes_one_kernel_that_moves_only_its_ends():
    out = ops.silu(ops.add(ops.mul(A, B), A))
    assert kernels(out) == [["mul", "add", "silu"]]
    assert fuse(Graph.of(out)).bytes_moved == 3 * A.size_bytes
    assert Graph.of(out).bytes_moved == 8 * A.size_bytes


def test_a_value_used_twice_is_computed_once():
    shared = ops.exp(A)
    assert kernels(ops.mul(ops.neg(shared), shared)) == [["exp", "neg", "mul"]]
    assert kernels([ops.neg(shared), ops.abs(shared)]) == [["exp"], ["neg"], ["abs"]]


def test_outputs_views_small_values_and_other_ops_end_a_group():
    kept = ops.exp(A)
    assert kernels([kept, ops.neg(kept)]) == [["exp"], ["neg"]]
    assert kernels(ops.neg(ops.transpose(kept))) == [["exp"], ["neg"]]
    assert kernels(ops.add(A, ops.exp(ops.tensor("f16", (12,))))) == [["exp"], ["add"]]
    assert kernels(ops.neg(ops.pool_1d(kept, "max", 1))) == [["exp"], ["pool1d"], ["neg"]]


def run(graph, inputs, fusion):
    plan = job_of(graph.outputs, fusion=fusion).plan
    program = BACKENDS["cpu"].load().prepare(plan, host_device(), 1)
    program.allocate()
    for tensor, values in inputs.items():
        program.fill(tensor, values)
    program.run()
    return program.read(plan.graph.results[0], 0, graph.results[0].elements)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.lists(st.sampled_from(DTYPES), min_size=3, max_size=3))
def test_random_expressions_agree_fused_unfused_and_with_the_reference(seed, dtypes):
    chance = random.Random(seed)
    shapes = [(60, 6), *chance.choice([[(60, 6), (1, 6)], [(60,), (3,)], [(12, 3), (2, 3)]])]
    expression = Expression(random_text(chance, chance.randint(2, 5)))
    out = expression.build(dict(zip("abc", map(ops.tensor, dtypes, shapes), strict=True)))
    graph = Graph.of(out)
    inputs = input_blocks(graph, seed, [1]) | {
        t: random_values(t, seed).ravel() for t in graph.variables[::2]
    }
    fused = run(graph, inputs, True)
    assert_same_bits(fused, run(graph, inputs, False))
    assert Reference(inputs).at(out, np.arange(out.elements)).accepts(fused).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_chains_bound_is_tight_enough_to_fail(dtype):
    out = Expression("silu(exp(a)*b+c)").build({name: ops.tensor(dtype, (999,)) for name in "abc"})
    expected = Reference(input_blocks(Graph.of(out), 0, None)).at(out, np.arange(999))
    nudged = expected.value.view(f"u{out.dtype.itemsize}") + (2 if dtype != "f32" else 512)
    assert expected.accepts(expected.value).all()
    assert expected.accepts(nudged.view(out.dtype.numpy)).mean() < 0.05
