"""Tries the catalogue of planted faults on `check` and on measuring.

    python -m tests.verifier_study

That tries ten seeds and writes results/reference/studies/faults.json. The tests try one,
and each fault in one of an op's dtypes.
"""

import json
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from ggbench.backends import kept
from ggbench.backends.registry import Entry
from ggbench.cases.works import read_works
from ggbench.ops import repetition
from ggbench.ops.catalog import trials
from ggbench.ops.declaration import OPS
from ggbench.ops.dtypes import DType
from ggbench.planning.job import CaseError
from ggbench.records.run import Method
from ggbench.worker import selection, session, timing, verify
from ggbench.worker.session import Session
from ggbench.worker.trial import run_trial
from ggbench.worker.verify import WrongResultError
from tests.faults import DTYPES, FAULTS, Planted, applicable
from tests.helpers import job_of

SEEDS = 10
# Masks and tables have many rows. A challenge of the first makes a lazy kernel do all its work.
_MEASURED = {
    "timestep-embedding": {"size": 300, "dim": 40},
    "get-rows": {"shape": "40x400", "rows": 300},
    "rope": {"shape": "40x6x50"},
    "mul-mat": {"shape": "512x40", "batch": 5},
    "flash-attn": {"head_size": 32, "heads": 4, "kv_heads": 2, "context": 20, "batch": 6},
    "soft-max": {"shape": "120x100", "mask": "f16"},
    "sum-rows": {"shape": "60x200"},
}
_BLOCK_ROWS = {"shape": "512x400", "rows": 100}
_last_caught_by = {}  # only to try a fault's likeliest case first


def caught_by_check(fault, cases, seed):
    for trial in sorted(cases, key=lambda trial: trial.about != _last_caught_by.get(fault)):
        job = job_of(trial.outputs, threads=trial.threads or 2, fuses=False, inplace=trial.inplace)
        try:
            run_trial(Planted(fault), job, trial.values, seed)
        except WrongResultError:
            _last_caught_by[fault] = trial.about
            return True
    return False


def missed_by_check(op, faults, seed):
    small = sorted(
        (t for t in trials(seed, [op], DTYPES) if t.is_small), key=lambda t: t.graph.input_bytes
    )
    return [
        (fault, dtype)
        for fault, dtype in faults
        if not caught_by_check(fault, (t for t in small if t.dtype is dtype), seed)
    ]


def how_verified(fault, op, dtype, seed, repeats=False):
    """One round, with limits so low that this small result is verified as a large one is.

    That is by sampling, or if it `repeats` and the op allows, in full. None means wrong.
    """
    given = {"dtype": dtype} | _MEASURED.get(op, {"shape": "120x100"})
    if DType(dtype).is_quantised and op in ("cast", "get-rows"):
        given |= {"shape": "512x24", "dtype": f"{dtype}:f32"} if op == "cast" else _BLOCK_ROWS
    (work,) = read_works(OPS[op], given)
    worker, graph = Session(), work.graph
    half = graph.results[0].elements // 2 * max(1, graph.reference_reads // 9)
    with (
        mock.patch.object(session, "REFERENCE_ELEMENTS", half if repeats else 10),
        mock.patch.multiple(repetition, _USUAL_PART=1, _SHORT_PERIOD=100),
        mock.patch.object(verify, "_WINDOW", 1024 if repeats else 64),
        mock.patch.object(selection, "_SEEDED_WINDOWS", 1),
        mock.patch.object(timing, "MIN_SAMPLE_S", 0),
        mock.patch("gc.disable"),
        mock.patch.object(kept, "kept", None),  # else `check` would skip what this round has seen
    ):
        try:
            worker.load(Entry("planted", "tests.faults:Planted", arguments=(fault,)))
            worker.set_up(job_of(work.graph.outputs), Method(samples=3, seed=seed))
            worker.timer.warm_up()
            worker.timer._short = False  # as for a large case, with no opening call
            for count in range(3):
                worker.sample(count == 2, others_waiting=False)
            return worker.call(Session.finish).readings["verified"]
        except CaseError as error:
            if error.status != "wrong":
                raise
            return None


def missed_while_measuring(op, faults, seed):
    whole = [(fault, dtype) for fault, dtype in faults if FAULTS[fault].whole_row]
    return [
        (fault, dtype)
        for fault, dtype in whole
        if any(how_verified(fault, op, dtype, seed, repeats) for repeats in (False, True))
    ]


def counts_at(seed):
    counts = Counter()
    for op in OPS:
        faults = applicable(op)
        missed = missed_by_check(op, faults, seed), missed_while_measuring(op, faults, seed)
        whole = sum(FAULTS[fault].whole_row for fault, _ in faults)
        counts.update(checked=len(faults), caught_by_check=len(faults) - len(missed[0]))
        counts.update(measured=whole, caught_while_measuring=whole - len(missed[1]))
        if any(missed):
            print(f"seed {seed}, {op}: missed {missed}", flush=True)
    return counts


def main():
    with ProcessPoolExecutor() as pool:
        counts = sum(pool.map(counts_at, range(SEEDS)), Counter())
    summary = {"faults": len(FAULTS), "seeds": SEEDS, **counts}
    Path("results/reference/studies/faults.json").write_text(json.dumps(summary) + "\n")
    print(summary)


if __name__ == "__main__":
    main()
