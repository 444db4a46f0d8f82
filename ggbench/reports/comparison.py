"""Several runs side by side."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from ggbench.records.compare import Matching
from ggbench.records.gate import GateResult
from ggbench.records.repeats import pooled
from ggbench.records.run import SCHEMA, Run
from ggbench.reports import drift, gates, machine, names, sentences
from ggbench.reports.changes import Change, advice, changes, result_blocks
from ggbench.reports.commands import joint_commands
from ggbench.reports.conclusions import conclusions
from ggbench.reports.formats import Sheet
from ggbench.reports.layout import MISSING, Block, Heading, Statements, Verbatim
from ggbench.reports.names import Row
from ggbench.reports.report import footer
from ggbench.reports.sheets import case_sheet
from ggbench.reports.tables import status_word


@dataclass(frozen=True)
class ComparisonReport:
    matching: Matching
    gate: GateResult | None = None

    @cached_property
    def run_names(self) -> list[str]:
        """Name each run by its label if that is short and unique, or else by its place in time."""
        runs = self.matching.runs
        labels = Counter(run.label for run in runs)
        in_time = sorted(range(len(runs)), key=lambda n: runs[n].created)
        places = (
            ["earlier", "later"] if len(runs) == 2 else [f"run {n + 1}" for n in range(len(runs))]
        )
        chosen = [
            run.label
            if run.label and labels[run.label] == 1 and len(run.label) <= 16
            else places[in_time.index(n)]
            for n, run in enumerate(runs)
        ]
        return (
            chosen
            if len(set(chosen)) == len(runs)
            else [f"{n}/{i}" for i, n in enumerate(chosen, 1)]
        )

    @cached_property
    def changes(self) -> list[Change]:
        return changes(self.rows, self.matching.comparisons, self.gate)

    @cached_property
    def findings(self) -> tuple[list[Row], list[Change]]:
        """The rows and changes to conclude from. Runs that repeat a contrast are pooled."""
        origins, comparisons = self.matching.origins, self.matching.comparisons
        within = {origins[c.case] for c in comparisons if origins[c.case] == origins[c.baseline]}
        if len(within) < 2:
            return self.rows, self.changes
        merged = ComparisonReport(pooled(self.matching))
        rows = [replace(row, is_uneven=False) for row in merged.rows]
        kinds = {(row.case.work, row.case.setting_values) for row in rows}
        if len(kinds) == len(rows) and not merged.matching.drifts:
            rows = [replace(row, run_name="") for row in rows]
        return rows, changes(rows, merged.matching.comparisons)

    def pooling(self) -> list[str]:
        if len(self.findings[0]) == len(self.rows):
            return []
        return [
            "Speeds are pooled over the runs that repeat a case with the same code. Its other "
            "figures are from the last of them, or the last on an idle machine."
        ]

    def machine_differences(self) -> list[str]:
        return drift.machine_differences(self.matching, self.run_names)

    def gate_sentences(self) -> list[str]:
        return gates.gate_sentences(self.rows, self.changes, self.gate)

    def warnings(self) -> list[str]:
        named = zip(self.run_names, self.matching.runs, strict=True)
        return [f"Warning in {name}: {text}" for name, run in named for text in run.warnings]

    @cached_property
    def rows(self) -> list[Row]:
        runs, named = self.matching.runs, len(self.matching.runs) > 1
        cases = self.matching.cases
        uneven = names.uneven_cases(cases, self.matching.comparisons)
        return [
            Row(runs[run], cases[index], self.run_names[run] if named else "", index in uneven)
            for index, run in enumerate(self.matching.origins)
        ]

    def blocks(self, for_sharing: bool) -> list[Block]:
        matching, rows = self.matching, self.rows
        blocks: list[Block] = [
            *gates.opening(self.gate),
            Statements([self._introduce(n, run) for n, run in enumerate(matching.runs)]),
            *result_blocks(rows, self.changes),
            Statements(self.unmatched()),
            Statements([*self.warnings(), *sentences.whose_kernels(matching.cases)]),
            *self._environment(),
            *conclusions(*self.findings),
            Statements([*self.pooling(), *self.machine_differences(), *advice(self.findings[1])]),
            *self._drift(),
            Statements(self.gate_sentences()),
        ]
        return blocks + [block for run in matching.runs if for_sharing for block in footer(run)]

    def picture(self, kind: str) -> bytes:
        from ggbench.reports.plots import results_picture  # matplotlib is slow to import

        return results_picture(self.rows, kind, self.changes)

    def document(self) -> object:
        matching = self.matching
        return {
            "schema": SCHEMA,
            "runs": [
                {"id": run.id, "label": run.label, "created": run.created, "warnings": run.warnings}
                for run in matching.runs
            ],
            "cases": [
                structs.asdict(r.case) | {"id": r.run.id, "label": r.run.label} for r in self.rows
            ],
            "comparisons": matching.comparisons,
            "drift": max((max(d.slower, d.faster) for _, d in matching.drifts), default=None),
            "drifts": [
                {"baseline": baseline, "run": other, **structs.asdict(each)}
                for (baseline, other), each in matching.drifts
            ],
            "one_sided": matching.one_sided,
            "status_changes": [{"baseline": a, "case": b} for a, b in matching.status_changes],
            "environment_differences": machine.differences(matching.runs),
            "gate": self.gate,
        }

    def sheet(self) -> Sheet:
        return case_sheet(self.rows, self.matching.comparisons)

    def _introduce(self, number: int, run: Run) -> str:
        label = f" ({run.label})" if run.label and run.label != self.run_names[number] else ""
        state = "" if run.complete else ", incomplete"
        what = f"{names.measured(run.cases)}, {run.created:%Y-%m-%d %H:%M %Z}"
        return f"{self.run_names[number]}{label}: {what}, id {run.id}{state}."

    def unmatched(self) -> list[str]:
        rows, cases, lines = self.rows, self.matching.cases, []
        context = [trait for trait in names.varying(rows) if trait != "run"] or ["op", "dtype"]
        for run_name in dict.fromkeys(rows[index].run_name for index in self.matching.one_sided):
            alone = (rows[i] for i in self.matching.one_sided if rows[i].run_name == run_name)
            where = f"Only in {run_name}" if run_name else "Not compared"
            lines.append(f"{where}: {'; '.join(names.name(row, context) for row in alone)}.")
        for before, after in ((rows[a], rows[b]) for a, b in self.matching.status_changes):
            was, now = (
                status_word(row.case) + (f" in {row.run_name}" if row.run_name else "")
                for row in (before, after)
            )
            lines.append(f"Status of {names.name(after, context)}: {was}, but {now}.")
        reshaped = [
            " and ".join(f"{names.shape_name(cases[i])} in {rows[i].run_name}" for i in pair)
            for pair in self.matching.reshaped
        ]
        if reshaped:
            lines.append(
                f"The shapes differ: {'; '.join(dict.fromkeys(reshaped))}. The work is the same, "
                "but ggml gives a single row only one thread."
            )
        return lines

    def _environment(self) -> list[Block]:
        if len(self.matching.runs) == 1:
            return []
        lines = [
            f"{key}: {' | '.join(value or MISSING for value in values)}"
            for key, values in machine.differences(self.matching.runs).items()
        ]
        if not lines:
            return [Statements(["Machine, versions and method are the same."])]
        return [Heading(f"What differs ({' | '.join(self.run_names)}):"), Statements(lines)]

    def _drift(self) -> list[Block]:
        matching = self.matching
        if not matching.drifts:
            return []
        text = drift.allowance_sentence(matching)
        if len({run.environment.processor for run in matching.runs}) > 1:
            return [Statements([text])]
        pairs = [(matching.cases[c.baseline], matching.cases[c.case]) for c in matching.comparisons]
        if not (commands := joint_commands(pairs, matching.runs[0].environment.physical_cores)):
            return [Statements([text])]
        return [
            Statements([f"{text} To do without that, measure them together:"]),
            Verbatim(commands),
        ]
