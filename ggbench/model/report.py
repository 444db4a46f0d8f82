"""A model's run: the speeds, the sizes, the answer, and why it is that speed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ggbench.model.record import DeviceMemory, Estimate, ModelFacts
from ggbench.records.case import CaseRecord
from ggbench.records.pairing import compare_in_run
from ggbench.reports import names
from ggbench.reports.changes import Change
from ggbench.reports.formats import Cell, Sheet
from ggbench.reports.layout import MISSING, Block, Column, Heading, Statements, Table
from ggbench.reports.report import JobReport, footer
from ggbench.reports.tables import status_word
from ggbench.units import MIB, format_bytes, format_mib, plural, significant

_SETTINGS: dict[str, Callable[[Estimate], str]] = {
    "dtype": lambda e: e.dtype,
    "cache": lambda e: f"{e.kv_dtype} cache",
    "build": lambda e: f"{e.backend}:{e.build}" if e.build else e.backend,
    "device": lambda e: e.device or "",
    "threads": lambda e: plural(e.threads, "thread") if e.threads else "",
}
_SHEET_COLUMNS = [
    *("dtype", "kv_dtype", "backend", "build", "device", "threads", "batch", "context"),
    *("tokens_per_s", "weight_bytes", "kv_bytes", "fits"),
]
_MORE_SHEET_COLUMNS = ["scaled", "attention_share", "file_bytes", "compute_bytes", "split"]
_MOST_OF_THE_WEIGHTS = 0.98
_RATES_AGREE_WITHIN = math.log(1.05)


@dataclass(frozen=True)
class ModelReport(JobReport):
    @property
    def title(self) -> str:
        model, first = self.model, self.run.estimates[0]
        count = model.parameters
        size = f"{significant(count / 1e9)}B" if count >= 1e9 else f"{significant(count / 1e6)}M"
        shared = [name for name in ("cache", "build", "threads") if name not in self.varying]
        settings = [_SETTINGS[name](first) for name in shared if first.context]
        devices = dict.fromkeys(case.device_name for case in self.run.cases if case.device_name)
        return ", ".join(
            filter(
                None, [f"{model.name} ({model.architecture}, {size} weights)", *settings, *devices]
            )
        )

    @property
    def subject(self) -> str:
        return f"model {self.model.name}"

    @property
    def model(self) -> ModelFacts:
        assert self.run.model
        return self.run.model

    @cached_property
    def sections(self) -> dict[str, list[Estimate]]:
        """The estimates under a heading for each batch and context. Those in one are compared."""
        found: dict[str, list[Estimate]] = {}
        for each in self.run.estimates:
            batch = "Generating" if each.batch == 1 else f"A prompt of {each.batch:,} tokens"
            found.setdefault(f"{batch} in a context of {each.context:,}", []).append(each)
        return found

    @cached_property
    def varying(self) -> list[str]:
        values = {name: {*map(of, self.run.estimates)} for name, of in _SETTINGS.items()}
        return [name for name in _SETTINGS if len(values[name] - {""}) > 1] or ["dtype"]

    def label(self, estimate: Estimate) -> str:
        return " ".join(_SETTINGS[name](estimate) for name in self.varying)

    def blocks(self, for_sharing: bool) -> list[Block]:
        blocks = [Heading(self.title), *self.findings(), Statements(self.method())]
        return blocks + footer(self.run) if for_sharing or self.with_footer else blocks

    def findings(self) -> Iterator[Block]:
        for title, estimates in self.sections.items() if self._is_timed else ():
            yield from (Heading(f"{title}:"), self._speeds(estimates))
        yield from (
            Heading("Size, and memory as llama.cpp counts it:" if self.run.cases else "Size:"),
            self._sizes(),
        )
        yield Statements([*dict.fromkeys([*self._answers(), *self.troubles()])])
        raced = {each.parts[0].case: each for each in self.run.estimates if each.parts}
        for estimate in raced.values():
            yield from self._matrices(estimate)

    def method(self) -> list[str]:
        notes = [*dict.fromkeys(self._placements()), *self.model.notes]
        if not self._is_timed:
            return [*notes, "Nothing was timed."]
        return [*notes, *dict.fromkeys(self._legend()), self._how_timed()]

    def troubles(self) -> list[str]:
        lines = []
        for row in (row for row in self.rows if row.case.reason):
            case = row.case
            own = [each for each in self.run.estimates if self._case(each) is case]
            name = self.label(own[0]) if own else f"{case.name} on {names.backend_name(case)}"
            if case.status != "unsupported":
                lines.append(f"{name} - {status_word(case)}: {case.reason}")
        return [*dict.fromkeys(lines)]

    def sheet(self) -> Sheet:
        rows = [
            self.sheet_row(each) | {name: getattr(each, name) for name in _MORE_SHEET_COLUMNS}
            for each in self.run.estimates
        ]
        return Sheet([*rows[0]], rows)

    def sheet_row(self, estimate: Estimate) -> dict[str, Cell]:
        low, high = estimate.interval or (None, None)
        own: dict[str, Cell] = {name: getattr(estimate, name) for name in _SHEET_COLUMNS}
        return {
            "id": self.run.id,
            "model": self.model.name,
            **own,
            "interval_low": low,
            "interval_high": high,
        }

    def picture(self, kind: str) -> bytes:
        from ggbench.reports.plots import rates_picture

        rates = {
            title: {self.label(e): (e.tokens_per_s, e.interval, e.dtype) for e in estimates}
            for title, estimates in self.sections.items()
        }
        return rates_picture(rates, "tokens per second", self.title, kind)

    def key_columns(self, estimates: Sequence[Estimate]) -> dict[Column, list[str]]:
        shown = dict.fromkeys(["dtype", *self.varying])
        return {Column(name): [*map(_SETTINGS[name], estimates)] for name in shown}

    @property
    def _is_timed(self) -> bool:
        return any(each.tokens_per_s for each in self.run.estimates)

    def _case(self, estimate: Estimate) -> CaseRecord | None:
        return None if estimate.case is None else self.run.cases[estimate.case]

    def _speeds(self, estimates: Sequence[Estimate]) -> Table:
        by_case = {each.case: each for each in estimates}
        # Of several baselines, the last is the one that differs in the build or the place.
        changes = {c.case: Change(c, "", "") for c in self.run.comparisons if c.case in by_case}
        baselines = {each.comparison.baseline for each in changes.values()}

        def rate(estimate: Estimate) -> str:
            if estimate.tokens_per_s is None:
                case = self._case(estimate)
                return status_word(case) if case and case.reason else MISSING
            return significant(estimate.tokens_per_s)

        def speed(change: Change) -> str:
            theirs, ours = (by_case[index].tokens_per_s or 1 for index in change.pair)
            agrees = abs(math.log(ours / theirs / change.speed)) <= _RATES_AGREE_WITHIN
            return f"{significant(change.speed)}x" + ("" if agrees else "?")

        def compared(cell: Callable[[Change], str]) -> list[str]:
            return [cell(changes[e.case]) if e.case in changes else "" for e in estimates]

        def percent(share: float | None) -> str:
            return "" if share is None else f"{share:.0%}"

        keys = self.key_columns(estimates)
        columns = keys | {
            Column("tokens/s", numeric=True): [*map(rate, estimates)],
            Column("95% interval"): [span(each.interval) for each in estimates],
            Column("against"): compared(
                lambda c: self.label(by_case[c.comparison.baseline]) if len(baselines) > 1 else ""
            ),
            Column("speed", numeric=True): compared(speed),
            Column("verdict"): compared(lambda change: change.verdict),
            Column("attention", numeric=True): [percent(e.attention_share) for e in estimates],
            Column("of read", numeric=True): [
                percent(case.ceiling_share if (case := self._case(e)) else None) for e in estimates
            ],
        }
        return Table.of(columns, keys=len(keys))

    def _sizes(self) -> Table:
        distinct = {(self.label(each), each.context): each for each in self.run.estimates}
        estimates: list[Estimate] = []
        memories: list[DeviceMemory | None] = []
        for each in distinct.values():
            memories += each.memory or [None]
            estimates += [each] * max(1, len(each.memory))

        def mib(name: str) -> list[str]:
            return [f"{getattr(each, name) // MIB:,}" if each else "" for each in memories]

        keys = self.key_columns(estimates)
        if len({each.context for each in estimates}) > 1:
            keys[Column("context", numeric=True)] = [f"{each.context:,}" for each in estimates]
        if any(len(each.memory) > 1 for each in estimates):
            keys[Column("memory")] = [each.device if each else "" for each in memories]
        columns = keys | {
            Column("file", "MiB", True): [format_mib(each.file_bytes or 0) for each in estimates],
            Column("weights", "MiB", True): mib("weight_bytes"),
            Column("cache", "MiB", True): mib("kv_bytes"),
            Column("compute", "MiB", True): mib("compute_bytes"),
            Column("total", "MiB", True): mib("total_bytes"),
            Column("fits"): [
                ("yes" if each.total_bytes <= (each.free_bytes or 0) else "no") if each else ""
                for each in memories
            ],
        }
        return Table.of(columns, keys=len(keys))

    def _answers(self) -> Iterator[str]:
        """Yield the report's conclusions. Sections with the same answer share a sentence."""
        answers: dict[str, list[str]] = {}
        for title, estimates in self.sections.items():
            fitting = [each for each in estimates if each.fits and each.tokens_per_s]
            if len(estimates) > 1 and fitting:
                answers.setdefault(self._fastest(fitting), []).append(title[0].lower() + title[1:])
            elif all(each.fits is False for each in estimates):
                yield f"Nothing fits in a context of {estimates[0].context:,}."
        for answer, titles in answers.items():
            everywhere = len(titles) == len(self.sections)
            yield f"{answer}." if everywhere else f"{answer}, for {' and for '.join(titles)}."

    def _fastest(self, fitting: Sequence[Estimate]) -> str:
        best, *others = sorted(fitting, key=lambda each: -(each.tokens_per_s or 0))
        recorded = {frozenset((c.baseline, c.case)): c for c in self.run.comparisons}
        close = []
        for other in others:
            pair = other.case or 0, best.case or 0
            found = recorded.get(frozenset(pair)) or compare_in_run(self.run.cases, pair, True)
            if found is None or found.verdict not in ("faster", "slower"):
                close.append(self.label(other))
        if not close:
            return f"{self.label(best)} is the fastest that fits"
        rivals = " or ".join(close)
        return f"{self.label(best)} seems the fastest that fits, but may not beat {rivals}"

    def _placements(self) -> Iterator[str]:
        for each in self.run.estimates:
            for memory in (m for m in each.memory if m.total_bytes > (m.free_bytes or 0)):
                where = "The host" if memory.device == "Host" else memory.device
                yield f"{where} had {format_bytes(memory.free_bytes or 0)} free."
            if each.fits is False and each.tokens_per_s:
                yield "What does not fit has the speed that it would have with more memory."
            if each.split:
                yield (
                    f"For {self.label(each)} in a context of {each.context:,}, llama.cpp keeps a "
                    f"part on the host: {each.split}"
                )

    def _legend(self) -> Iterator[str]:
        if any(each.attention_share is not None for each in self.run.estimates):
            yield "Attention is the share of the time that an empty cache would save."
        for case in (case for case in self.run.cases if case.ceiling_gbs):
            yield (
                "Of read is how fast the weights and the cache are read, against a plain read's "
                f"{significant(case.ceiling_gbs or 0)} GB/s."
            )
        if any((case.ceiling_share or 0) > 1 for case in self.run.cases):
            yield "Above 100%, a part of the model stays in the processor's cache."
        tables = (self._speeds(estimates) for estimates in self.sections.values())
        if any(cell.endswith("x?") for table in tables for row in table.rows for cell in row):
            yield "? The speed is from paired rounds. The rates are too uneven to agree with it."
        for title, estimates in self.sections.items():
            for each in (each for each in estimates if each.scaled):
                yield f"{title} is scaled: {self._scaling(each)}."

    def _scaling(self, estimate: Estimate) -> str:
        deep = [timing for timing in estimate.timings if timing.depth]
        empty = [t.layers for t in estimate.timings[: len(estimate.timings) - 2 * len(deep)]]
        parts = []
        if len(empty) > 1:
            parts.append(f"the weights were timed with {empty[0]} and with {empty[1]}")
        if deep and deep[0].layers != self.model.layers:
            parts.append(f"a full cache was timed with {deep[0].layers}")
        return f"of the model's {self.model.layers} layers, {', and '.join(parts)}"

    def _how_timed(self) -> str:
        rounds = sorted(
            {len(c.samples_s) for e in self.run.estimates if (c := self._case(e))} - {0}
        )
        extent = plural(rounds[-1], "round")
        extent = f"{rounds[0]} to {extent}" if len(rounds) > 1 else extent
        state = "" if self.run.complete else "Incomplete run. "
        return f"{state}From {extent} of llama-bench. This says nothing of a type's accuracy."

    def _matrices(self, estimate: Estimate) -> Iterator[Block]:
        cases = self.run.cases
        parts = [(part, part.case) for part in estimate.parts if part.seconds and part.case]
        best = {
            index: min(
                (c for c in self.run.comparisons if c.baseline == index),
                key=lambda c: c.time_ratio,
                default=None,
            )
            for _, index in parts
        }
        own = self._case(estimate)
        if not (parts and own and own.median_s):
            return
        ceiling_gbs = own.ceiling_gbs or math.nan
        peers = [best[index] for _, index in parts]
        yield Heading(
            f"The matrices of {self.label(estimate)}, each alone and cold in this build's ggml:"
        )
        yield Table.of(
            {
                Column("matrix"): [part.name for part, _ in parts],
                Column("type"): [part.kind for part, _ in parts],
                Column("calls", numeric=True): [f"{part.count:,}" for part, _ in parts],
                Column("time", "µs", True): [
                    significant(1e6 * (cases[i].median_s or 0)) for _, i in parts
                ],
                Column("of read", numeric=True): [
                    f"{(cases[i].bandwidth_gbs or 0) / ceiling_gbs:.0%}" if own.ceiling_gbs else ""
                    for _, i in parts
                ],
                Column("peer"): [
                    names.backend_name(cases[c.case]) if c else MISSING for c in peers
                ],
                Column("speed", numeric=True): [
                    f"{significant(1 / c.time_ratio)}x" if c else MISSING for c in peers
                ],
                Column("verdict"): [c.verdict or MISSING if c else MISSING for c in peers],
            },
            keys=2,
        )
        total_s = sum(part.seconds or 0 for part, _ in parts)
        with_peers_s = sum(
            (part.seconds or 0) * min(1, c.time_ratio if c else 1)
            for (part, _), c in zip(parts, peers, strict=True)
        )
        raced_bytes = sum(part.count * cases[index].bytes_moved for part, index in parts)
        lines = [f"For one token these take {significant(1e3 * total_s)} ms."]
        if raced_bytes < _MOST_OF_THE_WEIGHTS * estimate.read_bytes:
            share = raced_bytes / estimate.read_bytes
            lines.append(f"They hold {share:.0%} of the weights. The others cannot be raced.")
        if any(peers):
            saved = 1 - with_peers_s / total_s
            lines.append(f"The fastest kernel for each would save {saved:.0%} of that time.")
        if not all(peers):
            lines.append("Where no peer is named, none of them has that type.")
        if own.ceiling_gbs:
            saved = max(0, 1 - raced_bytes / ceiling_gbs / 1e9 / total_s)
            lines.append(f"A plain read of them would save {saved:.0%}.")
        yield Statements(lines)


def span(interval: tuple[float, float] | None) -> str:
    if interval and interval[1] > 4 * interval[0]:
        return "too wide"
    return " to ".join(map(significant, interval or ()))
