"""How often are verdicts wrong? Repeats whole runs.

    python scripts/verdict_study.py [STUDY ...]

It writes results/reference/studies/STUDY.json, and takes about ten minutes.
"""

import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from ggbench import ops
from ggbench.backends import registry
from ggbench.backends.cpu.backend import CpuBackend, CpuProgram
from ggbench.backends.cpu.target import Target
from ggbench.backends.cpu.tuning import Tuning
from ggbench.backends.devices import Device
from ggbench.backends.ggml.locate import default_library
from ggbench.backends.protocol import Program
from ggbench.backends.registry import Entry
from ggbench.cases.case import Case
from ggbench.cases.request import read_request
from ggbench.listener import Listener
from ggbench.measuring.measurement import Measurement
from ggbench.ops.graph import Graph
from ggbench.ops.planner import Plan
from ggbench.ops.work import Work
from ggbench.planning.schedule import Schedule
from ggbench.reports.machine import machine_sentence

SHAPE = 4096, 1024
SLOWDOWN = 0.10


class SlowedProgram(CpuProgram):
    """Each call really lasts 10% longer: it spins for a tenth of the time that its work took."""

    def allocate(self) -> None:
        super().allocate()
        work = self.run

        def slowed() -> None:
            start = time.perf_counter()
            work()
            end = start + (time.perf_counter() - start) * (1 + SLOWDOWN)
            while time.perf_counter() < end:
                pass

        self.run = slowed


class SlowedBackend(CpuBackend):
    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        return SlowedProgram(plan, Target.host(), Tuning.for_host(threads))


def study(name: str, entries: list[Entry], trials: int, rounds: int) -> None:
    graph = Graph.of(ops.add(ops.tensor("f32", SHAPE), ops.tensor("f32", SHAPE)))
    cases = [Case.of(Work.of(graph), entry, device="cpu") for entry in entries]
    request = read_request(cases, {"rounds": rounds})
    verdicts: Counter[str] = Counter()
    ratios = []
    for trial in range(1, trials + 1):
        run = Measurement(Schedule.of(request, Listener()), Listener(), None).run()
        verdicts[str(run.comparisons[0].verdict)] += 1
        ratios.append(round(run.comparisons[0].time_ratio, 4))
        print(f"{name}: {trial} of {trials}, {dict(verdicts)}", flush=True)
    summary = {"trials": trials, "rounds": rounds, "verdicts": verdicts, "time_ratios": ratios}
    summary["machine"] = machine_sentence(run.environment)
    Path(f"results/reference/studies/{name}.json").write_text(json.dumps(summary) + "\n")


def main() -> None:
    wanted, cpu = sys.argv[1:] or ["equal", "slowed", "equal-ggml"], registry.BACKENDS["cpu"]
    if "equal" in wanted:
        study("equal", [cpu, cpu], trials=60, rounds=5)
    if "slowed" in wanted:  # workers import this file by its name
        study("slowed", [cpu, Entry("slowed", "verdict_study:SlowedBackend")], trials=30, rounds=10)
    if "equal-ggml" in wanted:
        with tempfile.TemporaryDirectory() as folder:
            library = default_library()
            copies = [shutil.copytree(library.parent, Path(folder, n, "lib")) for n in "ab"]
            builds = [registry.ggml_build(c.parent.name, str(c / library.name)) for c in copies]
            study("equal-ggml", builds, trials=20, rounds=5)


if __name__ == "__main__":
    main()
