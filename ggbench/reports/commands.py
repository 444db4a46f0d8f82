"""The command that would measure given cases together."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ggbench.files import content_hash
from ggbench.ops.declaration import OPS
from ggbench.ops.work import multiplies, spell_param
from ggbench.records.case import CaseRecord
from ggbench.records.pairing import differences
from ggbench.records.settings import AXES
from ggbench.reports.names import op_name, shape_name

_MAX_COMMANDS = 3


def joint_commands(pairs: Sequence[tuple[CaseRecord, CaseRecord]], threads: int) -> list[str]:
    """Write a command for each op and its parameters, or none if they cannot cover every pair.

    `threads` is what a command uses by default.
    """
    groups: dict[str, list[CaseRecord]] = {}
    for baseline, case in pairs:
        reshaped = replace(baseline, shape=case.shape)
        groups.setdefault(op_name(case), []).extend([reshaped, case])
    is_complete = len(groups) <= _MAX_COMMANDS and all(map(_can_be_typed, groups.values()))
    if not (is_complete and all(_are_told_apart(*pair) for pair in pairs)):
        return []
    return [shlex.join(_words(group, threads)) for group in groups.values()]


def _are_told_apart(baseline: CaseRecord, case: CaseRecord) -> bool:
    """Whether one command can measure both cases.

    If only the code changed between them, a command would measure today's code alone.
    """
    differing = differences(baseline.spelled, case.spelled) - {"build"}
    return bool(differing) or baseline.library_path != case.library_path


def _can_be_typed(cases: Sequence[CaseRecord]) -> bool:
    has_command = cases[0].op in (*OPS, "expr")  # a graph from Python has none
    # A command cannot list both of a flag's values, and kernel files go to its first backend.
    agrees = len({case.inplace for case in cases}) == 1
    kernels = [case for case in cases if case.build and case.backend != "ggml"]
    return (
        has_command
        and agrees
        and all(case.backend == cases[0].backend for case in kernels)
        and all(map(_is_unchanged, cases))
    )


def _is_unchanged(case: CaseRecord) -> bool:
    """Whether the build or kernel file that it names is still what was measured."""
    if not case.library_path:
        return True
    recorded = case.file_hashes.items()
    files = [Path(path) for path in case.loaded_files or [case.library_path]]
    try:
        return all(
            path.is_file() and (not recorded or (path.name, content_hash(path)) in recorded)
            for path in files
        )
    except (OSError, ValueError):
        return False


def _words(cases: Sequence[CaseRecord], default_threads: int) -> list[str]:
    def distinct(value: Callable[[CaseRecord], object]) -> list[str]:
        return list(dict.fromkeys(str(value(case)) for case in cases if value(case) is not None))

    first = cases[0]
    words = ["ggbench", first.op, *([str(first.params.get("expr"))] if first.op == "expr" else [])]
    lists = {name: distinct(partial(_spelled, name)) for name in AXES if name != "build"}
    if len(lists["backend"]) > 1 and len(lists["device"]) > 1:
        del lists["device"]  # each backend goes to its own
    usual = {"device": "cpu", "threads": str(default_threads)}
    for name, values in lists.items():
        option = AXES[name].option
        if not option.syntax.metavar:  # a command cannot list both of a flag's values
            words += [option.flag] if values == ["on"] else []
        elif values and values != [usual.get(name, option.default)]:
            words += [option.flag, ",".join(values)]
    if first.op not in OPS or OPS[first.op].operands[0].default_shape:
        for shape in distinct(shape_name):
            words += ["--shape", shape]
    unpermuted = {"permute": [0, 1, 2, 3]} if first.op == "cont" else {}
    for key, value in {**unpermuted, **first.params}.items():
        if first.op != "expr":
            words += [f"--{key.replace('_', '-')}", spell_param(first.op, key, value)]
        elif key != "expr":
            words += [
                "--input",
                f"{key.removesuffix('_shape')}={spell_param(first.op, key, value)}",
            ]
    named = {case.library_path: case for case in cases if case.library_path}
    for number, (path, case) in enumerate(named.items(), 1):
        if case.build or len(named) > 1:
            unique = [other.build for other in named.values()].count(case.build) == 1
            name = case.build if case.build and unique else f"{case.build or 'default'}{number}"
            words += ["--ggml-lib" if case.backend == "ggml" else "--kernel-file", f"{name}={path}"]
    return words


def _spelled(name: str, case: CaseRecord) -> str | None:
    # NumPy has one, whatever was asked.
    unchosen = name == "threads" and case.backend == "numpy" and not multiplies(case.op)
    return None if unchosen else case.spelled.get(name)
