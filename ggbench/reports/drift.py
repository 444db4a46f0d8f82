"""Says how the machine differed between saved runs, and what the intervals allow for that."""

from collections.abc import Sequence

from ggbench.records.compare import Matching
from ggbench.records.yardstick import USUAL_DRIFT, Drift, was_busy
from ggbench.units import enumerated, significant

_MOST_NAMES = 3


def machine_differences(matching: Matching, run_names: Sequence[str]) -> list[str]:
    """Name the runs whose machine was so different that it may explain a change."""
    busy: dict[str, None] = {}
    differed = []
    for (baseline, other), drift in matching.drifts:
        if drift.source == "busy":
            busy |= {
                run_names[n]: None
                for n in (baseline, other)
                if was_busy(matching.runs[n].yardstick)
            }
        elif drift.source == "yardstick" and max(drift.slower, drift.faster) > USUAL_DRIFT:
            differed.append(
                f"The machine differed: in {run_names[other]}, {yardstick_text(drift)} as in "
                f"{run_names[baseline]}. No verdict is given that this could explain."
            )
    lines = differed[-_MOST_NAMES:]
    if differed[_MOST_NAMES:]:
        lines.append(f"It differed in {len(differed) - _MOST_NAMES} more of the runs.")
    if busy:
        which = enumerated([*busy]) if len(busy) <= _MOST_NAMES else f"{len(busy)} of the runs"
        lines.append(
            f"The machine was busy with other work in {which}. No verdict is given that this "
            "could explain. Measure again when it is idle."
        )
    processors = {run.environment.processor for run in matching.runs}
    if differed and len(processors) > 1:
        lines.append("To compare the machines themselves, pass --drift 10%.")
    return lines


def yardstick_text(drift: Drift) -> str:
    memory, arithmetic = (significant(r or 1) for r in (drift.memory_ratio, drift.arithmetic_ratio))
    return f"a fixed copy took {memory}x and a fixed sum {arithmetic}x as long"


def allowance_sentence(matching: Matching) -> str:
    """Say by how much the intervals were widened."""
    drifts = [drift for _, drift in matching.drifts if drift.source != "busy"]
    lead = "The runs were measured at different times"
    if not drifts:
        return f"{lead}, and so the machine's state counts."
    shares = sorted(share for drift in drifts for share in (drift.slower, drift.faster))
    extent = " to ".join(dict.fromkeys(f"{100 * share:.3g}%" for share in (shares[0], shares[-1])))
    agree = all(drift.source == "yardstick" for drift in drifts) and shares[-1] <= USUAL_DRIFT
    if agree:
        lead += ", and their yardsticks agree"
    return f"{lead}, so each interval is widened by {extent} for the machine's drift."
