"""A model's run: tokens per second and sizes first, and then where the time goes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ggbench.records import totals
from ggbench.records.estimates import Estimate, EstimatePart, ModelFacts
from ggbench.reports import names, sentences, tables
from ggbench.reports.formats import Cell, Sheet
from ggbench.reports.layout import MISSING, Block, Column, Heading, Stacks, Statements, Table
from ggbench.reports.report import RunReport, footer
from ggbench.units import format_bytes, plural, significant

_MOST_LISTED = 6
_SETTINGS: dict[str, Callable[[Estimate], str]] = {
    "dtype": lambda e: e.dtype,
    "kv": lambda e: f"{e.kv_dtype} cache",
    "backend": lambda e: f"{e.backend}:{e.build}" if e.build else e.backend,
    "device": lambda e: e.device or "",
    "threads": lambda e: plural(e.threads, "thread") if e.threads else "",
}
_ESTIMATE_COLUMNS = [
    *("dtype", "kv_dtype", "backend", "build", "device", "threads", "batch", "context"),
    *("tokens_per_s", "weight_bytes", "kv_bytes", "fits"),
]
_CAUTION = (
    "This is an estimate from ops timed alone, with cold weights. It says nothing of a type's "
    "accuracy."
)


@dataclass(frozen=True)
class ModelReport(RunReport):
    @property
    def title(self) -> str:
        model = self._model
        count = model.parameters
        size = f"{significant(count / 1e9)}B" if count >= 1e9 else f"{significant(count / 1e6)}M"
        shared = (
            _SETTINGS[name](self.run.estimates[0])
            for name in _SETTINGS
            if name not in (*self._varying, "dtype", "device")
        )
        devices = dict.fromkeys(case.device_name for case in self.run.cases if case.device_name)
        return ", ".join(
            filter(
                None, [f"{model.name} ({model.architecture}, {size} weights)", *shared, *devices]
            )
        )

    @cached_property
    def sections(self) -> dict[str, list[Estimate]]:
        """Those of one batch and context are compared."""
        found: dict[str, list[Estimate]] = {}
        for each in self.run.estimates:
            batch = "One token" if each.batch == 1 else f"A prompt of {each.batch:,} tokens"
            found.setdefault(f"{batch} in a context of {each.context:,}", []).append(each)
        return found

    def blocks(self, for_sharing: bool) -> list[Block]:
        blocks: list[Block] = [Heading(self.title)]
        for title, estimates in self.sections.items():
            blocks += [Heading(f"{title}:"), self._answers(estimates)]
        blocks.append(Statements([*dict.fromkeys(self._caveats()), *self._model.notes, _CAUTION]))
        for title, estimates in self.sections.items():
            about = "where the time goes" if self._is_timed else "the ops"
            blocks += [Heading(f"{title}, {about}:"), self._shares(estimates)]
            blocks += [stacks] if (stacks := self.stacks(estimates)).bars else []
        blocks.append(Statements(self.method()))
        return blocks + footer(self.run) if for_sharing or self.with_footer else blocks

    def method(self) -> list[str]:
        if any(case.status == "planned" for case in self.run.cases):
            return ["A dry run: nothing was measured."]
        return [sentences.method_sentence(self.run), *sentences.whose_kernels(self.run.cases)]

    def sheet(self) -> Sheet:
        """A row for each op of each estimate."""
        rows: list[dict[str, Cell]] = []
        for estimate in self.run.estimates:
            low, high = estimate.interval or (None, None)
            shared = {name: getattr(estimate, name) for name in _ESTIMATE_COLUMNS}
            shared |= {"interval_low": low, "interval_high": high}
            for part in estimate.parts:
                own = {name: getattr(part, name) for name in ("name", "kind", "count", "seconds")}
                own |= {
                    "share": _share([part], estimate),
                    "measured_on": self._elsewhere(part, estimate) or estimate.backend,
                }
                rows.append({"id": self.run.id, "model": self._model.name} | shared | own)
        return Sheet([*rows[0]] if rows else [], rows)

    def stacks(self, estimates: Sequence[Estimate], with_batch: bool = False) -> Stacks:
        kinds = sorted(
            {part.kind for each in estimates for part in each.parts},
            key=lambda kind: (kind == "other", kind),
        )
        bars = {
            self._label(each, with_batch): [
                _share([p for p in each.parts if p.kind == kind], each) or 0 for kind in kinds
            ]
            for each in estimates
            if each.tokens_per_s
        }
        return Stacks(kinds, bars)

    def troubles(self, *statuses: str) -> list[str]:
        return tables.trouble_notes(
            [row for row in self.rows if row.case.status in statuses], self.rows
        )

    @property
    def _model(self) -> ModelFacts:
        assert self.run.model
        return self.run.model

    @property
    def _is_timed(self) -> bool:
        return any(case.median_s for case in self.run.cases)

    @cached_property
    def _varying(self) -> list[str]:
        values = {name: {*map(of, self.run.estimates)} for name, of in _SETTINGS.items()}
        return [name for name in _SETTINGS if len(values[name] - {""}) > 1] or ["dtype"]

    def _label(self, estimate: Estimate, with_batch: bool = False) -> str:
        batch = [f"(batch {estimate.batch:,}, context {estimate.context:,})"] if with_batch else []
        return " ".join([*(_SETTINGS[name](estimate) for name in self._varying), *batch])

    def _answers(self, estimates: Sequence[Estimate]) -> Table:
        first = estimates[0]

        def against_first(estimate: Estimate) -> str:
            if estimate is first or not (first.tokens_per_s and estimate.tokens_per_s):
                return ""
            ratio = totals.speed(estimate, first, self.run.cases)
            return f"{significant(ratio.value)}x" + (
                f" ({_span(ratio.interval)})" if ratio.interval else ""
            )

        columns = {
            Column("dtype"): [e.dtype for e in estimates],
            **{Column(n): [*map(_SETTINGS[n], estimates)] for n in self._varying if n != "dtype"},
            Column("tokens/s", numeric=True): [
                significant(e.tokens_per_s) if e.tokens_per_s else MISSING for e in estimates
            ],
            Column("95% interval"): [_span(e.interval) if e.interval else "" for e in estimates],
            Column("speed"): [*map(against_first, estimates)],
            Column("weights", numeric=True): [format_bytes(e.weight_bytes) for e in estimates],
            Column("cache", numeric=True): [
                format_bytes(e.kv_bytes) if e.kv_bytes else MISSING for e in estimates
            ],
            Column("fits"): [{True: "yes", False: "no", None: MISSING}[e.fits] for e in estimates],
        }
        return Table.of(columns, keys=len({"dtype", *self._varying}))

    def _shares(self, estimates: Sequence[Estimate]) -> Table:
        by_name = [
            {
                name: [p for p in e.parts if p.name == name]
                for name in dict.fromkeys(p.name for p in e.parts)
            }
            for e in estimates
        ]
        ops = sorted(
            {name: None for each in by_name for name in each},
            key=lambda name: -(_share(by_name[0].get(name, []), estimates[0]) or 0),
        )

        def cell(parts: list[EstimatePart], estimate: Estimate) -> str:
            share, others = (
                _share(parts, estimate),
                {self._elsewhere(p, estimate) for p in parts} - {None},
            )
            text = f"{share:.1%}" if share else MISSING if self._is_timed else ""
            return " ".join(
                filter(None, [text, *(f"on {other}" for other in sorted(map(str, others)))])
            )

        columns = {
            Column("op"): ops,
            Column("calls", numeric=True): [
                f"{max(sum(p.count for p in each.get(name, [])) for each in by_name):,}"
                for name in ops
            ],
            **{
                Column(self._label(e), numeric=True): [cell(own.get(name, []), e) for name in ops]
                for e, own in zip(estimates, by_name, strict=True)
            },
        }
        return Table.of(columns, keys=1)

    def _elsewhere(self, part: EstimatePart, estimate: Estimate) -> str | None:
        """The backend that stood in for the estimate's own."""
        used = None if part.case is None else names.backend_name(self.run.cases[part.case])
        return None if used == _SETTINGS["backend"](estimate) else used

    def _caveats(self) -> Iterator[str]:
        lacking: dict[str, list[Estimate]] = {}
        for estimate in self.run.estimates:
            if estimate.fits is False:
                yield f"{estimate.device} had {format_bytes(estimate.free_bytes or 0)} free."
            if estimate.unaccounted:
                lacking.setdefault(_unaccounted(estimate), []).append(estimate)
        for sentence, estimates in lacking.items():
            who = ", ".join(self._label(each, len(self.sections) > 1) for each in estimates)
            yield sentence if len(estimates) == len(self.run.estimates) else f"{who}: {sentence}"
        if troubles := self.troubles("unsupported", "failed", "wrong", "too_large"):
            yield from troubles
            yield "There is no total where an op has no time."


def _unaccounted(estimate: Estimate) -> str:
    left = Counter(estimate.unaccounted).most_common()
    listed = [f"{name} ({format_bytes(size)})" for name, size in left[:_MOST_LISTED]]
    if rest := left[_MOST_LISTED:]:
        listed.append(f"{len(rest):,} more ({format_bytes(sum(size for _, size in rest))})")
    verdict = "is too much for a total" if totals.misses_much(estimate) else "is left out"
    return f"No op is counted for {', '.join(listed)}. That {verdict}."


def _share(parts: Sequence[EstimatePart], estimate: Estimate) -> float | None:
    """Of what was timed."""
    seconds = math.fsum(part.seconds or 0 for part in parts)
    return seconds / math.fsum(part.seconds or 0 for part in estimate.parts) if seconds else None


def _span(interval: tuple[float, float]) -> str:
    return " to ".join(map(significant, interval))
