import pytest
from msgspec.structs import replace

from ggbench.measuring.recording import _with_ceiling
from tests.runs import case


def test_a_jump_in_the_machines_speed_does_not_move_the_share():
    """The machine halves its speed just before the case's middle sample, but after the copy's."""
    ours = replace(case(rounds=3), samples_s=[[5, 5, 5], [5, 10, 10], [10, 10, 10]])
    copy = replace(case(rounds=3), samples_s=[[4, 4, 4], [4, 4, 8], [8, 8, 8]])
    assert _with_ceiling(ours, copy).ceiling_share == pytest.approx(0.8)
