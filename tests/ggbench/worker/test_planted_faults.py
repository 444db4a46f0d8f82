import random

import pytest

from ggbench.ops.catalog import trials
from ggbench.ops.declaration import OPS
from tests.faults import applicable
from tests.verifier_study import (
    caught_by_check,
    how_verified,
    missed_by_check,
    missed_while_measuring,
)

every_op = pytest.mark.parametrize("op", OPS)


def in_one_dtype_each(op):
    pairs = applicable(op)
    return list(dict(random.Random(op).sample(pairs, len(pairs))).items())


@every_op
def test_without_a_fault_the_planted_backend_passes(op):
    cases = [trial for trial in trials(0, [op], ["f32"]) if trial.is_small and trial.threads != 8]
    assert not caught_by_check(None, cases, 0)
    assert how_verified(None, op, "f32", 0) == "sampled"
    # This pool and this mask have only one plane.
    cannot_repeat = op in ("flash-attn", "get-rows", "pool2d", "soft-max")
    assert how_verified(None, op, "f32", 0, repeats=True) == (
        "sampled" if cannot_repeat else "full"
    )


@every_op
def test_check_catches_every_fault(op):
    assert missed_by_check(op, in_one_dtype_each(op), 0) == []


@pytest.mark.parametrize("dtype", ["q4_K", "q6_K"])
def test_truncated_activations_are_caught_at_every_seed(dtype):
    fault = "truncates_the_activations_in_blocks_of_256"
    for seed in range(10):
        cases = [trial for trial in trials(seed, ["mul-mat"], [dtype]) if trial.is_small]
        assert caught_by_check(fault, cases, seed), seed


@every_op
def test_measuring_catches_every_fault_that_spoils_a_row(op):
    assert missed_while_measuring(op, in_one_dtype_each(op), 0) == []


@pytest.mark.parametrize("seed", range(10))
def test_sampling_meets_every_row_that_reduces_to_one_element(seed):
    assert not how_verified("repeats_a_middle_row", "sum-rows", "f32", seed)
