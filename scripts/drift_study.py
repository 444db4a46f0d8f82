"""Can two saved runs be compared? Repeats whole runs, idle and beside a busy process.

    python scripts/drift_study.py [--trials N]

It writes results/reference/studies/drift.json. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice

from verdict_study import STUDIES, Summary

from ggbench import ops
from ggbench.backends.cpu.backend import CpuBackend, CpuProgram
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.devices import Device
from ggbench.backends.protocol import Program
from ggbench.backends.registry import BACKENDS, Entry
from ggbench.cases.case import Case
from ggbench.cases.request import read_request
from ggbench.listener import Listener
from ggbench.measuring.measurement import Measurement
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.work import Work
from ggbench.planning.schedule import Schedule
from ggbench.records.compare import match_runs
from ggbench.records.gate import Gate
from ggbench.records.history import series_in
from ggbench.records.run import Run
from ggbench.records.yardstick import USUAL_DRIFT
from ggbench.reports.drift import machine_differences
from ggbench.reports.machine import machine_sentence

CPU = BACKENDS["cpu"]
# Workers import this file by its name.
SLOWED, MUCH_SLOWED = (
    Entry(CPU.name, "drift_study:SlowedBackend", arguments=(share,)) for share in ("0.1", "0.25")
)
GATE = Gate(slower=0.05)
NIGHTS, STEP_AT = 30, 20


class SlowedProgram(CpuProgram):
    """Each call really lasts longer: it spins for a share of the time that its work took."""

    slowdown: float

    def allocate(self) -> None:
        super().allocate()
        work, factor = self.run, 1 + self.slowdown

        def slowed() -> None:
            start = time.perf_counter()
            work()
            end = start + (time.perf_counter() - start) * factor
            while time.perf_counter() < end:
                pass

        self.run = slowed


class SlowedBackend(CpuBackend):
    def __init__(self, slowdown: str) -> None:
        self._slowdown = float(slowdown)

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        program = SlowedProgram(plan, Target.host(), Tuning.for_host(threads))
        program.slowdown = self._slowdown
        return program


def works() -> list[Work]:
    """Some are bound by memory and some by arithmetic, in the cache and out of it."""
    large, small = (ops.tensor("f32", (4096, rows)) for rows in (4096, 256))
    other = ops.tensor("f32", large.shape)
    outputs = [large + other, ops.silu(small), ops.gelu(large), ops.rms_norm(small)]
    return [Work.of(Graph.of(output)) for output in outputs]


def measured(work: Work, entry: Entry = CPU) -> Run:
    request = read_request([Case.of(work, entry, device="cpu")], {})
    return Measurement(Schedule.of(request, Listener()), Listener(), None).run()


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def trial(work: Work) -> dict[str, Run]:
    runs = {"first": measured(work), "equal": measured(work), "slowed": measured(work, SLOWED)}
    with busy_process():
        return runs | {"busy": measured(work)}


def outcomes(trials: Sequence[dict[str, Run]], other: str, drift: float | None) -> Summary:
    """Compare each trial's first run with another of its runs, as `ggbench compare` does."""
    matchings = [match_runs([runs["first"], runs[other]], {}, drift) for runs in trials]
    gates = (GATE.apply(each.cases, each.pairs, each.comparisons) for each in matchings)
    return {
        "verdicts": Counter(each.comparisons[0].verdict for each in matchings),
        "gate": Counter(gate.verdict for gate in gates),
        "machine_named": sum(bool(machine_differences(each, ["a", "b"])) for each in matchings),
        "time_ratios": [each.comparisons[0].time_ratio for each in matchings],
        "allowances": [each.drift(each.pairs[0]).slower for each in matchings],
    }


def nightly_steps(slowed: Entry) -> list[int]:
    """Measure a series of runs whose code slows at one of them. Give the runs that are marked."""
    runs = [measured(works()[0], slowed if n >= STEP_AT else CPU) for n in range(1, NIGHTS + 1)]
    return [level.runs[0] + 1 for level in series_in(runs)[0].levels[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    count = parser.parse_args().trials
    trials = [trial(work) for work in islice(cycle(works()), count)]
    summary = {
        "machine": machine_sentence(trials[0]["first"].environment),
        **{
            rule: {other: outcomes(trials, other, drift) for other in ("equal", "slowed", "busy")}
            for rule, drift in (("yardstick", None), ("flat", USUAL_DRIFT))
        },
        "marked": nightly_steps(MUCH_SLOWED),
    }
    (STUDIES / "drift.json").write_text(json.dumps(summary, indent=1) + "\n")


if __name__ == "__main__":
    main()
