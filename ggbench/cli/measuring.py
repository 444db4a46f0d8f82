"""Runs an experiment for a command, reports it, and sets the exit code."""

import shlex
import sys

import typer

from ggbench.cli import terminal
from ggbench.cli.expand import read_settings
from ggbench.cli.options import OutputOptions, RunOptions
from ggbench.cli.output import Destination
from ggbench.cli.progress import ProgressListener
from ggbench.harness.experiment import Case, Experiment
from ggbench.harness.runner import Runner
from ggbench.records.store import Store
from ggbench.reports.report import RunReport


def measure_and_report(cases: list[Case], options: RunOptions, output: OutputOptions) -> None:
    command = shlex.join(["ggbench", *sys.argv[1:]]).encode(errors="replace").decode()
    experiment = Experiment(cases, read_settings(options), options.label, command)
    destination = Destination.choose(output)
    listener = ProgressListener()
    saves = not (options.no_save or options.dry_run)
    store = Store.for_saving(options.results_dir) if saves else None
    runner = Runner(experiment, listener, store)
    if options.dry_run:
        destination.send(RunReport(runner.planned()))
        return
    try:
        with listener.showing():
            run = runner.run()
    except KeyboardInterrupt:
        kept = f"What was measured is in {runner.saved_path}" if runner.saved_path else ""
        terminal.tell(f"Interrupted. {kept}")
        if (partial := runner.so_far()).cases and destination.path is None:
            destination.send(RunReport(partial))
        raise
    try:
        destination.send(RunReport(run))
    finally:
        if runner.saved_path:
            terminal.tell(f"Saved as {runner.saved_path}")
    if any(case.status in ("failed", "wrong", "too_large") for case in run.cases):
        raise typer.Exit(1)
