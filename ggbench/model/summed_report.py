"""Shows a saved model run whose estimates add up ops that were timed alone."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ggbench.model.record import Estimate, EstimatePart
from ggbench.model.report import ModelReport, span
from ggbench.records import stats
from ggbench.records.run import Run
from ggbench.reports import names, sentences, tables
from ggbench.reports.formats import Cell, Sheet
from ggbench.reports.layout import MISSING, Block, Column, Heading, Statements, Table
from ggbench.reports.report import RunReport
from ggbench.units import format_bytes, significant


def report_of(run: Run, with_footer: bool) -> RunReport:
    """The report of any model's run, whichever way it was measured."""
    if not run.estimates:
        return RunReport(run, with_footer=with_footer)
    adds_up_ops = run.estimates[0].case is None and bool(run.cases)
    return (SummedReport if adds_up_ops else ModelReport)(run, with_footer=with_footer)


@dataclass(frozen=True)
class SummedReport(ModelReport):
    def findings(self) -> Iterator[Block]:
        for title, estimates in self.sections.items():
            yield from (Heading(f"{title}:"), self._totals(estimates))
            yield from (Heading("Where the time goes:"), self._shares(estimates))
        left_out = (
            f"No op is counted for {name} ({format_bytes(size_bytes)})."
            for each in self.run.estimates
            for name, size_bytes in each.unaccounted.items()
        )
        troubles = tables.trouble_notes([row for row in self.rows if row.case.reason], self.rows)
        yield Statements([*dict.fromkeys(left_out), *troubles, *self.model.notes])

    def method(self) -> list[str]:
        return [
            "This is an estimate from ops timed alone. Measure again to have llama.cpp run it.",
            sentences.method_sentence(self.run),
            *sentences.whose_kernels(self.run.cases),
        ]

    def sheet(self) -> Sheet:
        """A row for each op of each estimate."""
        rows: list[dict[str, Cell]] = []
        for estimate in self.run.estimates:
            for part in estimate.parts:
                own = {name: getattr(part, name) for name in ("name", "kind", "count", "seconds")}
                own |= {"share": _share([part], estimate), "measured_on": self._backend(part)}
                rows.append(self.sheet_row(estimate) | own)
        return Sheet([*rows[0]] if rows else [], rows)

    def _backend(self, part: EstimatePart) -> str | None:
        return None if part.case is None else names.backend_name(self.run.cases[part.case])

    def _totals(self, estimates: Sequence[Estimate]) -> Table:
        first, keys = estimates[0], self.key_columns(estimates)

        def speed(estimate: Estimate) -> str:
            if estimate is first or not (first.tokens_per_s and estimate.tokens_per_s):
                return ""
            rounds = zip(self._log_totals(first), self._log_totals(estimate), strict=False)
            differences = [theirs - ours for theirs, ours in rounds]
            margin = stats.mean_ratio(differences).margin if differences else None
            ratio = stats.Ratio(math.log(estimate.tokens_per_s / first.tokens_per_s), margin)
            return f"{significant(ratio.value)}x" + (f" ({span(ratio.interval)})" if margin else "")

        columns = keys | {
            Column("tokens/s", numeric=True): [
                significant(e.tokens_per_s) if e.tokens_per_s else MISSING for e in estimates
            ],
            Column("95% interval"): [span(e.interval) for e in estimates],
            Column("speed"): [*map(speed, estimates)],
            Column("weights", numeric=True): [format_bytes(e.weight_bytes) for e in estimates],
            Column("cache", numeric=True): [format_bytes(e.kv_bytes) for e in estimates],
            Column("fits"): [{True: "yes", False: "no", None: MISSING}[e.fits] for e in estimates],
        }
        return Table.of(columns, keys=len(keys))

    def _log_totals(self, estimate: Estimate) -> list[float]:
        each = (
            [part.count * statistics.median(one) for one in self.run.cases[part.case].samples_s]
            for part in estimate.parts
            if part.case is not None
        )
        return [math.log(sum(one_round)) for one_round in zip(*each, strict=False)]

    def _shares(self, estimates: Sequence[Estimate]) -> Table:
        def named(estimate: Estimate, name: str) -> list[EstimatePart]:
            return [part for part in estimate.parts if part.name == name]

        def cell(estimate: Estimate, name: str) -> str:
            share = _share(parts := named(estimate, name), estimate)
            own = f"{estimate.backend}:{estimate.build}" if estimate.build else estimate.backend
            others = sorted({str(self._backend(part)) for part in parts} - {own, "None"})
            return " on ".join([f"{share:.1%}" if share else MISSING, *others])

        every = dict.fromkeys(part.name for each in estimates for part in each.parts)
        ops = sorted(
            every, key=lambda name: -(_share(named(estimates[0], name), estimates[0]) or 0)
        )
        calls = [max(sum(p.count for p in named(e, name)) for e in estimates) for name in ops]
        columns = {Column("op"): ops, Column("calls", numeric=True): [f"{n:,}" for n in calls]}
        for each in estimates:
            columns[Column(self.label(each), numeric=True)] = [cell(each, name) for name in ops]
        return Table.of(columns, keys=1)


def _share(parts: Sequence[EstimatePart], estimate: Estimate) -> float | None:
    """The share of the estimate's timed seconds that these parts take."""
    seconds = math.fsum(part.seconds or 0 for part in parts)
    return seconds / math.fsum(part.seconds or 0 for part in estimate.parts) if seconds else None
