"""Says how much of the change a review has covered."""

from collections.abc import Iterator

from ggbench.ops.catalog import CHECKED
from ggbench.records.run import Run
from ggbench.review.preparing import Question
from ggbench.review.record import FAILING, Coverage, Gap, Review
from ggbench.review.scope import Scope
from ggbench.units import few, plural

_MOST_FILES = 5


def close_coverage(coverage: Coverage, run: Run, scope: Scope, question: Question) -> None:
    """Find whether any changed code has run, and add the reached ops that have not."""
    assert run.review
    raced, asked_ops = [run.cases[each.case] for each in run.comparisons], question.ops
    ran = {each.op for each in coverage.tested if each.compared or each.alone}
    ran |= {each.outcome.op for each in coverage.shifts if each.kind in FAILING}
    ran |= {case.op for case in raced if case.backend == "ggml"}
    if run.review.passed_checks:  # each reached op of ours is checked, unless --op leaves it out
        ran |= {*CHECKED} & {*coverage.reached} & {*(asked_ops or CHECKED)}
    has_model = any(case.backend != "ggml" for case in raced)
    has_ops = bool(ran or run.review.passed_checks)
    is_narrowed = bool(asked_ops and coverage.reached)
    is_reached = bool(ran & {*coverage.reached}) or (
        coverage.is_general and has_ops and not is_narrowed
    )
    asked_dtypes, served = {dtype.lower() for dtype in question.dtypes}, scope.reach.only_dtypes
    if asked_dtypes and served and asked_dtypes.isdisjoint(served):
        coverage.gaps.append(Gap(names=served, why="The change serves that. Add it to --dtype."))
        is_reached = False
    if rebuilt := sorted(scope.reach.rebuilt_ops):
        coverage.notes.append(
            f"Of how the change makes the nodes of {few(rebuilt)}, only the shapes are compared."
        )
    coverage.is_exercised = is_reached or has_model

    missed = [op for op in coverage.reached if op not in ran]
    if left_out := [op for op in missed if asked_ops and op not in asked_ops]:
        coverage.gaps.append(Gap(names=left_out, why="The change reaches that. Add it to --op."))
    if without_case := [op for op in missed if op not in left_out]:
        why = "No case of that ran here. Add one to test-backend-ops, or leave out --dtype."
        coverage.gaps.append(Gap(names=without_case, why=why))
    if scope.llama_differs and not has_model and not _has_faults(run.review):
        why = "The model did not run on both builds. Try another --model or --dtype."
        coverage.gaps.append(Gap(names=["libllama"], why=why))
    if scope.tests_differ and not (coverage.code_differs or coverage.reached):
        why = "Only its new cases are taken from the change. Run it yourself."
        coverage.gaps.append(Gap(names=["test-backend-ops"], why=why))


def gap_sentences(review: Review) -> list[str]:
    gaps = review.coverage.gaps if review.coverage else []
    return [f"Not exercised: {few(gap.names, _MOST_FILES)}. {gap.why}" for gap in gaps]


def coverage_sentences(run: Run, review: Review) -> Iterator[str]:
    coverage = review.coverage
    if not coverage or not (coverage.tested or review.planned_checks or run.cases):
        return
    compared = {each.op: each.compared for each in coverage.tested if each.compared}
    cases = [run.cases[each.case] for each in run.comparisons]
    raced = [case.op for case in cases if case.backend == "ggml"]
    parts = [_cases_of(len(raced), len({*raced}))] if raced or not cases else []
    parts += ["the model"] if len(cases) > len(raced) else []
    yield (
        f"Compared {_cases_of(sum(compared.values()), len(compared))} with the base, and raced "
        f"{' and '.join(parts)}."
    )
    if coverage.reached:
        own = [each for each in coverage.tested if each.op in coverage.reached]
        done, listed = sum(x.compared + x.alone for x in own), sum(x.cases for x in own)
        is_whole = len(own) == len(coverage.reached)
        others = ", and perhaps any other op" if coverage.is_general else ""
        share = f" {done:,} of the {listed:,} cases of those ran." if is_whole else ""
        yield f"The change reaches {few(coverage.reached)}{others}.{share}"
    elif coverage.is_general:
        yield "The change may reach any op."
    yield from coverage.notes
    if alone := [each for each in coverage.tested if each.alone]:
        alone.sort(key=lambda each: each.op not in coverage.reached)
        yield (
            f"Not compared with the base, but tested on each side alone: "
            f"{plural(sum(each.alone for each in alone), 'case')} of {few([x.op for x in alone])}."
        )
    tested = {each.op for each in coverage.tested if each.compared or each.alone}
    unraced = [op for op in coverage.reached if op in tested and op not in raced]
    if _has_faults(review):
        yield "After a fault, no other op is raced."
    elif unraced and run.complete:
        yield f"Not raced, because no performance case suits: {few(unraced)}."


def _cases_of(cases: int, ops: int) -> str:
    return f"{plural(cases, 'case')} of {plural(ops, 'op')}" if cases else "nothing"


def _has_faults(review: Review) -> bool:
    return any(each.kind in FAILING for each in review.all_shifts)
