"""How often are verdicts right, and how long do they take? Repeats whole runs with the defaults.

    python scripts/verdict_study.py CHECKOUT [STUDY ...] [--trials N] [--neighbour] [--more]

CHECKOUT is a git checkout of ggml or llama.cpp, which is built with and without planted slowdowns.
The builds are kept in a folder `cache` beside it.
The results go to results/reference/studies/verdicts.json. Run nothing else meanwhile.
"""

import argparse
import json
import multiprocessing
import random
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ggbench.listener import Listener
from ggbench.measuring.environment import capture_environment
from ggbench.planning.schedule import Schedule
from ggbench.reports.machine import machine_sentence
from ggbench.review.builds import BuildCache
from ggbench.review.checkout import Checkout
from ggbench.review.judgement import Judgement
from ggbench.review.own_race import OwnRace
from ggbench.review.preparing import Builds, Question
from ggbench.review.record import Review

STUDIES = Path(__file__).parents[1] / "results/reference/studies"
Summary = dict[str, Any]
WORKS = [
    "add --shape 4096x128 --dtype f16",
    "rms-norm --shape 4096x128 --dtype f32",
    "mul-mat --shape 4096x2048 --dtype q8_0",
    "soft-max --shape 1024x256 --dtype f32",
    "silu --shape 4096x32 --dtype f32",
]
_PLANTED_FILE, _CALL = "src/ggml-cpu/ggml-cpu.cpp", b"return ggml_graph_compute(cgraph, &cplan);"
_SPIN = """if (!({condition})) return ggml_graph_compute(cgraph, &cplan);
    const auto start = std::chrono::steady_clock::now();
    const auto status = ggml_graph_compute(cgraph, &cplan);
    const auto end = start + (std::chrono::steady_clock::now() - start) * ({factor});
    while (std::chrono::steady_clock::now() < end) {{}}
    return status;"""
_PLANTS = {
    "none": _CALL.decode(),
    "comment": f"{_CALL.decode()} // a comment",
    "every op": _SPIN.format(condition="true", factor=1.03),
    "one op": _SPIN.format(
        condition="ggml_graph_node(cgraph, -1)->op == GGML_OP_NORM", factor=1.08
    ),
}


def copy_in_bursts() -> None:
    """Copy memory for 50 ms at a time, a third of the time."""
    source, target = np.ones((2, 32 << 20), np.uint8)
    while True:
        end = time.monotonic() + 0.05
        while time.monotonic() < end:
            np.copyto(target, source)
        time.sleep(random.expovariate(1 / 0.1))


@contextmanager
def neighbour() -> Iterator[None]:
    process = multiprocessing.Process(target=copy_in_bursts, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()


@cache
def build(checkout: Path, plant: str) -> Path:
    sources = Checkout.around(checkout).at("HEAD", plant)
    text = sources.files[name := sources.prefix + _PLANTED_FILE]
    if _CALL not in text:
        sys.exit(f"{_PLANTED_FILE} has changed, so no slowdown can be planted.")
    planted = b"#include <chrono>\n" + text.replace(_CALL, _PLANTS[plant].encode())
    sources = replace(sources, files=sources.files | {name: planted})
    return BuildCache(checkout.parent / "cache", [], Listener()).build(sources)


def command(line: str) -> Summary:
    words = [sys.executable, "-m", "ggbench", *shlex.split(line), "--no-save", "--json"]
    done = subprocess.run(words, capture_output=True, check=True)
    (found,) = json.loads(done.stdout)["comparisons"]
    return {"outcome": found["verdict"], "time_ratio": round(found["time_ratio"], 4)}


def race(builds: dict[str, Path], number: int) -> Summary:
    libraries = (f"--ggml-lib {name}={shlex.quote(str(path))}" for name, path in builds.items())
    return command(f"{WORKS[number % len(WORKS)]} --backend ggml {' '.join(libraries)}")


def ours_against_itself(builds: dict[str, Path], number: int) -> Summary:
    return command(f"{WORKS[number % len(WORKS)]} --backend cpu,cpu")


def review(builds: dict[str, Path], number: int) -> Summary:
    """Race our own ops as a review does, with its defaults."""
    request = Question("ggml", 0.05, {}, "").request(builds, Listener())
    base, change = Builds.given({"ggml_lib": builds}).sides
    record = Review(base=base, change=change, cmake_arguments=[], threshold=0.05)
    schedule = Schedule.of(request, Listener())
    run = OwnRace(schedule, Listener(), record.threshold).run()
    judgement = Judgement(run, record)
    named = {run.cases[each.case].op for each in judgement.those("too slow", "looks too slow")}
    outcome = judgement.verdict + (f" for {', '.join(sorted(named))}" if named else "")
    undecided = [run.cases[each.case].op for each in judgement.those("open")]
    return {"outcome": outcome, "undecided": undecided, "comparisons": len(run.comparisons)}


# Each has its trials, what is planted in the second build, and one trial.
RACES: dict[str, tuple[int, str, Callable[[dict[str, Path], int], Summary]]] = {
    "equal": (40, "comment", race),
    "slowed": (40, "every op", race),
    "ours": (40, "none", ours_against_itself),
    "review-equal": (10, "comment", review),
    "review-slowed": (10, "one op", review),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("studies", nargs="*", default=[*RACES], help=", ".join(RACES))
    parser.add_argument("--trials", type=int)
    parser.add_argument("--neighbour", action="store_true", help="beside a noisy process")
    parser.add_argument("--more", action="store_true", help="add to the trials that are saved")
    options, path = parser.parse_args(), STUDIES / "verdicts.json"
    if unknown := set(options.studies) - set(RACES):
        parser.error(f"no such study: {', '.join(unknown)}")
    saved = json.loads(path.read_text()) if path.exists() else {}
    machines = saved.get("machines", []) if options.more else []
    saved["machines"] = [*dict.fromkeys([*machines, machine_sentence(capture_environment())])]
    own = saved.setdefault("neighbour" if options.neighbour else "idle", {})
    for name in options.studies:
        count, plant, trial = RACES[name]
        checkout = options.checkout.resolve()
        builds = {"old": build(checkout, "none"), "new": build(checkout, plant)}
        results = own[name] = own.get(name, []) if options.more else []
        with neighbour() if options.neighbour else nullcontext():
            for _ in range(options.trials or count):
                start, result = time.monotonic(), trial(builds, len(results))
                results.append(result | {"seconds": round(time.monotonic() - start, 1)})
                print(name, results[-1], flush=True)
                path.write_text(json.dumps(saved) + "\n")


if __name__ == "__main__":
    main()
