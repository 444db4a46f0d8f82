from dataclasses import replace

from ggbench.cases.options import (
    GGML_LIB,
    KERNEL_FILE,
    ONLY_DTYPES,
    ONLY_OPS,
    SEED,
    axis_options,
    count,
)
from ggbench.cli.options import OutputOptions, taking
from ggbench.ops.catalog import CHECKED, trials
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError, unknown

EXAMPLES = (
    "",
    "--backend torch --op pool1d,pool2d",
    "--ggml-lib new=build",
    "--op add --kernel-file mine=add.py",
)
_CASE = count("case", 1, 10**6, "Only this case of each op and dtype.")
_BACKEND, *_PLACE = axis_options("place", None)


@taking(
    {
        "The cases": [
            ONLY_OPS,
            ONLY_DTYPES,
            _CASE,
            replace(SEED, help="Seed of the shapes and values."),
        ],
        "Where they run": [
            replace(_BACKEND, help="[default: cpu, and cuda where it works]"),
            *_PLACE,
            GGML_LIB,
            replace(KERNEL_FILE, help="Your own kernel(out, *inputs) for the one --op."),
        ],
    }
)
def command(output: OutputOptions, **given: object) -> None:
    """Exits 1 if a result is wrong, or a backend crashes on a case that it claims."""
    from ggbench.cli.output import Destination
    from ggbench.cli.progress import ProgressListener
    from ggbench.measuring.conformance import check, targets
    from ggbench.reports.checks import CheckReport, fault_sentence

    seed, names, number = (
        SEED.value(given) or 0,
        dict.fromkeys(ONLY_OPS.values(given)),
        _CASE.value(given),
    )
    for name in names.keys() - CHECKED:
        raise unknown("op", name, CHECKED)
    if given[KERNEL_FILE.name] and (len(names) != 1 or "expr" in names):
        raise InputError("a kernel file computes one op. Name it, as in --op add.")
    found = trials(seed, names or CHECKED, ONLY_DTYPES.values(given) or tuple(DType))
    if not (chosen := [trial for trial in found if number in (None, trial.number)]):
        raise InputError("no case matches these filters. Leave out --case or --dtype.")
    destination, listener = Destination.choose(output), ProgressListener()
    jobs = list(targets(given, listener))
    with listener.showing():
        outcomes = check(chosen, seed, jobs, listener)
    destination.send(CheckReport(seed, outcomes))
    if faults := [outcome for outcome in outcomes if outcome.command]:
        destination.fail([*map(fault_sentence, faults)])
    if all(outcome.status == "unsupported" for outcome in outcomes):
        raise InputError(
            "every case is unsupported, so nothing was checked. Try another --backend or --op."
        )
