from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ggbench.cases.options import GGML_LIB, LABEL, METHOD, ONLY_DTYPES, ONLY_OPS, SEED, count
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
    "master --op ssm-conv,mul-mat-id",
    "master --model llama-3.2-1b",
    "master my-branch --repo ../llama.cpp --cmake-arg -DGGML_CUDA=ON -o review.md",
    "--ggml-lib old=DIR --ggml-lib new=DIR --op add,mul-mat",
)
_BUILDS, _SCOPE = "The two builds", "What is checked and raced"
_CONTEXT = count("context", 1, 1 << 24, "Tokens in the cache of --model. [default: its prompt's]")


@taking(
    {
        _BUILDS: [
            replace(GGML_LIB, help="Instead of revisions, twice: the base, then the change.")
        ],
        _SCOPE: [
            replace(ONLY_OPS, help="Only these ops, by our names or by any of ggml's."),
            ONLY_DTYPES,
            AXES["device"].option,
            AXES["threads"].option,
            replace(METHOD["max_time_s"], help="For each race. [default: 30s to 210s]"),
            _CONTEXT,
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
    suite: Annotated[str, option("NAME_OR_FILE", "The cases of our own ops.", _SCOPE)] = "ggml",
    model: Annotated[
        str | None, option("FILE_OR_NAME", "Race this model in llama.cpp too.", _SCOPE)
    ] = None,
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
    a case looks too slow, but that is not proven, and 2 if nothing exercised the change."""
    from ggbench.cli.measuring import command_line, run_to_its_end, tell_where_saved
    from ggbench.cli.output import Destination
    from ggbench.cli.progress import ProgressListener
    from ggbench.files import default_cache, expand_home
    from ggbench.records.store import Store
    from ggbench.review.checkout import Checkout
    from ggbench.review.model_race import ModelChoice
    from ggbench.review.preparing import Builds, Question
    from ggbench.review.report import ReviewReport
    from ggbench.review.reviewing import Reviewing

    if len(revisions or ()) > 2:
        raise InputError("a review takes at most two revisions: the base, and then the change.")
    if given[GGML_LIB.name] and (revisions or repo or cmake_arg or build_cache):
        raise InputError("--ggml-lib names finished builds. Leave it out to build from git.")
    threshold, listener = parse_percent("--fail-if-slower", fail_if_slower), ProgressListener()
    cache, context = expand_home(build_cache or default_cache()), _CONTEXT.value(given)
    if context and model is None:
        raise InputError("--context is that of a model. Add --model, or leave it out.")
    del given[_CONTEXT.name]  # an op may have a parameter of that name
    choice = None if model is None else ModelChoice.find(model, context, cache)
    question = Question(suite, threshold, given, command_line(), fail_if_inconclusive, choice)
    question.request({}, listener)
    destination = Destination.choose(output, results_dir=results_dir)
    if choice:
        choice.protect(destination.path)
    checkout = Checkout.around(expand_home(repo or Path())) if revisions else None
    store = None if no_save else Store.for_saving(results_dir, checkout.top if checkout else None)
    with listener.showing():
        if checkout and revisions:
            builds = Builds.from_git(
                question, checkout, revisions, cmake_arg or [], cache, listener
            )
        else:
            builds = Builds.given(given)
    measurement = Reviewing(question, builds, listener, store)
    report = ReviewReport(run_to_its_end(measurement, listener, destination))
    try:
        destination.send(report)
    finally:
        tell_where_saved(measurement.saving)
    # A run that is not saved is a failure, which outranks an undecided review.
    verdict = "failed" if measurement.saving.error else report.judgement.verdict
    destination.conclude(verdict, report.reasons())
    if reason := report.judgement.why_empty:
        raise InputError(reason)
