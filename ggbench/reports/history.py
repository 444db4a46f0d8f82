"""Each case of a series of runs over time, with the runs at which it changed."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ggbench.records.history import Level, Series, series_in
from ggbench.records.run import SCHEMA, Run
from ggbench.records.yardstick import Yardstick, drift_between
from ggbench.reports import machine, names, tables
from ggbench.reports.drift import yardstick_text
from ggbench.reports.formats import Cell, Sheet
from ggbench.reports.layout import MISSING, Block, Column, Heading, Statements, Table
from ggbench.reports.names import Row
from ggbench.units import plural, significant, time_unit

TABLED_RUNS = 30
_MOST_STEPS, _MOST_CASES, _WIDEST_NAME = 20, 4, 48
_COLUMNS = [
    *("run", "id", "created", "case", "op", "shape", "dtype", "backend", "status"),
    *("median_s", "busy", "step"),
]


@dataclass(frozen=True)
class Step:
    case: str
    before: Level
    after: Level

    @property
    def ratio(self) -> float:
        return self.after.median_s / self.before.median_s

    @property
    def text(self) -> str:
        unit, scale = time_unit(min(self.before.median_s, self.after.median_s))
        was, now = (significant(level.median_s * scale) for level in (self.before, self.after))
        return f"{self.case} went from {was} to {now} {unit} ({self.ratio - 1:+.0%})"


@dataclass(frozen=True)
class HistoryReport:
    label: str
    runs: list[Run]  # oldest first, up to the label's latest

    @cached_property
    def series(self) -> list[Series]:
        return series_in(self.runs)

    @cached_property
    def rows(self) -> list[Row]:
        """The latest case of each series."""
        return [Row(self.runs[max(each.cases)], each.latest) for each in self.series]

    @cached_property
    def case_names(self) -> list[str]:
        settings = names.varying_settings(self.rows)
        pairs = zip(names.work_names(self.rows), self.rows, strict=True)
        own = [f"{work} {names.name(row, settings)}".strip() for work, row in pairs]
        return [
            name or names.name(row, ["op", "dtype"])
            for name, row in zip(own, self.rows, strict=True)
        ]

    @cached_property
    def steps(self) -> dict[int, list[Step]]:
        """The steps by the number of the first run that shows them."""
        steps: dict[int, list[Step]] = {}
        for name, series in zip(self.case_names, self.series, strict=True):
            for before, after in pairwise(series.levels):
                steps.setdefault(after.runs[0], []).append(Step(name, before, after))
        return dict(sorted(steps.items()))

    @property
    def title(self) -> str:
        days = dict.fromkeys(f"{run.created:%Y-%m-%d}" for run in (self.runs[0], self.runs[-1]))
        return f"{self.label}: {plural(len(self.runs), 'run')}, {' to '.join(days)}"

    def run_name(self, number: int) -> str:
        back = len(self.runs) - 1 - number
        return f"{self.label}~{back}" if back else self.label

    def blocks(self, for_sharing: bool) -> list[Block]:
        latest = range(len(self.runs))[-TABLED_RUNS:]
        shown = sorted({*latest, *[*self.steps][-_MOST_STEPS:]})
        notes = ["< marks the first run at a new level."] if self.steps else []
        if any(n in each.busy_runs and n in each.times_s for each in self.series for n in shown):
            notes.append("? The machine was busy with other work, so that run marks no change.")
        if len(shown) < len(self.runs):
            notes.append(f"These are the last {TABLED_RUNS} runs and the marked ones. CSV has all.")
        return [
            Heading(self.title),
            Statements([f"Median times: {tables.title(self.rows)}"]),
            self._table(shown),
            Statements(notes),
            Statements(self.conclusion()),
        ]

    def conclusion(self) -> list[str]:
        return [*self._faults(), *(self._changes() if self.steps else [self._steadiness()])]

    def _faults(self) -> list[str]:
        """Name the cases that were wrong or failed when they last ran."""
        lines = []
        for name, series in zip(self.case_names, self.series, strict=True):
            if (status := series.latest.status) in ("wrong", "failed"):
                since = (n for n in series.cases if n > max(series.times_s, default=-1))
                lines.append(
                    f"The status of {name} is {status}, since {self.run_name(min(since))}."
                )
        return lines

    def _steadiness(self) -> str:
        idle = (
            [each.times_s[n] for level in each.levels for n in level.runs] for each in self.series
        )
        if not (ranges := [max(times) / min(times) for times in idle if len(times) > 1]):
            return "No case has two times from an idle machine, so nothing can be said of changes."
        widest = f"{max(ranges) - 1:.0%}"
        return f"No run is marked. A case's slowest run took up to {widest} more than its fastest."

    def _changes(self) -> list[str]:
        lines = [self._explain(*entry) for entry in [*self.steps.items()][-_MOST_STEPS:]]
        earlier = len(self.steps) - len(lines)
        return (
            [f"Cases also changed at {plural(earlier, 'earlier run')}.", *lines]
            if earlier
            else lines
        )

    def document(self) -> object:
        steps = [
            {
                "run": self.run_name(number),
                "id": self.runs[number].id,
                "case": step.case,
                "before_s": step.before.median_s,
                "after_s": step.after.median_s,
                "environment_differences": self._differences(step),
            }
            for number, own in self.steps.items()
            for step in own
        ]
        return {"schema": SCHEMA, "times": self.sheet().rows, "steps": steps}

    def sheet(self) -> Sheet:
        rows: list[dict[str, Cell]] = []
        for name, series in zip(self.case_names, self.series, strict=True):
            ratios = {b.runs[0]: b.median_s / a.median_s for a, b in pairwise(series.levels)}
            for number, case in series.cases.items():
                run = self.runs[number]
                cells: list[Cell] = [self.run_name(number), run.id]
                cells += [run.created.isoformat(timespec="seconds"), name, case.op]
                cells += ["x".join(map(str, case.shape)), case.dtype, names.backend_name(case)]
                cells += [
                    case.status,
                    case.median_s,
                    number in series.busy_runs,
                    ratios.get(number),
                ]
                rows.append(dict(zip(_COLUMNS, cells, strict=True)))
        return Sheet(_COLUMNS, rows)

    def picture(self, kind: str) -> bytes:
        from ggbench.reports.plots import history_picture  # matplotlib is slow to import

        days = [f"{run.created:%Y-%m-%d}\n{self.run_name(n)}" for n, run in enumerate(self.runs)]
        return history_picture(self.series, self.rows, days, self.title, kind)

    def _table(self, shown: Sequence[int]) -> Table:
        columns = [Column("run"), Column("date", "UTC")]
        cells = [[*map(self.run_name, shown)]]
        cells.append([f"{self.runs[number].created:%Y-%m-%d %H:%M}" for number in shown])
        for name, series in zip(self.case_names, self.series, strict=True):
            unit, scale = time_unit(min(series.times_s.values(), default=1e-3))
            columns.append(
                Column(textwrap.shorten(name, _WIDEST_NAME, placeholder="…"), unit, numeric=True)
            )
            cells.append([_cell(series, number, scale) for number in shown])
        return Table(columns, [[*row] for row in zip(*cells, strict=True)], keys=2)

    def _explain(self, number: int, steps: Sequence[Step]) -> str:
        run, largest = self.runs[number], sorted(steps, key=lambda s: -max(s.ratio, 1 / s.ratio))
        what = "; ".join(step.text for step in largest[:_MOST_CASES])
        if rest := largest[_MOST_CASES:]:
            what += f"; and {plural(len(rest), 'more case')} changed"
        sentences = [f"At {self.run_name(number)} ({run.created:%Y-%m-%d}, id {run.id}), {what}."]
        differences = [
            f"{fact} from {was or 'none'} to {now or 'none'}"
            for fact, (was, now) in self._differences(largest[0]).items()
        ]
        sentences.append(
            f"What changed there: {'; '.join(differences)}."
            if differences
            else "Machine, versions and method are the same."
        )
        sentences += self._yardstick(largest[0])
        if all(len(step.after.runs) == 1 for step in steps):
            sentences.append("Only this run shows that so far.")
        return " ".join(sentences)

    def _differences(self, step: Step) -> dict[str, list[str | None]]:
        return machine.differences([self.runs[step.before.runs[-1]], self.runs[step.after.runs[0]]])

    def _yardstick(self, step: Step) -> list[str]:
        before, after = (self._yardstick_of(level) for level in (step.before, step.after))
        drift = drift_between(before, after)
        if drift.source != "yardstick":
            return []
        explained = drift.slower if step.ratio > 1 else drift.faster
        if max(step.ratio, 1 / step.ratio) <= 1 + explained:
            return [f"But the machine's speed could explain it: {yardstick_text(drift)} as before."]
        return [f"The machine's speed does not explain it: {yardstick_text(drift)} as before."]

    def _yardstick_of(self, level: Level) -> Yardstick | None:
        if not (known := [each for n in level.runs if (each := self.runs[n].yardstick)]):
            return None
        alike = (each for each in known if each.threads == known[-1].threads)
        return Yardstick(known[-1].threads, [one for each in alike for one in each.readings])


def _cell(series: Series, number: int, scale: float) -> str:
    if (case := series.cases.get(number)) is None:
        return f"{MISSING} "
    if case.median_s is None:
        return f"{tables.status_word(case)} "
    is_step = any(level.runs[0] == number for level in series.levels[1:])
    mark = "?" if number in series.busy_runs else "<" if is_step else " "
    return significant(case.median_s * scale) + mark
