"""The settings in which cases that do the same work may differ.

A row here gives a setting its option, suite key and Python keyword, its lists and baselines,
its field in the record, and its column in tables and CSV. Code acts on it through `job.settings`.
A new row needs a default, which older runs then have.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from ggbench.ops.declaration import Op
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.errors import InputError, blaming, unknown
from ggbench.ops.options import (
    DTYPES,
    FLAG,
    SAVED_DTYPES,
    SWITCHES,
    WORDS,
    Given,
    Option,
    listed,
    named,
    one,
    whole,
)
from ggbench.units import plural

Spelled: TypeAlias = Mapping[str, str]  # settings as users type them
_DEVICES = listed(lambda _, text: f"cuda:{text}" if text.isdigit() else text)


def _parse_cache(flag: str, text: str) -> str:
    if (word := text.strip().lower()) not in ("warm", "cold"):
        raise unknown("state of the cache", text, ["warm", "cold"])
    return word


@dataclass(frozen=True)
class Axis:
    option: Option[Any]
    about: Literal["work", "place"]
    phrase: Callable[[Any], str] = str  # a value in a sentence
    follows_backend: bool = False  # so a difference between two backends needs no mention
    offered: Callable[[type[Op] | None], bool] = lambda op: True  # None is an expression


class Settings(Struct, kw_only=True):
    """The settings of a case. None means that we may choose, or that the setting does not apply."""

    dtype: Annotated[
        str,
        Axis(
            Option(
                "dtype",
                DTYPES,
                "f32, f16, bf16, or a type such as q4_K. f16:f32 gives each input its own.",
                "f32",
            ),
            "work",
        ),
    ]
    backend: Annotated[
        str,
        Axis(
            Option("backend", WORDS, "What runs it; see `ggbench devices`. [default: auto]"),
            "place",
        ),
    ]
    # A ggml build's or a kernel file's name. Their own options give it.
    build: Annotated[
        str | None,
        Axis(Option("build", one("", lambda _, name: name), ""), "place", offered=lambda op: False),
    ] = None
    device: Annotated[
        str | None,
        Axis(
            Option("device", _DEVICES, "Where it runs: cpu, cuda:0 or just 0."),
            "place",
            follows_backend=True,
        ),
    ]
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=2**62)] | None,
        Axis(
            Option(
                "threads",
                listed(whole(1, 1024)),
                "CPU threads. [default: the usable physical cores]",
            ),
            "place",
            lambda count: plural(count, "thread"),
            follows_backend=True,
        ),
    ]
    inplace: Annotated[
        bool,
        Axis(
            Option("inplace", FLAG, "Write the result over an input.", "off"),
            "work",
            lambda on: "in place" if on else "out of place",
            offered=lambda op: op is None or issubclass(op, Elementwise),
        ),
    ]
    fusion: Annotated[
        bool | None,
        Axis(
            Option("fusion", SWITCHES, "on for one kernel, off for one per op.", "on"),
            "work",
            lambda on: "fused" if on else "unfused",
            follows_backend=True,
            offered=lambda op: op is None,
        ),
    ] = None
    cache: Annotated[
        str,
        Axis(
            Option(
                "cache",
                listed(_parse_cache),
                "warm repeats on the same tensors; cold rotates through copies of them.",
                "warm",
            ),
            "place",
        ),
    ] = "warm"
    repack: Annotated[
        bool | None,
        Axis(
            Option("repack", SWITCHES, "Let ggml repack weights, as llama.cpp does.", "on"),
            "place",
            lambda on: "repacking on" if on else "repacking off",
            follows_backend=True,
            offered=lambda op: op is not None and op.has_weights(),
        ),
    ] = None

    @property
    def spelled(self) -> Spelled:
        """The settings as text. Those that are None are left out, but a missing build is ''."""
        values = ((axis.option, getattr(self, name)) for name, axis in AXES.items())
        given = {option.name: option.syntax.spell(v) for option, v in values if v is not None}
        return {name: given.get(name, "") for name in AXES if name in given or name == "build"}

    @property
    def setting_values(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in AXES)


AXES: dict[str, Axis] = {
    name: hint.__metadata__[0] for name, hint in Settings.__annotations__.items()
}
BASELINE = Option(
    "baseline", named("KEY=VALUE", "dtype=f32"), "What the others are compared with: dtype=f32."
)


def read_baseline(given: Given, also: Collection[str] = ()) -> dict[str, str]:
    """Read the baseline option. The keys in `also` keep their value as it was typed."""
    baseline = {}
    with blaming(BASELINE.name):
        for spelling, text in BASELINE.values(given):
            if (key := spelling.lower()) in AXES:
                option = AXES[key].option
                if key == "dtype":
                    option = replace(option, syntax=SAVED_DTYPES)
                baseline[key] = option.syntax.spell(option.value({key: text}))
            elif key in also:
                baseline[key] = text
            else:
                raise unknown("baseline key", spelling, [*AXES, *also])
    return baseline


def no_such_baseline(baseline: Spelled, cases: Collection[Settings]) -> InputError:
    wanted = " and ".join(f"{key}={value}" for key, value in baseline.items())
    present = {f"{key}={c.spelled[key]}" for c in cases for key in baseline if c.spelled.get(key)}
    listing = ", ".join(sorted(present)) or "none"
    return InputError(f"no case has {wanted}. There are: {listing}.", BASELINE.name)
