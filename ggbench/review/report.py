"""A review as one answer: the verdict, what changed, and what a reader needs to trust it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from msgspec import structs

from ggbench.records.run import Comparison
from ggbench.reports import names, sentences
from ggbench.reports.changes import Change, at_worst, change_blocks
from ggbench.reports.layout import Block, Folded, Heading, Statements, Verbatim
from ggbench.reports.report import JobReport, footer
from ggbench.review.coverage import coverage_sentences, gap_sentences
from ggbench.review.judgement import Judgement
from ggbench.review.record import FAILING, NEW_FAULTS, TREE_CASE, CheckShift, Shift
from ggbench.review.sources import TESTS_PROGRAM
from ggbench.units import few, plural

_MOST_DETAILED = 8
_MORE_ROUNDS = "To decide more, raise --max-time or narrow the review with --op."


@dataclass(frozen=True)
class ReviewReport(JobReport):
    @cached_property
    def judgement(self) -> Judgement:
        assert self.run.review
        return Judgement(self.run, self.run.review)

    @property
    def title(self) -> str:
        review = self.judgement.review
        return f"Review of {review.change.title} against {review.base.title}"

    @property
    def verdict(self) -> str:
        judged, limit = self.judgement, self._threshold
        if judged.verdict == "failed":
            new_faults = judged.ops_that_are(*NEW_FAULTS)
            faults = {
                "new faults in": new_faults,
                "the change no longer runs cases of": judged.ops_that_are("newly unsupported"),
                "workers died on both sides in": [] if new_faults else judged.untimed_ops,
                f"over {limit} slower in": self._ops(judged.those("too slow")),
                "a slowdown is not ruled out in": self._ops(judged.failing_doubts),
            }
            return f"Failed: {'; '.join(f'{k} {few(v)}' for k, v in faults.items() if v)}."
        if judged.verdict == "unexercised":
            return "Not reviewed: nothing that ran exercises the change."
        if judged.verdict == "passed" and self._ran_nothing:
            return "Passed: no machine code differs."
        suspects = self._ops(judged.those("looks too slow"))
        if judged.verdict == "undecided":
            return f"Undecided: no new faults, but it looks over {limit} slower in {few(suspects)}."
        counts = {
            "faster": len(judged.those("faster")),
            "a little slower": len(judged.those("slower")),
            "undecided": len(judged.those("open", "looks too slow")),
        }
        found = [f"{count} {what}" for what, count in counts.items() if count]
        if not (counts["faster"] or counts["a little slower"]):
            found.insert(0, "none faster or slower" if self.run.comparisons else "nothing timed")
        if uncompared := self._uncompared_ops:
            found.append(f"{few(uncompared)} not compared with the base")
        so_far = "Passed:" if judged.verdict == "passed" else "Incomplete. So far"
        return f"{so_far} no new faults; {', '.join(found)}."

    @property
    def subject(self) -> str:
        return f"review, {self.judgement.verdict}"

    @property
    def conclusion(self) -> list[str]:
        return [self.verdict]

    @property
    def charted(self) -> list[Change]:
        return self.changes_that_are("too slow", "looks too slow", "slower", "faster")

    def changes_that_are(self, *states: str) -> list[Change]:
        """List the changes that are in any of these states, slowest first."""
        own = (c for c in self.changes if self.judgement.state(c.comparison) in states)
        named = (replace(c, place=(self._case_name(c.comparison.case), "", "")) for c in own)
        return sorted(named, key=lambda change: change.speed)

    def reasons(self) -> list[str]:
        """Why it did not pass, for a reader who does not see the report."""
        kinds = (*FAILING, "shared fault") if self.judgement.untimed_ops else FAILING
        lines = [self.verdict]
        if self.judgement.verdict == "unexercised":
            lines += gap_sentences(self.judgement.review)
        lines += [f"{kind}: {line}" for kind in kinds for line, _ in self._shifts(kind)]
        lines += [f"{c.shared} is {c.slowdown}." for c in self.changes_that_are("too slow")]
        lines += [
            f"{c.shared} looks {c.slowdown}." for c in self.changes_that_are("looks too slow")
        ]
        if self.judgement.failing_doubts:
            lines += [f"{change.shared} is undecided." for change in self.changes_that_are("open")]
        return lines

    def blocks(self, for_sharing: bool) -> list[Block]:
        blocks: list[Block] = [Heading(self.verdict), *self._correctness()]
        if moved := self.charted:
            blocks += self._table(moved)
        if commands := self._commands_for_slow_cases():
            blocks.append(Verbatim(commands))
        if suspects := self.changes_that_are("looks too slow"):
            lines = [f"{c.shared} looks {c.slowdown}, but that is not proven." for c in suspects]
            blocks.append(Statements(lines))
        if still := self.changes_that_are("unchanged"):
            summary = f"Unchanged, and not {self._threshold} slower: {plural(len(still), 'case')}."
            blocks.append(Folded(summary, self._table(still)))
        if undecided := self.changes_that_are("open"):
            worst = undecided[0]
            summary = f"Undecided: {plural(len(undecided), 'case')}, {at_worst(undecided)}."
            if worst.comparison.interval:
                summary += f" The slowest seems {worst.shared}, at {worst.speed:.2f}x."
            if self.judgement.failing_doubts:
                blocks += [Statements([summary]), *self._table(undecided)]
            else:
                blocks.append(Folded(summary, self._table(undecided)))
        if suspects or undecided:
            blocks.append(Statements([_MORE_ROUNDS]))
        blocks.append(Statements(gap_sentences(self.judgement.review)))
        blocks.append(Statements(self.method()))
        if for_sharing or self.with_footer:
            blocks += footer(self.run, self._versions())
        return blocks

    def method(self) -> list[str]:
        review = self.judgement.review
        options = (
            f", both built with {' '.join(review.cmake_arguments)}"
            if review.cmake_arguments
            else ""
        )
        places = {(c.device_name, c.threads) for c in self.run.cases if c.status == "ok"}
        devices = [f"{name}, {plural(n, 'thread')}" if n else str(name) for name, n in places]
        verified = structs.replace(self.run, cases=[c for c in self.run.cases if c.verified])
        unverified = [
            case.op for case in self.run.cases if case.status == "ok" and not case.verified
        ]
        lines = [f"{self.title}{options}.", *coverage_sentences(self.run, review)]
        lines += [self._checks_sentence()] if review.planned_checks else []
        lines += [f"Raced on {device}." for device in sorted(devices)]
        results = "Results of our own ops" if unverified else "Results"
        lines += [sentences.method_sentence(verified, results)] if verified.cases else []
        if unverified:
            lines.append(
                f"The timed results of {few(unverified)} come from the tree's own programs, and "
                "ggbench has not verified them."
            )
        return lines

    def document(self) -> object:
        return structs.asdict(self.run) | {"verdict": self.judgement.verdict}

    def _checks_sentence(self) -> str:
        review = self.judgement.review
        passed, finished = review.passed_checks, review.finished_checks
        failed = sum(each.kind in (*NEW_FAULTS, "shared fault") for each in review.shifts)
        if finished < review.planned_checks:
            return f"Only {finished:,} of {review.planned_checks:,} checks have run."
        if not review.shifts:
            return f"Both builds pass all {passed:,} of ggbench's checks that ggml supports."
        return (
            f"Of {finished:,} checks, the change passes {passed:,}, fails {failed:,}, and does not "
            f"support {finished - passed - failed:,}."
        )

    def _commands_for_slow_cases(self) -> list[str]:
        slow = (self.run.cases[c.case] for c in self.judgement.those("too slow", "looks too slow"))
        named = (str(case.params[TREE_CASE]) for case in slow if TREE_CASE in case.params)
        return [shlex.join([TESTS_PROGRAM, "perf", "-o", name]) for name in named]

    @property
    def _uncompared_ops(self) -> list[str]:
        """The reached ops that were only tested alone, which on a processor shows little."""
        if not (coverage := self.judgement.review.coverage):
            return []
        alone = (each.op for each in coverage.tested if each.alone and not each.compared)
        return [op for op in alone if coverage.is_general or op in coverage.reached]

    @property
    def _ran_nothing(self) -> bool:
        review = self.judgement.review
        if not review.coverage or review.coverage.code_differs:
            return False
        return not (review.coverage.tested or review.planned_checks or self.run.cases)

    @property
    def _threshold(self) -> str:
        return f"{100 * self.judgement.review.threshold:g}%"

    def _versions(self) -> dict[str, str]:
        """List the builds' versions, naming only once what the two share."""
        own = {case.build: case.versions for case in self.run.cases}
        versions = dict(self.run.environment.versions)
        for build, each in own.items():
            for name, version in each.items():
                is_shared = all(other.get(name) == version for other in own.values())
                versions[name if is_shared else f"{build} {name}"] = version
        return {name: version for name, version in versions.items() if version != "unknown"}

    def _ops(self, comparisons: Sequence[Comparison]) -> list[str]:
        return [self.run.cases[each.case].op for each in comparisons]

    def _case_name(self, index: int) -> str:
        case = self.run.cases[index]
        if case.backend != "ggml":  # a whole model has no shape
            return f"{case.name} {case.dtype}"
        return f"{case.name or names.op_name(case)} {case.dtype} {names.shape_name(case)}"

    def _table(self, found: Sequence[Change]) -> list[Block]:
        review = self.judgement.review
        sided = [replace(c, baseline=review.base.name, case=review.change.name) for c in found]
        return change_blocks(self.rows, sided, with_times=True)

    def _correctness(self) -> Iterator[Block]:
        for kind in get_args(Shift):
            if not (found := list(self._shifts(kind))):
                continue
            details: list[Block] = []
            for line, command in found:
                details += [Statements([line]), *([Verbatim([command])] if command else [])]
            if kind == "shared fault" and not self.judgement.untimed_ops:
                ops = few([line.partition(" ")[0] for line, _ in found])
                yield Folded(
                    f"Both builds have faults in {ops}. They are not the change's.", details
                )
                continue
            yield Heading(f"{kind.capitalize()}:")
            yield from details[: 2 * _MOST_DETAILED]
            if rest := details[2 * _MOST_DETAILED :]:
                count = sum(isinstance(block, Statements) for block in rest)
                yield Folded(f"And {count} more, which Markdown and JSON list.", rest)
            if kind == "newly unsupported":
                yield Statements(["If that is meant, leave them out with --op or --dtype."])

    def _shifts(self, kind: Shift) -> Iterator[tuple[str, str | None]]:
        """A sentence for each op and dtype, with a command that repeats its first case."""
        coverage, named = self.judgement.review.coverage, set()
        for each in (each for each in coverage.shifts if each.kind == kind) if coverage else ():
            if (outcome := each.outcome).op not in named:
                reason = f": {outcome.reason}" if outcome.reason else ""
                yield f"{outcome.op} in {TESTS_PROGRAM}, {outcome.about}{reason}", None
                named.add(outcome.op)
        alike: dict[tuple[str, str], list[CheckShift]] = {}
        for each in (each for each in self.judgement.review.shifts if each.kind == kind):
            alike.setdefault((each.outcome.op, each.outcome.dtype), []).append(each)
        for (op, dtype), (first, *others) in alike.items():
            outcome, more = first.outcome, f" and {len(others)} more" if others else ""
            reason = f": {outcome.reason}" if outcome.reason else ""
            shape = "" if outcome.status == "wrong" else f" ({first.shape})"  # its reason has one
            line = f"{op} {dtype}, {outcome.about}{shape}{more}{reason}"
            yield line, outcome.command if kind in NEW_FAULTS else None
        for (old, new), found in self.judgement.race_shifts.items():
            case = self.run.cases[old if kind == "mended" else new]
            if found == kind and (case.op, case.dtype) not in alike:
                reason = f": {case.reason}" if case.reason else ""
                size = case.name if case.backend != "ggml" else names.shape_name(case)
                work = case.params.get(TREE_CASE, size)
                yield f"{case.op} {case.dtype}, in the race ({work}){reason}", None
