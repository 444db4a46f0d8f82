from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ggbench.cases.options import GGML_LIB, LABEL, METHOD, ONLY_DTYPES, ONLY_OPS, SEED
from ggbench.cli.options import (
    GATE,
    OUTPUT,
    RESULTS,
    OutputOptions,
    ResultsDir,
    flag,
    option,
    taking,
)
from ggbench.ops.errors import InputError
from ggbench.ops.spelling import parse_percent
from ggbench.records.settings import AXES

EXAMPLES = (
    "master",
    "master my-branch --repo ../llama.cpp --cmake-arg -DGGML_CUDA=ON -o review.md",
    "--ggml-lib old=DIR --ggml-lib new=DIR --op add,mul-mat",
)
_BUILDS, _SCOPE = "The two builds", "What is checked and raced"


@taking(
    {
        _BUILDS: [
            replace(GGML_LIB, help="Instead of revisions, twice: the base, then the change.")
        ],
        _SCOPE: [
            ONLY_OPS,
            ONLY_DTYPES,
            AXES["device"].option,
            AXES["threads"].option,
            replace(METHOD["max_time_s"], help="For the race. [default: 200s, or 30s with --op]"),
            SEED,
        ],
        OUTPUT: [LABEL],
    }
)
def command(
    output: OutputOptions,
    revisions: Annotated[
        list[str] | None,
        typer.Argument(metavar="[BASE] [CHANGE]", help="The change defaults to the working tree."),
    ] = None,
    repo: Annotated[Path | None, option("DIR", "The checkout. [default: here]", _BUILDS)] = None,
    cmake_arg: Annotated[
        list[str] | None, option("ARG", "For both builds. Repeat for several.", _BUILDS)
    ] = None,
    build_cache: Annotated[
        Path | None, option("DIR", "Where builds are kept. [default: ~/.cache/ggbench]", _BUILDS)
    ] = None,
    suite: Annotated[str, option("NAME_OR_FILE", "The cases of the race.", _SCOPE)] = "ggml",
    fail_if_slower: Annotated[str, option("PERCENT", "The slowdown that fails.", GATE)] = "5%",
    fail_if_inconclusive: Annotated[
        bool, flag("--fail-if-inconclusive", "Exit 1 if such a slowdown is not ruled out.", GATE)
    ] = False,
    no_save: Annotated[bool, flag("--no-save", "Do not save the run.", OUTPUT)] = False,
    results_dir: ResultsDir = RESULTS,
    **given: object,
) -> None:
    """The base is the commit at which the change left BASE, as in a pull request. Exits 1 on a new
    wrong result or crash, a case that no longer runs, or a slowdown past the threshold. Exits 3 if
    a case looks too slow, but that is not proven."""
    from ggbench.cli.measuring import command_line, run_to_its_end, tell_where_saved
    from ggbench.cli.output import Destination
    from ggbench.cli.progress import ProgressListener
    from ggbench.files import default_cache, expand_home
    from ggbench.records.store import Store
    from ggbench.review.checkout import Checkout
    from ggbench.review.preparing import Builds, Question
    from ggbench.review.report import ReviewReport

    if len(revisions or ()) > 2:
        raise InputError("a review takes at most two revisions: the base, and then the change.")
    if given[GGML_LIB.name] and (revisions or repo or cmake_arg or build_cache):
        raise InputError("--ggml-lib names finished builds. Leave it out to build from git.")
    threshold, listener = parse_percent("--fail-if-slower", fail_if_slower), ProgressListener()
    question = Question(suite, threshold, given, command_line(), fail_if_inconclusive)
    question.request({}, listener)
    destination = Destination.choose(output, results_dir=results_dir)
    checkout = Checkout.around(expand_home(repo or Path())) if revisions else None
    store = None if no_save else Store.for_saving(results_dir, checkout.top if checkout else None)
    with listener.showing():
        if checkout and revisions:
            cache = expand_home(build_cache or default_cache())
            builds = Builds.from_git(checkout, revisions, cmake_arg or [], cache, listener)
        else:
            builds = Builds.given(given)
    measurement = question.measurement(builds, listener, store)
    report = ReviewReport(run_to_its_end(measurement, listener, destination))
    try:
        destination.send(report)
    finally:
        tell_where_saved(measurement.saving)
    # A run that is not saved is a failure, which outranks an undecided review.
    verdict = "failed" if measurement.saving.error else report.judgement.verdict
    destination.conclude(verdict, report.reasons())
    statuses = {case.status for case in report.run.cases}
    if not report.run.comparisons and statuses - {"ok", "unsupported"}:
        raise InputError("no case ran on both builds, so speed was not judged. Try another --op.")
    if not (report.judgement.review.passed_checks or report.run.comparisons):
        raise InputError("neither build runs any of these cases. Try another --op or --dtype.")
