"""Which cases are alive together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ggbench.records.pairing import Pair


@dataclass(frozen=True)
class Lineup:
    """Cases measured in the same rounds. One round of a lineup is a heat."""

    cases: tuple[int, ...]
    take_turns: bool = True  # else they do not fit together, and run one after the other


def schedule(
    works: Mapping[int, str], pairs: Sequence[Pair], fits: Callable[[Sequence[int]], bool]
) -> list[Lineup]:
    """Keep cases that do the same work together; failing that, each with its baseline."""
    lineups = []
    for work in dict.fromkeys(works.values()):
        group = tuple(case for case in works if works[case] == work)
        if fits(group):
            lineups.append(Lineup(group))
            continue
        within = [pair for pair in pairs if set(pair) <= set(group)]
        lineups += [Lineup(pair, take_turns=fits(pair)) for pair in within]
        lineups += [Lineup((case,)) for case in group if not any(case in p for p in within)]
    return lineups
