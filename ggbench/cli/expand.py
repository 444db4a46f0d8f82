"""From options to cases and an experiment."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ggbench.backends import registry
from ggbench.backends.ggml.locate import find_library
from ggbench.backends.registry import Entry
from ggbench.backends.system import expand_home
from ggbench.cli import judging, parsing
from ggbench.cli.graphs import Workload
from ggbench.cli.options import CaseOptions, MethodOptions
from ggbench.harness.experiment import Case, Experiment, require_case_count, require_name
from ggbench.ops.errors import InputError
from ggbench.records.run import Settings

Item = TypeVar("Item")


def expand_cases(workloads: Sequence[Workload], options: CaseOptions) -> list[Case]:
    threads = [
        parsing.parse_integer("--threads", text)
        for text in parsing.split_list("--threads", options.threads or [])
    ]
    fusions = [
        parsing.parse_switch("--fusion", text)
        for text in parsing.split_list("--fusion", options.fusion or ["on"])
    ]
    devices = [*map(parsing.parse_device, parsing.split_list("--device", options.device or []))]
    entries = _entries(options)
    settings = len(entries) * (len(devices) or 1) * (len(threads) or 1)
    require_case_count(len(workloads) * settings)
    cases = []
    for load, entry, device, count in itertools.product(
        workloads, entries, _or_none(devices), _or_none(threads)
    ):
        case = Case(load.graph, entry, device, count, options.inplace, True, load.description)
        cases += [case] if case.fusion is None else [replace(case, fuse=on) for on in fusions]
        require_case_count(len(cases))
    return cases


def read_experiment(cases: list[Case], options: MethodOptions, command: str) -> Experiment:
    given: dict[str, Any] = {
        name: getattr(options, name) for name in ("rounds", "samples", "warmup", "seed", "head")
    }
    given["verify"] = options.verify and options.verify.strip().lower()
    given["fill"] = None if options.fill is None else parsing.parse_fill(options.fill)
    given |= {"timeout_s": options.timeout, "ceiling": options.ceiling}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    baseline = judging.parse_baseline(options.baseline or [])
    return Experiment(cases, settings, options.label, command, baseline)


def ggml_builds(texts: Sequence[str] | None) -> list[Entry]:
    named = _named_paths("--ggml-lib", texts, "old=build")
    return [registry.ggml_build(name, str(find_library(path))) for name, path in named]


def _entries(options: CaseOptions) -> list[Entry | None]:
    """The backends, with `ggml` standing for each named build, and then the users' kernels."""
    builds = ggml_builds(options.ggml_lib)
    kernels = _named_paths("--kernel-file", options.kernel_file, "mine=kernel.py")
    default = "ggml" if builds else "cpu" if kernels else registry.AUTO
    chosen = [
        registry.find_backend(text)
        for text in parsing.split_list("--backend", options.backend or [default])
    ]
    if builds and registry.BACKENDS["ggml"] not in chosen:
        chosen.append(registry.BACKENDS["ggml"])
    entries: list[Entry | None] = []
    for entry in chosen:
        entries += builds if builds and entry is registry.BACKENDS["ggml"] else [entry]
    return entries + [_user_kernel(name, path, chosen[0]) for name, path in kernels]


def _user_kernel(name: str, path: Path, base: Entry | None) -> Entry:
    if base is None or base.name not in registry.ARRAY_BACKENDS:
        raise InputError(
            "--kernel-file works on the arrays of the first backend, which must be one of "
            f"{', '.join(registry.ARRAY_BACKENDS)}. Try --backend cpu."
        )
    if not path.is_file():
        raise InputError(f"there is no file {path}. Check the path after --kernel-file {name}=.")
    return registry.user_kernel(name, str(path.absolute()), base.name)


def _named_paths(option: str, texts: Sequence[str] | None, example: str) -> list[tuple[str, Path]]:
    named = [parsing.parse_assignment(option, text, example) for text in texts or []]
    for number, (name, _) in enumerate(named):
        require_name("name", name)
        if name in dict(named[:number]):
            raise InputError(f"{option} has the name {name!r} twice. Give each its own.")
    return [(name, expand_home(Path(path))) for name, path in named]


def _or_none(values: Sequence[Item]) -> Sequence[Item | None]:
    return values or [None]
