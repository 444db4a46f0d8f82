import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from ggbench.model.turns import TurnTaker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
# It prints each moment at which it finds itself running.
TICKS = """
import sys, time
moments = []
for _ in range(100):
    time.sleep(0.002)
    moments.append(time.monotonic())
print(*moments, flush=True)
sys.exit("the end")
"""


def test_programs_take_turns_and_are_charged_only_their_own():
    with ThreadPoolExecutor(1) as processor, ThreadPoolExecutor(2) as sides:
        takers = [TurnTaker(processor) for _ in range(2)]
        done = [*sides.map(lambda each: each.run([sys.executable, "-c", TICKS], None), takers)]
    assert [(each.returncode, each.stderr) for each in done] == [(1, "the end\n")] * 2
    moments = [[*map(float, each.stdout.split())] for each in done]
    order = [side for _, side in sorted((t, n) for n in (0, 1) for t in moments[n])]
    assert 2 <= sum(a != b for a, b in pairwise(order)) <= 60
    elapsed_s = moments[0][-1] - moments[0][0]
    assert 0 < takers[0].running_s(0, elapsed_s) < elapsed_s - 0.025


def test_a_program_that_hangs_is_ended():
    with ThreadPoolExecutor(1) as processor, pytest.raises(subprocess.TimeoutExpired):
        TurnTaker(processor).run(["sleep", "60"], 0.1)
