"""Multiplies graphs, backends and the other settings out into cases, in the order given."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ggbench.backends import registry
from ggbench.backends.ggml.locate import find_library
from ggbench.backends.registry import Entry
from ggbench.cases.case import Case
from ggbench.cases.options import GGML_LIB, KERNEL_FILE, parse_name
from ggbench.cases.works import product, require_case_count
from ggbench.files import expand_home
from ggbench.ops.errors import InputError, blaming
from ggbench.ops.options import Given, Option
from ggbench.ops.work import Work
from ggbench.records.settings import AXES

# The work has its dtype, and the entry its backend and build.
_LISTED = [axis.option for name, axis in AXES.items() if name not in ("dtype", "backend", "build")]


def expand(works: Sequence[Work], given: Given) -> list[Case]:
    lists, cases = {option.name: option.values(given) for option in _LISTED}, []
    has_backend = bool(AXES["backend"].option.values(given))
    for work, entry in product(works, _entries(given)):
        is_replaceable = not has_backend and entry is registry.BACKENDS["cpu"]
        # A lone op, a peer and a user's kernel offer no choice of fusion.
        can_fuse = len(work.graph.nodes) > 1 and (entry is None or entry.is_ours)
        own = lists if can_fuse else lists | {"fusion": []}
        if not (work.graph.weights and (entry is None or entry.repacks)):
            own = own | {"repack": []}
        for values in product(*own.values()):
            case = Case.of(work, entry, **dict(zip(own, values, strict=True)))
            cases.append(replace(case, is_replaceable=is_replaceable))
        require_case_count(len(cases))
    return cases


def ggml_builds(given: Given) -> list[Entry]:
    with blaming(GGML_LIB.name):
        named = named_paths(GGML_LIB, given)
        return [registry.ggml_build(name, str(find_library(path))) for name, path in named]


def _entries(given: Given) -> list[Entry | None]:
    """The backends, with `ggml` standing for each named build, and then the users' kernels."""
    builds, kernels, ggml = (
        ggml_builds(given),
        named_paths(KERNEL_FILE, given),
        registry.BACKENDS["ggml"],
    )
    default = "ggml" if builds else "cpu" if kernels else registry.AUTO
    with blaming("backend"):
        chosen = [*map(registry.find_backend, AXES["backend"].option.values(given) or [default])]
    if builds and ggml not in chosen:
        chosen.append(ggml)
    entries: list[Entry | None] = []
    for entry in chosen:
        entries += builds if builds and entry is ggml else [entry]
    with blaming(KERNEL_FILE.name):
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


def named_paths(option: Option[tuple[str, str]], given: Given) -> list[tuple[str, Path]]:
    named = option.values(given)
    for number, (name, _) in enumerate(named):
        if parse_name("the name", name) in dict(named[:number]):
            raise InputError(
                f"{option.flag} has the name {name!r} twice. Give each its own.", option.name
            )
    return [(name, expand_home(Path(path))) for name, path in named]
