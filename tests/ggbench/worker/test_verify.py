import numpy as np
import pytest

from ggbench import compute, ops
from ggbench.backends.peers.numpy_peer import NumpyProgram
from ggbench.ops.graph import Graph
from ggbench.ops.planner import guarded, plan_memory
from ggbench.ops.reference import Reference
from ggbench.worker.inputs import input_blocks
from ggbench.worker.verify import FULL_UP_TO_ELEMENTS, Verifier, WrongResultError
from tests.helpers import BINARY, DTYPES, random_values

LARGE = FULL_UP_TO_ELEMENTS + 1


def check(length, damage, full=False, inplace=False):
    """Verify a run after `damage(result, what its memory held before)`."""
    out = ops.add(ops.tensor("f32", (length,)), ops.tensor("f32", (length,)))
    plan, guards = guarded(plan_memory(Graph.of(out), inplace))
    program = NumpyProgram(plan, 1)
    verifier = Verifier(plan, guards, input_blocks(plan.graph, 0, None), {}, [0], 1)
    program.allocate()
    verifier.poison(program)
    verifier.load(program)
    before = program.read(out, 0, length).copy()
    program.run()
    damage(program.read(out, 0, length), before)
    return verifier.check(program, program.run, None if full else FULL_UP_TO_ELEMENTS)


def flip(index):
    def damage(result, before):
        result.view(np.uint32)[index] ^= 1

    return damage


def skip(start, count):
    return lambda result, before: np.copyto(result[start:][:count], before[start:][:count])


def test_right_results_pass_and_say_how_much_was_seen():
    assert check(1000, skip(0, 0)) == "full"
    assert check(LARGE, skip(0, 0)) == "sampled"


@pytest.mark.parametrize(
    ("length", "index", "full"),
    [
        (100_000, 54_321, False),
        (LARGE, 1, False),
        (LARGE, LARGE - 1, False),
        (LARGE, 9_999_999, True),
    ],
)
def test_one_wrong_bit_is_found(length, index, full):
    with pytest.raises(WrongResultError, match=f"element {index:,} is"):
        check(length, flip(index), full)


def test_one_unwritten_element_is_found_anywhere():
    with pytest.raises(WrongResultError, match="9,999,999 was never written"):
        check(LARGE, skip(9_999_999, 1))


def test_an_unwritten_page_is_found_in_place():
    with pytest.raises(WrongResultError):
        check(LARGE, skip(9_999_999, 1024), inplace=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_inputs_are_seeded_varied_and_keep_results_normal(dtype):
    graph = Graph.of(ops.add(ops.tensor(dtype, (10**6,)), ops.tensor(dtype, (10**6,))))
    (a, b), (again, _), (other, _) = (input_blocks(graph, s, None).values() for s in (1, 1, 2))
    assert (a == again).all()
    assert (a != other).mean() > 0.9
    for function in BINARY.values():
        magnitudes = abs(function(a[:60000].astype(float), b[:60000].astype(float)))
        assert 2**-14 < magnitudes.min() < magnitudes.max() < 65504


@pytest.mark.parametrize("step", ["pool", "residual", "transpose"])
def test_the_references_cost_grows_in_proportion_to_the_graph(step, monkeypatch):
    steps = {
        "pool": lambda x: ops.pool_2d(x, "avg", 3, 3, 1, 1, 1, 1),
        "residual": lambda x: ops.add(x, ops.pool_2d(x, "max", 3, 3, 1, 1, 1, 1)),
        "transpose": lambda x: ops.add(x, ops.transpose(x)),
    }
    out = x = ops.tensor("f32", (64, 64))
    for _ in range(12):
        out = steps[step](out)
    computed, graph = [], Graph.of(out)
    for kind in {type(node.op) for node in graph.nodes}:

        def counted(op, node, indexes, reference, real=kind.reference):
            computed.append(len(indexes))
            return real(op, node, indexes, reference)

        monkeypatch.setattr(kind, "reference", counted)
    blocks = input_blocks(graph, 0, [1]) | {x: random_values(x).ravel()}
    expected = Reference(blocks).at(out, np.arange(out.elements))
    assert sum(computed) == len(graph.nodes) * out.elements
    assert expected.accepts(compute(out, {x: random_values(x)}, "cpu").ravel()).all()
