import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given

from ggbench import ops
from ggbench.ops.graph import Graph
from ggbench.ops.loops import Loop, loop_nest
from ggbench.ops.reference import Reference
from ggbench.ops.tensors import permutation
from ggbench.ops.work import Work
from tests.helpers import assert_same_bits, binary_problems


def test_permute_moves_axis_i_to_position_axes_i():
    view = ops.permute(ops.tensor("f32", (2, 3, 5, 7)), (1, 2, 0, 3))
    assert (view.shape, view.strides) == ((5, 2, 3, 7), (6, 1, 2, 30))


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 4, 1, 4)])
def test_a_views_permutation_can_be_recovered(shape):
    x = ops.tensor("f32", shape)
    for axes in itertools.permutations(range(4)):
        view = ops.permute(x, axes)
        again = ops.permute(x, permutation(view))
        assert (again.shape, again.strides) == (view.shape, view.strides)


def test_tensors_hash_by_identity():
    assert len({ops.tensor("f32", (4,)), ops.tensor("f32", (4,))}) == 2


@pytest.mark.parametrize(
    ("name", "dtype"), [("FP16", "f16"), ("half", "f16"), ("Float32", "f32"), ("bfloat16", "bf16")]
)
def test_dtype_spellings(name, dtype):
    assert ops.tensor(name, (1,)).dtype == dtype


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ops.tensor("f64", (4,)), "unknown dtype"),
        (lambda: ops.tensor("f32", (4, 0)), "1 or more"),
        (lambda: ops.tensor("f32", (1,) * 5), "one to four axes"),
        (lambda: ops.tensor("f32", (2.5,)), "whole numbers"),
        (lambda: ops.tensor("f32", (2**30, 2**30)), "at most"),
        (lambda: ops.permute(ops.tensor("f32", (4,)), (0, 0, 1, 2)), "each of the axes"),
        (lambda: ops.add(ops.tensor("f32", (6,)), ops.tensor("f32", (4,))), "no multiple of 4"),
        (lambda: ops.add(ops.tensor("f32", (6,)), 2), "takes tensors"),
    ],
)
def test_bad_graphs_are_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_each_distinct_byte_is_counted_once():
    a = ops.tensor("f32", (1000,))
    assert Graph.of(ops.add(a, ops.tensor("f32", (1,)))).bytes_moved == 8004
    assert Graph.of(ops.mul(a, a)).bytes_moved == 8000


def test_loops_merge_contiguous_axes_and_split_tiled_ones():
    a = ops.tensor("f32", (6, 5, 4))
    assert loop_nest(ops.add(a, a)) == [Loop(120, (1, 1))]
    assert loop_nest(ops.add(a, ops.tensor("f32", (2,)))) == [Loop(2, (1, 1)), Loop(60, (2, 0))]


@given(binary_problems())
def test_the_reference_agrees_with_plain_numpy(problem):
    out, inputs, expected = problem
    reference = Reference({tensor: values.ravel() for tensor, values in inputs.items()})
    assert_same_bits(reference.at(out, np.arange(out.elements)).value, expected)


def test_offsets_are_64_bit():
    view = ops.transpose(ops.tensor("f32", (65536, 65537)))
    assert view.offsets(np.array([view.elements - 2]), view.shape) == [65536 * 65536 - 1]


def test_a_long_chain_can_be_sent_to_a_worker():
    out = b = ops.tensor("f32", (4,))
    for _ in range(3000):
        out = ops.add(out, b)
    assert len(pickle.loads(pickle.dumps(Graph.of(out))).nodes) == 3000


def test_descriptions_tell_different_work_apart():
    a, b = ops.tensor("f16", (4, 4)), ops.tensor("f32", (4, 4))
    graphs = [ops.add(a, b), ops.add(a, a), ops.add(a, ops.transpose(b)), ops.add(ops.add(a, b), b)]
    descriptions = [Work.of(Graph.of(out)) for out in graphs]
    assert len({repr((d.op, d.params)) for d in descriptions}) == 4
    assert (descriptions[0].op, descriptions[0].dtype) == ("add", "f16:f32")
