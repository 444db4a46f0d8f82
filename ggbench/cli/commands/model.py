from dataclasses import replace
from typing import Annotated

import typer

from ggbench.cases.known_models import KNOWN_MODELS
from ggbench.cases.models import CONTEXT, KV_DTYPE, MATRIX_DTYPE, TOKENS, read_model
from ggbench.cases.options import GGML_LIB, LABEL, METHOD, SEED, count
from ggbench.cli.options import OUTPUT, RESULTS, OutputOptions, Plot, ResultsDir, flag, taking
from ggbench.records.settings import AXES

EXAMPLES = (
    "llama.gguf --dtype file,f16,q8_0,q4_K --context 4096 --backend ggml",
    "llama-3-8b --batch 1,512",
    "llama-3-8b --ggml-lib old=DIR --ggml-lib new=DIR",
)


@taking(
    {
        "What if": [MATRIX_DTYPE, KV_DTYPE, TOKENS, CONTEXT],
        "Where it runs": [
            *(AXES[name].option for name in ("backend", "device", "threads")),
            GGML_LIB,
        ],
        "The method": [
            count("rounds", 1, 1000, "Fresh worker processes per op.", "5"),
            replace(METHOD["samples"], help="Timings per round. [default: 5]"),
            SEED,
            METHOD["timeout_s"],
            LABEL,
        ],
    }
)
def command(
    model: Annotated[
        str,
        typer.Argument(metavar="FILE_OR_NAME", help=f"A GGUF file, or {', '.join(KNOWN_MODELS)}."),
    ],
    output: OutputOptions,
    dry_run: Annotated[bool, flag("--dry-run", "Only show the sizes and the ops.", OUTPUT)] = False,
    no_save: Annotated[bool, flag("--no-save", "Do not save the run.", OUTPUT)] = False,
    plot: Plot = None,
    results_dir: ResultsDir = RESULTS,
    **given: object,
) -> None:
    """Only the file's header is read, and one op is measured at a time."""
    from ggbench.cli.measuring import command_line, run_to_its_end, tell_where_saved
    from ggbench.cli.output import Destination
    from ggbench.cli.progress import ProgressListener
    from ggbench.measuring.models import ModelMeasurement
    from ggbench.ops.errors import InputError
    from ggbench.planning.models import ModelSchedule
    from ggbench.records.store import Store
    from ggbench.reports.models import ModelReport

    if dry_run and plot:
        raise InputError("--dry-run gives nothing to plot. Leave one out.")
    header, scenarios = read_model(model, given)
    destination = Destination.choose(output, plot=plot, results_dir=results_dir)
    store, listener = (
        None if no_save or dry_run else Store.for_saving(results_dir),
        ProgressListener(),
    )
    measurement = ModelMeasurement(
        ModelSchedule.of(header, scenarios, given, command_line()), listener, store
    )
    run = (
        measurement.recording.planned()
        if dry_run
        else run_to_its_end(measurement, listener, destination)
    )
    try:
        destination.send(report := ModelReport(run))
    finally:
        tell_where_saved(measurement)
    if not dry_run and (reasons := report.troubles("failed", "wrong", "too_large")):
        destination.fail(reasons)
    if measurement.save_error:
        raise typer.Exit(1)
