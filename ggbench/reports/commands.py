"""The command that would measure given cases together."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial

from ggbench.ops.declaration import OPS
from ggbench.ops.tensors import format_shape
from ggbench.ops.work import multiplies, spell_param
from ggbench.records.run import CaseRecord
from ggbench.records.settings import AXES
from ggbench.reports.names import op_name, shape_name

_MAX_COMMANDS = 3


def joint_commands(cases: Sequence[CaseRecord], default_threads: int) -> list[str]:
    """One for each op with its parameters. A graph from Python has none."""
    groups: dict[str, list[CaseRecord]] = {}
    for case in cases:
        if case.op in OPS or case.op == "expr":
            groups.setdefault(op_name(case), []).append(case)
    return [
        shlex.join(_words(group, default_threads))
        for group in list(groups.values())[:_MAX_COMMANDS]
    ]


def _words(cases: Sequence[CaseRecord], default_threads: int) -> list[str]:
    def distinct(value: Callable[[CaseRecord], object]) -> list[str]:
        return list(dict.fromkeys(str(value(case)) for case in cases if value(case) is not None))

    first = cases[0]
    words = ["ggbench", first.op, *([str(first.params.get("expr"))] if first.op == "expr" else [])]
    lists = {name: distinct(partial(_spelled, name)) for name in AXES if name != "build"}
    if len(lists["backend"]) > 1:
        del lists["device"]  # each backend goes to its own
    usual = {"device": "cpu", "threads": str(default_threads)}
    for name, values in lists.items():
        option = AXES[name].option
        if not option.syntax.metavar:  # a command cannot list both of a flag's values
            words += [option.flag] if values == ["on"] else []
        elif values and values != [usual.get(name, option.default)]:
            words += [option.flag, ",".join(values)]
    takes_shape = first.op not in OPS or OPS[first.op].operands[0].default_shape
    if takes_shape and all(case.shape[0] == case.elements for case in cases):
        words += [
            "--size",
            ", ".join(distinct(shape_name)).replace("K, ", "K,").replace("M, ", "M,"),
        ]
    elif takes_shape:
        words += [
            w for shape in distinct(lambda c: format_shape(c.shape)) for w in ("--shape", shape)
        ]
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
