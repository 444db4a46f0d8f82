"""How often are verdicts wrong? Repeats whole runs with the default options.

    python scripts/verdict_study.py [STUDY ...] [--trials N]

Each study writes results/reference/studies/STUDY.json. Run nothing else meanwhile.
"""

import argparse
import json
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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
from ggbench.records import stats
from ggbench.records.deciding import Decision
from ggbench.records.gate import Gate
from ggbench.records.judge import Policy, judge
from ggbench.records.run import Run
from ggbench.reports.machine import machine_sentence

STUDIES = Path(__file__).parents[1] / "results/reference/studies"
SLOWDOWN = GATE = 0.05
SUITE_PAIRS, SIMULATED_TRIALS = 20, 5000
CPU = BACKENDS["cpu"]
SLOWED = Entry("slowed", "verdict_study:SlowedBackend")  # workers import this file by its name
Summary = dict[str, Any]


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
    slowdown = SLOWDOWN

    def prepare(self, plan: Plan, device: Device, threads: int) -> Program:
        program = SlowedProgram(plan, Target.host(), Tuning.for_host(threads))
        program.slowdown = self.slowdown
        return program


def race(other: Entry, sizes: Sequence[int], gate: float | None = None, **options: int) -> Run:
    graphs = [Graph.of(ops.add(*(ops.tensor("f32", (size,)) for _ in "ab"))) for size in sizes]
    cases = [Case.of(Work.of(g), entry, device="cpu") for g in graphs for entry in (CPU, other)]
    schedule = Schedule.of(read_request(cases, options), Listener())
    return Measurement(schedule, Listener(), None, gate).run()


def repeated(trials: int, trial: Callable[[], tuple[Run, str]]) -> Summary:
    outcomes: Counter[str] = Counter()
    rounds, seconds = [], []
    for _ in range(trials):
        start = time.monotonic()
        run, outcome = trial()
        outcomes[outcome] += 1
        rounds.append(run.settings.rounds)
        seconds.append(round(time.monotonic() - start, 1))
        print(dict(outcomes), f"{rounds[-1]} rounds, {seconds[-1]} s", flush=True)
    machine = machine_sentence(run.environment)
    return {"outcomes": outcomes, "rounds": rounds, "seconds": seconds, "machine": machine}


def one_pair(other: Entry) -> tuple[Run, str]:
    run = race(other, [4 << 20])
    return run, str(run.comparisons[0].verdict)


def gated_suite() -> tuple[Run, str]:
    run = race(CPU, [n << 18 for n in range(1, SUITE_PAIRS + 1)], GATE)
    pairs = [(c.baseline, c.case) for c in run.comparisons]
    result = Gate(slower=GATE).apply(run.cases, pairs, run.comparisons)
    return run, "tripped" if result.findings else "undecided" if result.undecided else "passed"


def record_noise(rounds: int) -> Summary:
    """Each round's log ratio of equal code, and the rounds that fit the default time."""
    start = time.monotonic()
    run = race(CPU, [4 << 20], rounds=rounds, samples=30)
    sides = zip(*(case.samples_s for case in run.cases), strict=True)
    return {
        "log_ratios": [round(stats.round_log_ratio(*samples), 5) for samples in sides],
        "rounds_a_minute": int(60 * rounds / (time.monotonic() - start)),
    }


def simulate(trials: int) -> Summary:
    """Draws stretches of the recorded rounds, since neighbours may share a disturbance."""
    noise, chance = json.loads((STUDIES / "noise.json").read_text()), random.Random(0)
    logs, most = noise["log_ratios"], noise["rounds_a_minute"]

    def decide(slowdown: float, pairs: int, rounds: int, gate: float | None = None) -> Decision:
        decision = Decision(pairs, Policy(gate))
        for number in range(rounds):
            if number % 5 == 0:
                start = chance.randrange(len(logs))
            decision.add(number, logs[(start + number) % len(logs)] + math.log1p(slowdown))
            if decision.is_done:
                break
        return decision

    def suite() -> str:
        decisions = (
            decide(0, SUITE_PAIRS, 2 * most // SUITE_PAIRS, GATE) for _ in range(SUITE_PAIRS)
        )
        standings = {
            judge(d.ratio.value, d.ratio.interval, d.policy, not d.is_unconfirmed).standing
            for d in decisions
        }
        if "too slow" in standings:
            return "tripped"
        return "passed" if standings == {"within"} else "undecided"

    return {
        "equal": Counter(decide(0, 1, most).ruling.verdict for _ in range(trials)),
        "slowed": Counter(decide(SLOWDOWN, 1, most).ruling.verdict for _ in range(trials)),
        "suite": Counter(suite() for _ in range(trials)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    studies: dict[str, tuple[int, Callable[[int], Summary]]] = {
        "equal": (30, lambda trials: repeated(trials, lambda: one_pair(CPU))),
        "slowed": (20, lambda trials: repeated(trials, lambda: one_pair(SLOWED))),
        "suite": (20, lambda trials: repeated(trials, gated_suite)),
        "noise": (200, record_noise),
        "simulated": (SIMULATED_TRIALS, simulate),
    }
    parser.add_argument("studies", nargs="*", default=[*studies], help=", ".join(studies))
    parser.add_argument("--trials", type=int)
    options = parser.parse_args()
    if unknown := set(options.studies) - set(studies):
        parser.error(f"no such study: {', '.join(unknown)}")
    for name in options.studies:
        trials, study = studies[name]
        print(name, text := json.dumps(study(options.trials or trials)), flush=True)
        (STUDIES / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
