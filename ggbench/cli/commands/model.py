from pathlib import Path
from typing import Annotated

import typer

from ggbench.cases.options import LABEL, SEED
from ggbench.cli.options import (
    OUTPUT,
    RESULTS,
    OutputOptions,
    Plot,
    ResultsDir,
    flag,
    option,
    taking,
)
from ggbench.model import options
from ggbench.model.known import KNOWN_MODELS
from ggbench.records.settings import AXES

EXAMPLES = (
    "llama-3-8b --dtype Q8_0,Q4_K_M,IQ4_XS",
    "part-of-a-download.gguf --context 512,8192 --kv-dtype f16,q8_0",
    "hf://ORG/REPO/FILE.gguf --ggml-lib old=DIR --ggml-lib new=DIR",
)
_METHOD = "The method"
_MODEL_HELP = f"A GGUF file or its start, hf://ORG/REPO/FILE, or {', '.join(KNOWN_MODELS)}."


@taking(
    {
        "What if": [options.MIXES, options.KV_DTYPE, options.BATCH, options.CONTEXT],
        "Where it runs": [options.BUILDS, options.DEVICE, AXES["threads"].option],
        _METHOD: [
            *(options.MAX_TIME, options.ROUNDS, options.SAMPLES, options.TIMEOUT),
            *(options.PEERS, SEED, LABEL),
        ],
    }
)
def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    output: OutputOptions,
    ops: Annotated[bool, flag("--ops", "Also race the model's matrices alone.", _METHOD)] = False,
    scratch: Annotated[
        Path | None,
        option("DIR", "Where stand-ins are written. [default: ~/.cache/ggbench]", _METHOD),
    ] = None,
    dry_run: Annotated[
        bool, flag("--dry-run", "Only show the sizes and the memory.", OUTPUT)
    ] = False,
    no_save: Annotated[bool, flag("--no-save", "Do not save the run.", OUTPUT)] = False,
    plot: Plot = None,
    results_dir: ResultsDir = RESULTS,
    **given: object,
) -> None:
    """llama.cpp runs the model. Where its weights are not at hand, made-up ones stand in."""
    from ggbench.cli.measuring import command_line, run_to_its_end, tell_where_saved
    from ggbench.cli.output import Destination
    from ggbench.cli.progress import ProgressListener
    from ggbench.files import default_cache, expand_home
    from ggbench.model.question import ModelQuestion
    from ggbench.model.report import ModelReport
    from ggbench.ops.errors import InputError
    from ggbench.records.store import Saving, Store

    if dry_run and (plot or ops):
        raise InputError("--dry-run gives nothing to plot or to race. Leave one out.")
    destination = Destination.choose(output, plot=plot, results_dir=results_dir)
    folder, listener = expand_home(scratch or default_cache()), ProgressListener()
    question = ModelQuestion(model, given, folder, command_line())
    question.protect(destination.path, destination.plot)
    if dry_run:
        destination.send(ModelReport(question.sizes(listener)))
        return
    saving = Saving(None if no_save else Store.for_saving(results_dir))
    measurement = question.measurement(ops, listener, saving)
    report = ModelReport(run_to_its_end(measurement, listener, destination))
    try:
        destination.send(report)
    finally:
        tell_where_saved(measurement.saving)
    if reasons := report.troubles():
        destination.fail(reasons)
    if measurement.saving.error:
        raise typer.Exit(1)
