"""The method, in plain sentences."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ggbench.backends.registry import BACKENDS
from ggbench.ops.work import mostly_reads
from ggbench.records.case import CaseRecord
from ggbench.records.run import Run
from ggbench.units import plural, significant


def method_sentence(run: Run, results: str = "Results") -> str:
    if not (measured := [case for case in run.cases if case.status == "ok"]):
        return "Nothing was timed."
    rounds = _extent((min(len(case.samples_s), run.settings.rounds) for case in measured), "round")
    samples = _extent((len(one) for case in measured for one in case.samples_s), "sample")
    how = "in full" if all(case.verified == "full" for case in measured) else "by sampling"
    state = "" if run.complete else "Incomplete run. "
    sentences = [f"{state}Medians of {rounds} of {samples}.", *_pairing(measured)]
    return " ".join([*sentences, f"{results} verified {how}."])


def _pairing(cases: Sequence[CaseRecord]) -> list[str]:
    reasons = dict.fromkeys(case.apart_because for case in cases if case.apart_because)
    some = "Some cases" if any(not case.shares for case in cases) else "The cases"
    lines = (
        [f"{some} alternated call by call in one process."] if any(c.shares for c in cases) else []
    )
    return lines + [f"Builds took turns in separate processes, because {each}." for each in reasons]


def whose_kernels(cases: Sequence[CaseRecord]) -> list[str]:
    """Say which kernels are our own. People come for ggml, and could take our figures for its."""
    ours = [name for name, entry in BACKENDS.items() if entry.is_ours]
    if not (used := dict.fromkeys(c.backend for c in cases if c.backend in ours and not c.build)):
        return []
    verb = "is" if len(used) == 1 else "are"
    line = f"{' and '.join(used)} {verb} ggbench's own kernels."
    if any(case.backend == "ggml" for case in cases):
        return [line]
    return [f"{line} ggml's can differ, even in which dtype is faster."]


def _extent(counts: Iterable[int], noun: str) -> str:
    ordered = sorted(counts)
    least, most = ordered[0], ordered[-1]
    return plural(most, noun) if least == most else f"{least} to {plural(most, noun)}"


def ceiling_sentences(run: Run) -> list[str]:
    lines = []
    alike = defaultdict(list)
    for copy in run.ceilings:
        alike[copy.device, "read" if mostly_reads(copy.op) else "copy"].append(copy)
    for (device, kind), copies in alike.items():
        if rates := sorted(copy.bandwidth_gbs for copy in copies if copy.bandwidth_gbs):
            extent = " to ".join(dict.fromkeys(map(significant, (rates[0], rates[-1]))))
            forms = {form for copy in copies if copy.form for form in copy.form.split(" or ")}
            nominal = copies[0].nominal_bandwidth_gbs
            lines.append(
                f"The {kind} ceiling on {device} is {extent} GB/s ({', '.join(sorted(forms))})"
                + (f"; the nominal bandwidth is {nominal:,.0f} GB/s." if nominal else ".")
            )
        lines += {f"No ceiling on {device}: {copy.reason}" for copy in copies if copy.reason}
    return lines
