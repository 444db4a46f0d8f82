"""Measures a command's request, reports it, and sets the exit code."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import astuple
from typing import Protocol

import typer

from ggbench.cases.expand import expand
from ggbench.cases.request import Request, read_request
from ggbench.cases.suites import cases_of_several
from ggbench.cases.works import read_works
from ggbench.cli import terminal, tuning
from ggbench.cli.options import ActionOptions, GateOptions, OutputOptions
from ggbench.cli.output import Destination
from ggbench.cli.progress import ProgressListener
from ggbench.measuring.measurement import Measurement
from ggbench.measuring.recording import Recording
from ggbench.ops.declaration import Op
from ggbench.ops.errors import InputError
from ggbench.ops.options import Given
from ggbench.planning.schedule import Schedule
from ggbench.records.gate import Gate, troubled
from ggbench.records.run import Run
from ggbench.records.store import Saving, Store
from ggbench.reports.kinds import report_of
from ggbench.reports.plans import PlanReport
from ggbench.reports.report import RunReport
from ggbench.reports.tables import trouble_notes


class Measuring(Protocol):
    saving: Saving

    def run(self) -> Run: ...

    def so_far(self) -> Run: ...


def command_line() -> str:
    return shlex.join(["ggbench", *sys.argv[1:]]).encode(errors="replace").decode()


def op_request(op: type[Op] | None, given: Given) -> Request:
    return read_request(expand(read_works(op, given), given), given, command_line())


def request_of_several(ops: Sequence[type[Op]], given: Given) -> Request:
    return read_request(cases_of_several(ops, given, ProgressListener()), given, command_line())


def measure_and_report(
    request: Request, output: OutputOptions, actions: ActionOptions, gate_options: GateOptions
) -> None:
    gate = Gate.parse(*astuple(gate_options))
    _require_judgeable(gate, request, actions)
    destination = Destination.choose(output, plot=actions.plot, results_dir=actions.results_dir)
    saves = not (actions.no_save or actions.dry_run or actions.profile is not None)
    store = Store.for_saving(actions.results_dir) if saves else None
    listener = ProgressListener()
    schedule = Schedule.of(request, listener)
    if actions.dump_kernel:
        tuning.dump_kernels(schedule.asked, actions.dump_kernel, listener)
    if actions.dry_run:
        plans = [job.plan for job in schedule.asked]
        destination.send(PlanReport(Recording(schedule).planned(), plans=plans))
    elif actions.profile is not None:
        tuning.profile(schedule, actions.profile)
    else:
        measurement = Measurement(schedule, listener, store, gate.slower)
        _measure(measurement, schedule.request, listener, gate, destination)


def _require_judgeable(gate: Gate, request: Request, actions: ActionOptions) -> None:
    if (gate or actions.plot) and (actions.dry_run or actions.profile is not None):
        raise InputError("--dry-run and --profile give nothing to plot or to gate. Leave one out.")
    if gate and not request.pairs:
        raise InputError(
            "a gate needs two cases that do the same work, as from two --ggml-lib builds. "
            "To gate against a saved run, use `ggbench compare`."
        )
    if gate.slower is not None and request.method.rounds < 2:
        raise InputError(
            "one round gives no interval, so the gate could never fail. Use --rounds 5."
        )


def _measure(
    measurement: Measurement,
    request: Request,
    listener: ProgressListener,
    gate: Gate,
    destination: Destination,
) -> None:
    run = run_to_its_end(measurement, listener, destination)
    report = RunReport(run)
    try:
        if gate:
            known = troubled(run.cases)
            result = gate.apply(run.cases, request.gated_pairs, run.comparisons, known)
            report = RunReport(run, result)
    finally:  # a gate that cannot judge must not cost the table, nor a full disk the run's name
        try:
            destination.send(report)
        finally:
            tell_where_saved(measurement.saving)
    rows = [report.rows[finding.case] for finding in troubled(run.cases)]
    reasons = trouble_notes(rows, report.rows)
    if report.gate:
        # A run that is not saved is a failure, which outranks an undecided gate.
        verdict = "failed" if measurement.saving.error else report.gate.verdict
        destination.conclude(verdict, [*reasons, *report.gate_sentences()])
    elif reasons:
        destination.fail(reasons)
    elif measurement.saving.error:
        raise typer.Exit(1)


def run_to_its_end(
    measurement: Measuring, listener: ProgressListener, destination: Destination
) -> Run:
    """Run a measurement with its progress shown. If it is cut short, show what it has found."""
    try:
        with listener.showing():
            return measurement.run()
    except (KeyboardInterrupt, OSError) as error:
        path = measurement.saving.path
        kept = f"What was measured is in {path}" if path else ""
        terminal.tell(f"Interrupted. {kept}" if isinstance(error, KeyboardInterrupt) else kept)
        partial = measurement.so_far()
        if (partial.cases or partial.job) and not (destination.path or destination.plot):
            destination.send(report_of(partial))
        raise


def tell_where_saved(saving: Saving) -> None:
    path, error = saving.path, saving.error
    if error:
        partial = f" Only its first rounds are in {path}" if path else ""
        terminal.tell(f"the run is not saved: {error}{partial}", "error: ")
    elif path:
        terminal.tell(f"Saved as {path}")
