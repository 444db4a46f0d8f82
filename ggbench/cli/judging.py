"""The options that say how cases are judged: baselines, percentages and the gate."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from ggbench.cli.options import GateOptions
from ggbench.cli.parsing import (
    parse_assignment,
    parse_device,
    parse_dtype_label,
    parse_integer,
    parse_switch,
)
from ggbench.ops.errors import InputError, quoted, unknown
from ggbench.records.gate import Gate


def parse_baseline(texts: Sequence[str], also: Sequence[str] = ()) -> dict[str, str]:
    """Settings as `pairing.traits` spells them. The keys in `also` keep their value as typed."""
    switch = partial(parse_switch, "--baseline")
    spellers: dict[str, Callable[[str], str]] = {
        "dtype": parse_dtype_label,
        "backend": str.lower,
        "threads": lambda value: str(parse_integer("--baseline threads", value)),
        **dict.fromkeys(("fusion", "inplace"), lambda value: "on" if switch(value) else "off"),
        **dict.fromkeys(("build", *also), str),
        "device": parse_device,
    }
    baseline = {}
    for text in texts:
        key, value = parse_assignment("--baseline", text, "dtype=f32")
        if key.lower() not in spellers:
            raise unknown("baseline key", key, spellers)
        baseline[key.lower()] = spellers[key.lower()](value)
    return baseline


def parse_percent(option: str, text: str) -> float:
    """As a fraction. A bare `5` is 5%, but a bare `0.05` could be 5% or 0.05%."""
    found = re.fullmatch(r"\s*([0-9]{1,6}(?:[.,][0-9]{1,2})?|[0-9]?\.[0-9]{1,9})\s*(%?)\s*", text)
    if not found:
        raise InputError(f"{option} takes a percentage such as 5%, not {quoted(text)}.")
    value = float(found[1].replace(",", "."))
    if not found[2] and value % 1:
        raise InputError(
            f"{option} {quoted(text)} could be a percentage or a ratio. Add the sign, as in 5%."
        )
    return value / 100


def parse_gate(options: GateOptions) -> Gate:
    slower, larger = options.fail_if_slower, options.fail_if_larger
    return Gate(
        None if slower is None else parse_percent("--fail-if-slower", slower),
        None if larger is None else parse_percent("--fail-if-larger", larger),
        options.fail_if_inconclusive,
    )
