import numpy as np
import pytest

from ggbench import ops
from ggbench.backends.peers.numpy_peer import NumpyProgram
from ggbench.ops.graph import Graph
from ggbench.ops.planner import plan_memory
from ggbench.worker.inputs import input_blocks
from ggbench.worker.verify import FULL_UP_TO_ELEMENTS, Verifier, WrongResultError
from tests.helpers import BINARY, DTYPES

LARGE = FULL_UP_TO_ELEMENTS + 1


def check(length, damage, full=False, inplace=False):
    """Verify a run after `damage(result, what its memory held before)`."""
    out = ops.add(ops.tensor("f32", (length,)), ops.tensor("f32", (length,)))
    plan = plan_memory(Graph.of(out), inplace)
    program, blocks = NumpyProgram(plan, 1), input_blocks(plan.graph, 0, None)
    verifier = Verifier(plan, blocks, 0, full)
    program.allocate()
    verifier.poison(program)
    for tensor, block in blocks.items():
        program.fill(tensor, block)
    before = program.read(out, 0, length).copy()
    with np.errstate(invalid="ignore"):
        program.run()
    damage(program.read(out, 0, length), before)
    return verifier.check(program, program.run)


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
