import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggbench import ops
from ggbench.ops.graph import Graph
from ggbench.ops.planner import ALIGNMENT, plan_memory
from tests.helpers import DTYPES

MIB = 1 << 20


@pytest.mark.parametrize(
    ("dtype", "inplace", "mib"),
    [("f32", False, 6000), ("f16", False, 3000), ("f32", True, 4000), ("f16", True, 2000)],
)
def test_the_add_takes_three_tensors_or_two_in_place(dtype, inplace, mib):
    a, b = (ops.tensor(dtype, (500 * MIB,)) for _ in range(2))
    assert plan_memory(Graph.of(ops.add(a, b)), inplace).size_bytes == mib * MIB


def test_a_chain_reuses_its_intermediates():
    out = b = ops.tensor("f32", (1024,))
    for _ in range(10):
        out = ops.add(out, b)
    assert plan_memory(Graph.of(out)).size_bytes == 2 * 4096


def test_an_input_also_read_through_a_view_is_not_overwritten():
    a = ops.tensor("f32", (8, 8))
    assert plan_memory(Graph.of(ops.add(a, ops.transpose(a))), inplace=True).overwritten == ()


@st.composite
def graphs(draw):
    shapes = st.sampled_from([(16, 16), (16, 16), (16,), (1, 16), (1,)])
    pool = [ops.tensor(draw(st.sampled_from(DTYPES)), draw(shapes)) for _ in range(3)]
    for _ in range(draw(st.integers(1, 12))):
        a = draw(st.sampled_from(pool))
        a = ops.transpose(a) if draw(st.booleans()) else a
        tiles = [b for b in pool if all(n % m == 0 for n, m in zip(a.shape, b.shape, strict=True))]
        pool.append(ops.add(a, draw(st.sampled_from([a, *tiles]))))
    return Graph.of([pool[-1], *draw(st.lists(st.sampled_from(pool), max_size=3))])


@settings(max_examples=300)
@given(graphs(), st.booleans())
def test_live_tensors_never_clobber_each_other(graph, inplace):
    plan = plan_memory(graph, inplace)
    owners = [None] * plan.size_bytes

    def span(tensor):
        return slice(plan.offset(tensor), plan.offset(tensor) + tensor.size_bytes)

    def intact(tensor):
        return set(owners[span(tensor)]) == {tensor.storage}

    for tensor in graph.inputs + graph.nodes:
        assert plan.offset(tensor) % ALIGNMENT == 0
        assert all(map(intact, tensor.sources))
        owners[span(tensor)] = [tensor] * tensor.size_bytes
        for source in tensor.sources:
            assert intact(source) or (span(source) == span(tensor) and source.is_contiguous)
    assert len(owners) == plan.size_bytes
    assert all(map(intact, graph.outputs))
    assert {tensor for tensor in graph.inputs if not intact(tensor)} == set(plan.overwritten)
    assert inplace or not plan.overwritten
