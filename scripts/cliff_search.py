"""Races our CPU kernels against the fastest peer on seeded, ordinary cases of every op.

    python scripts/cliff_search.py [--cases N] [--seed N] [--ggml-lib DIR] [--op LIST]

With the default cases, seed and peers it writes results/reference/studies/cliffs.json, from which
the performance page takes "Where we lose". Run nothing else meanwhile.
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

from ggbench import ops
from ggbench.backends.blocks import FORMATS
from ggbench.backends.registry import Entry
from ggbench.cases.expand import expand
from ggbench.listener import Listener
from ggbench.measuring.round import LoneSeat, Round
from ggbench.ops.declaration import OPS, Op
from ggbench.ops.definitions.pooling import Pool
from ggbench.ops.dtypes import FLOATS, DType
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.expression import Expression
from ggbench.ops.graph import Graph
from ggbench.ops.tensors import Tensor, format_shape
from ggbench.ops.work import Work, spell_param
from ggbench.planning.job import Job
from ggbench.planning.placement import place
from ggbench.planning.probe import Prober
from ggbench.process import Worker
from ggbench.records import stats
from ggbench.records.run import Method
from ggbench.worker.result import Result

RESULT = Path(__file__).parents[1] / "results/reference/studies/cliffs.json"
CASES, SEED, PEERS = 200, 14, "torch,torch-compile,ggml"
_ROWS = 3, 8, 31, 40, 64, 80, 96, 128, 197, 256, 320, 512, 768, 1000, 1536, 4096, 4097, 11008, 32000
_MODEL_WIDTHS = 768, 1536, 2048, 3072, 3584, 4096, 5120, 11008
_CHAINS = "silu(a*b+c)", "gelu(a+b)*c", "rms_norm(a+b)*c", "norm(a)*b+c", "a/sum_rows(exp(a))"
_SAMPLES, _DOUBTFUL_BELOW, _ROUNDS_IF_DOUBTFUL = 7, 1.0, 5
LARGE_LEAD = 10
_CLOSE_PEER = 1.2  # a slower one will not turn out to be the fastest
Samples: TypeAlias = dict[str, Sequence[float]]  # of one round, by backend


def random_shape(chance: random.Random) -> list[int]:
    """Of 4K to 16M elements."""
    row, middle = chance.choice(_ROWS), chance.choice((1, 1, 7, 12, 32, 100))
    last = max(1, round(2 ** chance.uniform(12, 24) / row / middle))
    return [row, middle, last] if middle > 1 else [row, last]


def random_tensor(
    chance: random.Random, dtype: DType, shape: Sequence[int], views: float = 0.25
) -> Tensor:
    """A view swaps heads and tokens, as attention does, or less often is a transpose."""
    lengths = [*shape, 1, 1, 1][:4]
    axes = chance.choice([(0, 2, 1, 3), (0, 2, 1, 3), (1, 0, 2, 3)])
    view = ops.permute(ops.tensor(dtype, [lengths[axis] for axis in axes]), axes)
    return view if chance.random() < views and not view.is_contiguous else ops.tensor(dtype, shape)


def random_operand(chance: random.Random, x: Tensor) -> Tensor:
    """As large as `x`, or a row, a column, a matrix or a number that is broadcast over it."""
    shape = chance.choice([x.shape, x.shape, x.shape[:1], (1, *x.shape[1:]), x.shape[:2], (1,)])
    return random_tensor(chance, chance.choice([x.dtype] * 4 + [DType.F32]), shape, views=0.1)


def random_use(chance: random.Random, op: type[Op], x: Tensor) -> Tensor:
    length, rows, *_ = x.shape
    if op.name == "cast":
        return ops.cast(x, chance.choice([dtype for dtype in FLOATS if dtype is not x.dtype]))
    if op.name == "mul-mat":
        dtype, length = chance.choice([*FLOATS, *FORMATS]), chance.choice(_MODEL_WIDTHS)
        weights = ops.tensor(dtype, (length, max(8, x.elements // length)))
        return ops.mul_mat(weights, ops.tensor("f32", (length, chance.choice((1, 1, 2, 3, 4, 8)))))
    if op.name == "flash-attn":
        size, kv_heads = chance.choice((64, 96, 128, 256)), chance.choice((1, 2, 8))
        heads, queries = kv_heads * chance.choice((1, 4, 7)), chance.choice((1, 1, 2, 8))
        context = max(256, x.elements // size // kv_heads // 256 * 256)
        k, v = (ops.tensor(x.dtype, (size, context, kv_heads)) for _ in "kv")
        q, mask = ops.tensor("f32", (size, queries, heads)), ops.tensor("f16", (context, queries))
        return ops.flash_attn(q, k, v, mask)
    if op.name == "cont":
        axes = chance.choice([(1, 0, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3), (2, 0, 1, 3)])
        return ops.cont(ops.permute(x.storage, axes))
    if op.name == "get-rows":
        table = ops.tensor(x.dtype, (length, x.elements // length))
        return ops.get_rows(
            table, ops.tensor("i32", [min(table.shape[1], chance.choice((1, 512, 4096)))])
        )
    if op.name == "rope":
        size, heads = chance.choice((64, 80, 96, 128, 256)), chance.choice((1, 8, 32))
        x = random_tensor(chance, x.dtype, (size, heads, max(1, x.elements // size // heads)))
        dims, mode = size // chance.choice((1, 1, 2)), chance.choice(("normal", "neox"))
        return ops.rope(x, ops.tensor("i32", [x.shape[2]]), dims, mode)
    if op.name == "soft-max" and chance.random() < 0.5:
        return ops.soft_max(x, ops.tensor("f16", (length, rows)), 0.125)
    if op.name == "timestep-embedding":
        dim = chance.choice((128, 256, 320, 1280))
        return ops.timestep_embedding(ops.tensor("f32", [max(1, x.elements // dim)]), dim)
    if issubclass(op, Pool):
        x, mode = x.storage, chance.choice(("avg", "max"))
        size = min(chance.choice((2, 2, 3, 3, 5, 7)), *x.shape[: 1 + (op.name == "pool2d")])
        window = size, chance.choice((size, size, 1, 2)), chance.choice((0, 0, size // 2))
        if op.name == "pool1d":
            return ops.pool_1d(x, mode, *window)
        return ops.pool_2d(x, mode, *(each for each in window for _axis in range(2)))
    if issubclass(op, Elementwise) and op.name in ("add", "sub", "mul", "div"):
        return op()(x, random_operand(chance, x))
    return op.typical(x)[0]


def random_cases(seed: int, count: int) -> Iterator[tuple[str, Work]]:
    """Our ops and the chains take turns. A case depends on its seed and its number only."""
    kinds = [*OPS, *_CHAINS]
    for number in range(count):
        chance, kind = random.Random(f"{seed} {number}"), kinds[number % len(kinds)]
        x = random_tensor(chance, chance.choice([*FLOATS, DType.F32]), random_shape(chance))
        if kind in OPS:
            work = Work.of(Graph.of(random_use(chance, OPS[kind], x)))
            given = (f"{key} {spell_param(kind, key, v)}" for key, v in work.params.items())
            yield ", ".join([kind, format_shape(work.shape), *given]), work
        else:
            inputs = {"a": x.storage}
            for name in "bc":
                operand = random_operand(chance, x.storage)
                inputs[name] = ops.tensor(operand.dtype, operand.shape)
            expression = Expression(kind)
            shapes = (f"{n} {format_shape(inputs[n].shape)}" for n in expression.names)
            yield ", ".join([kind, *shapes]), Work.of(Graph.of(expression.build(inputs)))


class Racer:
    def __init__(self, given: dict[str, object]) -> None:
        self._given, self._prober = given, Prober(Listener())
        # Each serves case after case, since torch's compiler takes long to start.
        self._workers: dict[Entry, Worker] = {}
        self.versions: dict[str, str] = {}

    def race(self, work: Work) -> dict[str, Any]:
        """A loss or a large lead gets more rounds, so that noise alone does not list it."""
        ours, *peers = place(expand([work], self._given), self._prober)
        jobs = [ours, *(peer for peer in peers if peer.refusal is None)]
        if jobs == [ours]:
            return {"peer": "no peer runs it"}
        self.versions |= {name: version for job in jobs for name, version in job.versions.items()}
        start, backend = time.perf_counter(), ours.entry.load()
        backend.prepare(ours.plan, ours.on, ours.threads).close()
        found: dict[str, Any] = {"compile_s": round(time.perf_counter() - start, 2)}
        rounds = [self._samples(jobs)]
        speeds = _speeds(rounds)
        if not _DOUBTFUL_BELOW <= (speed := min(speeds.values())) <= LARGE_LEAD:
            close = [name for name in speeds if speeds[name] < _CLOSE_PEER * max(1, speed)]
            jobs = [job for job in jobs if job is ours or job.entry.name in close]
            rounds += [self._samples(jobs) for _ in range(_ROUNDS_IF_DOUBTFUL - 1)]
            speeds = _speeds(rounds)
        peer = min(speeds, key=speeds.__getitem__)
        peer_s = statistics.median(chain(*(samples.get(peer, []) for samples in rounds)))
        found |= {"peer": peer, "peer_s": float(f"{peer_s:.3g}"), "speed": round(speeds[peer], 3)}
        return found | {"rounds": len(rounds)}

    def close(self) -> None:
        self._prober.close()
        for worker in self._workers.values():
            worker.close(quietly=True)

    def _samples(self, jobs: Sequence[Job]) -> Samples:
        """Measure one verified round."""
        turns = Round([self._seat(index, job) for index, job in enumerate(jobs)], _SAMPLES, 0)
        turns.run(lambda _: None)
        samples: Samples = {}
        for index, result in turns.results.items():
            if not isinstance(result, Result):
                raise SystemExit(f"{jobs[index].entry.title}: {result.status}: {result}")
            samples[jobs[index].entry.name] = result.samples_s
        return samples

    def _seat(self, index: int, job: Job) -> LoneSeat:
        def take() -> Worker:
            return self._workers.pop(job.entry, None) or Worker(job.entry, lambda _: None)

        def keep(worker: Worker) -> None:
            self._workers[job.entry] = worker

        return LoneSeat(index, job, Method(samples=_SAMPLES), None, take, keep)


def _speeds(rounds: Sequence[Samples]) -> dict[str, float]:
    """Give each peer's time over ours, as the median of the rounds that it ran in."""

    def speed(peer: str) -> float:
        logs = (stats.round_log_ratio(r["cpu"], r[peer]) for r in rounds if peer in r)
        return math.exp(statistics.median(logs))

    return {name: speed(name) for name in rounds[0] if name != "cpu"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=CASES)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--peers", default=PEERS)
    parser.add_argument("--op", help="only the cases of these ops; graph is the chains")
    parser.add_argument("--ggml-lib")
    options = parser.parse_args()
    library = options.ggml_lib and f"peer={options.ggml_lib}"
    cases = []
    with closing(
        Racer({"backend": f"cpu,{options.peers}", "device": "cpu", "ggml_lib": library})
    ) as racer:
        for title, work in random_cases(options.seed, options.cases):
            if not options.op or work.op in options.op.split(","):
                cases.append({"case": title, "dtype": work.dtype, **racer.race(work)})
                print(*cases[-1].values(), sep="  ", flush=True)
    if (options.cases, options.seed, options.peers, options.op) == (CASES, SEED, PEERS, None):
        lines = ",\n".join(map(json.dumps, cases))
        RESULT.write_text(f'{{"versions": {json.dumps(racer.versions)}, "cases": [\n{lines}]}}\n')


if __name__ == "__main__":
    main()
