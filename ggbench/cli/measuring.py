"""Runs an experiment for a command, reports it, and sets the exit code."""

import shlex
import sys

import typer

from ggbench.cli import terminal, tuning
from ggbench.cli.expand import read_experiment
from ggbench.cli.judging import parse_gate
from ggbench.cli.options import ActionOptions, GateOptions, MethodOptions, OutputOptions
from ggbench.cli.output import Destination
from ggbench.cli.progress import ProgressListener
from ggbench.harness.experiment import Case, Experiment
from ggbench.harness.ledger import Ledger
from ggbench.harness.runner import Runner
from ggbench.ops.errors import InputError
from ggbench.records.gate import Gate
from ggbench.records.store import Store
from ggbench.reports.plans import PlanReport
from ggbench.reports.report import RunReport


def measure_and_report(
    cases: list[Case],
    method: MethodOptions,
    actions: ActionOptions,
    gate_options: GateOptions,
    output: OutputOptions,
) -> None:
    command = shlex.join(["ggbench", *sys.argv[1:]]).encode(errors="replace").decode()
    experiment, gate = read_experiment(cases, method, command), parse_gate(gate_options)
    _require_judgeable(gate, experiment, actions)
    destination = Destination.choose(output, plot=actions.plot)
    saves = not (actions.no_save or actions.dry_run or actions.profile is not None)
    store = Store.for_saving(actions.results_dir) if saves else None
    listener = ProgressListener()
    ledger = Ledger(experiment, listener)
    if actions.dump_kernel:
        tuning.dump_kernels(ledger, actions.dump_kernel, listener)
    if actions.dry_run:
        destination.send(PlanReport(ledger.planned(), plans=[case.plan for case in cases]))
    elif actions.profile is not None:
        tuning.profile(ledger, actions.profile)
    elif not _measure(Runner(ledger, listener, store), ledger, listener, gate, destination):
        raise typer.Exit(1)


def _require_judgeable(gate: Gate, experiment: Experiment, actions: ActionOptions) -> None:
    if (gate or actions.plot) and (actions.dry_run or actions.profile is not None):
        raise InputError("--dry-run and --profile give nothing to plot or to gate. Leave one out.")
    if gate and not experiment.pairs:
        raise InputError(
            "a gate needs two cases that do the same work, as from two --ggml-lib builds. "
            "To gate against a saved run, use `ggbench compare`."
        )
    if gate.slower is not None and experiment.settings.rounds < 2:
        raise InputError(
            "one round gives no interval, so the gate could never fail. Use --rounds 5."
        )


def _measure(
    runner: Runner, ledger: Ledger, listener: ProgressListener, gate: Gate, destination: Destination
) -> bool:
    """Whether all went well."""
    try:
        with listener.showing():
            run = runner.run()
    except KeyboardInterrupt:
        kept = f"What was measured is in {runner.saved_path}" if runner.saved_path else ""
        terminal.tell(f"Interrupted. {kept}")
        if (partial := ledger.so_far()).cases and not (destination.path or destination.plot):
            destination.send(RunReport(partial))
        raise
    result = None
    try:
        result = gate.judge(run.cases, ledger.experiment.pairs, run.comparisons) if gate else None
    finally:  # a gate that cannot judge must not cost the table
        destination.send(RunReport(run, result))
        if runner.saved_path:
            terminal.tell(f"Saved as {runner.saved_path}")
    troubled = any(case.status in ("failed", "wrong", "too_large") for case in run.cases)
    return not troubled and (result is None or result.passed)
