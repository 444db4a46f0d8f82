import numpy as np
import pytest

from ggbench import compute, ops
from ggbench.backends.peers.numpy_peer import NumpyProgram
from ggbench.ops.graph import Graph
from ggbench.ops.planner import guarded, plan_memory
from ggbench.ops.reference import Reference
from ggbench.worker.inputs import input_blocks
from ggbench.worker.verify import Extent, Verifier, WrongResultError
from tests.helpers import BINARY, DTYPES, random_values

T = ops.tensor
LIMIT, LARGE = 1 << 20, 10_000_019


def check(out, damage, coverage=None, inplace=False):
    """Verify a run after `damage(result, what its memory held before)`."""
    if isinstance(out, int):
        out = ops.add(ops.tensor("f32", (out,)), ops.tensor("f32", (out,)))
    plan = guarded(plan_memory(graph := Graph.of(out), inplace))
    program, coverage = NumpyProgram(plan, 1), coverage or Extent.within(graph, LIMIT)
    blocks = input_blocks(graph, 0, None, coverage.input_periods)
    verifier = Verifier(graph, plan, blocks, {}, coverage, [0], 1)
    program.allocate()
    verifier.poison(program)
    verifier.load(program)
    before = program.read(out, 0, out.blocks).copy()
    program.run()
    damage(program.read(out, 0, out.blocks), before)
    return verifier.check(program, program.run)


def flip(index):
    def damage(result, before):
        result.view(np.uint32)[index] ^= 1

    return damage


def skip(start, count):
    return lambda result, before: np.copyto(result[start:][:count], before[start:][:count])


def test_right_results_pass_and_say_how_much_was_seen():
    assert check(1000, skip(0, 0)) == check(LARGE, skip(0, 0)) == "full"
    assert check(LARGE, skip(0, 0), Extent(LIMIT)) == "sampled"


@pytest.mark.parametrize("index", [1, 300_000, 5_432_109, LARGE - 1])
def test_one_wrong_bit_is_found_anywhere_with_its_bound_and_count(index):
    with pytest.raises(
        WrongResultError, match=f"element {index:,} is .* must be exact.*Wrong: 1 of"
    ):
        check(LARGE, flip(index))


def test_an_inexact_op_says_what_it_allows_and_counts_every_wrong_element():
    def spoil(result, before):
        result[1_000_000:] *= 1.001

    message = r"may be from \S+ to \S+\. .* Wrong: 500,000 of the 1,500,000 elements$"
    with pytest.raises(WrongResultError, match=message):
        check(ops.exp(ops.tensor("f32", (1000, 1500))), spoil)


def test_a_result_that_differs_within_its_bound_passes_and_is_sampled_only_if_most_does():
    out = ops.sum_rows(ops.tensor("f32", (8, 2_000_000)))
    assert check(out, flip(slice(1_000_000, 1_001_000))) == "full"
    assert check(out, flip(slice(500_000, None))) == "sampled"


@pytest.mark.parametrize(
    "out",
    [
        ops.mul(T("f32", (1024, 2000)), T("f16", (1024,))),
        ops.mul(T("f32", (1024, 2000)), T("f32", (1, 2000))),
        ops.add(T("f32", (1024, 2400)), T("f32", (512, 3))),
        ops.cont(ops.transpose(T("f32", (1500, 1400)))),
        ops.rms_norm(ops.add(T("f32", (1024, 1000, 2)), T("f32", (1024, 1000, 2)))),
        ops.soft_max(T("f32", (256, 64, 128)), T("f16", (256, 64))),
        ops.mul_mat(T("f32", (8, 4096)), T("f32", (8, 512))),
    ],
    ids=repr,
)
def test_tiles_views_and_chains_repeat_too(out):
    assert Extent.within(Graph.of(out), LIMIT).repetition
    assert check(out, skip(0, 0)) == "full"

    def spoil(result, before):
        result[-70_001] += 1

    with pytest.raises(WrongResultError, match=f"element {out.elements - 70_001:,} is"):
        check(out, spoil)


def test_sampling_finds_one_unwritten_element_anywhere():
    with pytest.raises(WrongResultError, match="9,999,999 was never written"):
        check(LARGE, skip(9_999_999, 1), Extent(LIMIT))


def test_sampling_finds_an_unwritten_page_in_place():
    with pytest.raises(WrongResultError):
        check(LARGE, skip(8_999_999, 1024), Extent(LIMIT), inplace=True)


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
