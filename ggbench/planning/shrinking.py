"""For a case that is too large: which option to lower, and how far."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ggbench.backends.registry import Entry
from ggbench.cases.case import Case
from ggbench.cases.options import SHAPES, SIZE
from ggbench.cases.works import read_works
from ggbench.ops.declaration import DEFAULT_SHAPE, OPS
from ggbench.ops.errors import InputError
from ggbench.ops.options import COUNTS
from ggbench.ops.spelling import format_count
from ggbench.ops.tensors import format_shape
from ggbench.ops.work import Work

_MOST_TRIES = 20


@dataclass(frozen=True)
class _Count:
    """A number in an option, on which the case's memory may depend."""

    option: str
    value: int
    growth: float  # against the option's default
    spell: Callable[[int], str] = format_count  # the whole option, with another number


def largest_that_fits(case: Case, entry: Entry, room_bytes: float) -> str | None:
    """Suggest an option's largest value that fits, trying the most raised option first."""
    for count in sorted(_counts(case.work), key=lambda count: (-count.growth, -count.value)):
        value, size_bytes = count.value, case.plan_on(entry).size_bytes
        for _ in range(_MOST_TRIES):
            if not (value := _rounded_down(int(0.99 * value * room_bytes / size_bytes))):
                break
            options = {**case.work.options, count.option: count.spell(value)}
            try:
                (work,) = read_works(OPS.get(case.work.op), options)
            except InputError:
                break
            if (size_bytes := replace(case, work=work).plan_on(entry).size_bytes) <= room_bytes:
                name = count.option.replace("_", " ")
                name = f"number of {name}" if name.endswith("s") else name
                return f"The largest {name} that fits is about {count.spell(value)}"
    return None


def _counts(work: Work) -> Iterator[_Count]:
    if not work.options:  # a graph from Python, or one of a model's
        return
    op = OPS.get(work.op)
    if default := op.operands[0].default_shape if op else DEFAULT_SHAPE:
        growth = work.elements / math.prod(SHAPES.read(default)[0])
        if shape := SHAPES.value(work.options):
            axis = max(reversed(range(len(shape))), key=shape.__getitem__)

            def spell(length: int) -> str:
                return format_shape([*shape[:axis], length, *shape[axis + 1 :]])

            yield _Count(SHAPES.name, shape[axis], growth, spell)
        else:
            yield _Count(SIZE.name, work.elements, growth)
    for option in op.options() if op else ():
        if option.syntax is COUNTS and (usual := option.value({})):
            value = option.value(work.options) or usual
            yield _Count(option.name, value, value / usual)


def _rounded_down(count: int) -> int:
    """Round down to a number that is easy to type and, if large, fits any dtype's whole blocks."""
    unit = next((unit for unit in (1 << 20, 1 << 10, 1 << 8) if count >= 10 * unit), 1)
    return count // unit * unit
