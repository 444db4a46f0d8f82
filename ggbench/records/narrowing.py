"""Narrows a comparison of saved runs to some of their cases."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from ggbench.ops.declaration import op_named
from ggbench.ops.errors import InputError
from ggbench.ops.options import SAVED_DTYPES, SHAPE, SIZES, WORDS, Given, Option, listed
from ggbench.records.case import CaseRecord
from ggbench.records.run import Run

# Each option, with a case's value for it.
FILTERS: dict[Option[Any], Callable[[CaseRecord], object]] = {
    Option("op", listed(lambda _, word: op_named(word)), "Only these ops."): lambda c: c.op,
    Option("size", SIZES, "Only these counts of elements."): lambda c: c.elements,
    Option("shape", SHAPE, "Only this shape. Repeat for several."): lambda c: tuple(c.shape),
    Option("dtype", SAVED_DTYPES, "Only these dtypes."): lambda c: c.dtype,
    Option("backend", WORDS, "Only these backends."): lambda c: c.backend,
}


def narrowed(runs: Sequence[Run], given: Given) -> list[Run]:
    """Keep only the cases that pass the filters.

    A value that no case has is an error, since a gate would pass on what it never saw.
    """
    for option, value_of in FILTERS.items():
        if not (wanted := option.values(given)):
            continue
        present = dict.fromkeys(value_of(case) for run in runs for case in run.cases)
        for value in (value for value in wanted if value not in present):
            spell = option.syntax.spell
            raise InputError(
                f"no case is left for {option.flag} {spell(value)}. "
                f"Choose from: {', '.join(map(spell, present))}."
            )
        runs = [_keeping(run, [value_of(case) in wanted for case in run.cases]) for run in runs]
    return list(runs)


def _keeping(run: Run, is_kept: Sequence[bool]) -> Run:
    kept = [index for index in range(len(run.cases)) if is_kept[index]]
    comparisons = [
        replace(each, baseline=kept.index(each.baseline), case=kept.index(each.case))
        for each in run.comparisons
        if is_kept[each.baseline] and is_kept[each.case]
    ]
    cases = [run.cases[index] for index in kept]
    # A job's own findings are about all the cases.
    return replace(run.without_job(), cases=cases, comparisons=comparisons)
