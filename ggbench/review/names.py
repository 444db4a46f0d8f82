"""The names of ggml's ops. A review spells them as ours are spelled: SSM_CONV is ssm-conv."""

import re
from collections.abc import Collection, Iterable
from functools import cache

from ggbench.ops.catalog import CHECKED
from ggbench.ops.declaration import op_named
from ggbench.ops.errors import unknown
from ggbench.review.sources import TESTS_SOURCE, Sources

OP_CONSTANT = r"GGML_(?:UNARY_|GLU_)?OP_([A-Z0-9_]+)"
_OUR_NAMES = {"cpy": "cast", "flash-attn-ext": "flash-attn"}
_FAMILIES = {"none", "count", "unary", "glu"}  # their constants name no op


@cache
def spelled(ggml_name: str) -> str:
    """Spell one of ggml's names. An op that we define too gets our name."""
    name = ggml_name.lower().replace("_", "-")
    return _OUR_NAMES.get(name) or op_named(name)


def declared_ops(sources: Sources) -> set[str]:
    header = sources.code(f"{sources.prefix}include/ggml.h")
    enums = re.findall(r"enum ggml_(?:unary_|glu_)?op\s*\{(.*?)\}", header, re.DOTALL)
    return {*map(spelled, re.findall(OP_CONSTANT, " ".join(enums)))} - _FAMILIES


def holds_one_of(name: str, ops: Iterable[str]) -> bool:
    """test-backend-ops names a case of several ops after them, as in rms-norm-mul-add."""
    return any(f"-{op}-" in f"-{name}-" for op in ops)


def require_plausible(asked: Iterable[str], sides: Iterable[Sources]) -> None:
    """Refuse a mistyped op before the builds. Only the built program knows all its names."""
    known: set[str] = set()
    for sources in sides:
        literals = re.findall(r'return "([A-Z0-9_]+)";', sources.code(TESTS_SOURCE))
        known |= declared_ops(sources) | {*map(spelled, literals)}
    require_known((name for name in asked if not holds_one_of(name, known)), known)


def require_known(asked: Iterable[str], ggml_ops: Collection[str]) -> None:
    for name in (name for name in asked if name not in {*CHECKED, *ggml_ops}):
        raise unknown("op", name, sorted({*CHECKED, *ggml_ops}))
