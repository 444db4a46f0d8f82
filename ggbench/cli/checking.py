"""Runs `ggbench check`: picks cases and backends from the options, and reports."""

import shlex
from dataclasses import replace

import typer

from ggbench.cli import parsing
from ggbench.cli.expand import expand_cases
from ggbench.cli.graphs import Workload
from ggbench.cli.options import CaseOptions, CheckOptions, OutputOptions
from ggbench.cli.output import Destination
from ggbench.cli.progress import ProgressListener
from ggbench.harness.conformance import CheckCase, check, check_cases
from ggbench.harness.experiment import require_between
from ggbench.harness.listener import Listener
from ggbench.harness.placement import Placement, place
from ggbench.harness.probe import Prober
from ggbench.ops.catalog import TRIALS
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError, unknown
from ggbench.reports.checks import CheckReport


def check_and_report(options: CheckOptions, output: OutputOptions) -> None:
    cases, destination = _chosen_cases(options), Destination.choose(output)
    listener = ProgressListener()
    targets, outcomes = _targets(options, cases[0], listener), []
    with listener.showing():
        for target in targets:
            with Prober(Listener()) as prober:  # a crash's last words are in its outcome
                for case in cases:
                    outcome = check(case, options.seed, target, prober)
                    if outcome.status in ("wrong", "failed"):
                        outcome.command = _repeating(case, options, target)
                    outcomes.append(outcome)
                    share = len(outcomes) / len(cases) / len(targets)
                    listener.progress(share, f"{target.entry.title}, {case.op}")
    report = CheckReport(options.seed, outcomes)
    destination.send(report)
    if any(outcome.command for outcome in outcomes):
        raise typer.Exit(1)
    if all(outcome.status == "unsupported" for outcome in outcomes):
        raise InputError("every case is unsupported, so nothing was checked. Widen the filters.")


def _chosen_cases(options: CheckOptions) -> list[CheckCase]:
    require_between("seed", options.seed, 0, 2**63 - 1)
    names = [name.lower() for name in parsing.split_list("--op", options.op or [])]
    for name in set(names) - TRIALS.keys():
        raise unknown("op", name, TRIALS)
    dtypes = [DType.parse(text) for text in parsing.split_list("--dtype", options.dtype or [])]
    found = check_cases(options.seed, dict.fromkeys(names) or TRIALS, dtypes or tuple(DType))
    if cases := [case for case in found if options.case in (None, case.number)]:
        return cases
    raise InputError("no case matches these filters. Leave out --case or --dtype.")


def _targets(options: CheckOptions, any_case: CheckCase, listener: Listener) -> list[Placement]:
    """Each backend with its device and threads. By default, ours that work here."""
    chosen = CaseOptions(
        backend=options.backend,
        device=options.device,
        threads=options.threads,
        ggml_lib=options.ggml_lib,
    )
    by_default = not (options.backend or options.ggml_lib or options.device)
    if by_default:
        chosen = replace(chosen, backend=["cpu", "cuda"])
    targets = []
    for placement in place(expand_cases([Workload(any_case.graph)], chosen), listener):
        if placement.device:
            targets.append(placement)
        elif by_default:
            listener.note(f"Not checking {placement.entry.name}: {placement.refusal}")
        else:
            raise InputError(f"{placement.entry.name} cannot be checked: {placement.refusal}")
    return targets


def _repeating(case: CheckCase, options: CheckOptions, target: Placement) -> str:
    assert target.device
    words = ["--op", case.op, "--dtype", case.dtype, "--case", case.number, "--seed", options.seed]
    if target.entry.build:
        words += ["--ggml-lib", f"{target.entry.build}={target.entry.arguments[0]}"]
    else:
        words += ["--backend", target.entry.name]
    words += ["--threads", target.threads] if target.threads else ["--device", target.device.id]
    return shlex.join(["ggbench", "check", *map(str, words)])
