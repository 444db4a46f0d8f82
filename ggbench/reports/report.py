"""One run as a report."""

from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from ggbench.records.gate import GateResult
from ggbench.records.run import Run
from ggbench.reports import gates, machine, sentences
from ggbench.reports.changes import Change, advice, changes, result_blocks
from ggbench.reports.conclusions import conclusions
from ggbench.reports.formats import Sheet
from ggbench.reports.layout import Block, Statements, Verbatim
from ggbench.reports.names import Row, measured, uneven_cases
from ggbench.reports.sheets import case_sheet


@dataclass(frozen=True)
class RunReport:
    run: Run
    gate: GateResult | None = None
    with_footer: bool = False

    @cached_property
    def rows(self) -> list[Row]:
        uneven = uneven_cases(self.run.cases, self.run.comparisons)
        return [Row(self.run, case, is_uneven=n in uneven) for n, case in enumerate(self.run.cases)]

    @cached_property
    def changes(self) -> list[Change]:
        return changes(self.rows, self.run.comparisons, self.gate)

    def gate_sentences(self) -> list[str]:
        return gates.gate_sentences(self.rows, self.changes, self.gate)

    def method(self) -> list[str]:
        run = self.run
        return [
            *sentences.ceiling_sentences(run),
            sentences.method_sentence(run),
            *sentences.whose_kernels(run.cases),
        ]

    def blocks(self, for_sharing: bool) -> list[Block]:
        blocks = [
            *gates.opening(self.gate),
            *result_blocks(self.rows, self.changes),
            Statements(self.method()),
            *conclusions(self.rows, self.changes),
            Statements(advice(self.changes)),
            Statements(self.gate_sentences()),
        ]
        return blocks + footer(self.run) if for_sharing or self.with_footer else blocks

    @property
    def subject(self) -> str:
        """A few words for the list of runs."""
        return measured(self.run.cases)

    def picture(self, kind: str) -> bytes:
        from ggbench.reports.plots import results_picture  # matplotlib is slow to import

        return results_picture(self.rows, kind, self.changes)

    def document(self) -> object:
        return structs.asdict(self.run) | {"gate": self.gate} if self.gate else self.run

    def sheet(self) -> Sheet:
        return case_sheet(self.rows, self.run.comparisons)


class JobReport(RunReport):
    """A job lays its own report out. The first of its blocks is the headline."""

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def conclusion(self) -> list[str]:
        """The sentences with which a web page opens."""
        return []

    @property
    def charted(self) -> list[Change]:
        """The comparisons that a web page draws. Without any, it shows `picture`."""
        return []


def footer(run: Run, versions: dict[str, str] | None = None) -> list[Block]:
    """What a reader elsewhere needs in order to judge and repeat the run."""
    label = f" ({run.label})" if run.label else ""
    lines = [
        f"Run {run.id}{label}, {run.created:%Y-%m-%d %H:%M %Z}, seed {run.settings.seed}.",
        machine.machine_sentence(run.environment),
        f"Versions: {machine.versions_text(versions or machine.all_versions(run))}.",
        *(f"Warning: {warning}" for warning in run.warnings),
    ]
    return [Statements(lines), *([Verbatim([run.command])] if run.command else [])]
