"""What `ggbench model` is asked: which model, and under which dtypes, batches and contexts."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ggbench.cases.known_models import KNOWN_MODELS
from ggbench.cases.works import product
from ggbench.files import expand_home
from ggbench.ops.definitions.casting import ENCODED
from ggbench.ops.dtypes import FLOATS, DType, any_of
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.options import COUNTS, Given, Option, at_least_one, listed

if TYPE_CHECKING:
    from ggbench.cases.gguf_header import ModelHeader
    from ggbench.cases.model_steps import Scenario

OWN_TYPES = "file"
_KNOWN_DTYPE = DType.Q4_K


def _parse_dtype(flag: str, name: str) -> DType | None:
    if name.lower() == OWN_TYPES:
        return None
    if (dtype := DType.parse(name)) is DType.I32:
        raise InputError(f"{flag} takes {OWN_TYPES}, a float or a quantised type, not i32.")
    return dtype


def _parse_kv_dtype(flag: str, name: str) -> DType:
    if (dtype := DType.parse(name)) not in FLOATS + ENCODED:
        raise InputError(f"{flag} takes {any_of(FLOATS + ENCODED)}, not {dtype}. Change it.")
    return dtype


MATRIX_DTYPE = Option(
    "dtype",
    listed(_parse_dtype),
    f"Of the matrices; file is each one's own. [default: file, or {_KNOWN_DTYPE} without one]",
)
KV_DTYPE = Option("kv_dtype", listed(_parse_kv_dtype), "Of the cache of keys and values.", "f16")
TOKENS = Option("batch", COUNTS, "Tokens at once: 1 generates, and 512 reads a prompt.", "1")
CONTEXT = Option("context", COUNTS, "Tokens in the cache, with the batch.", "4096")


def read_model(name: str, given: Given) -> tuple[ModelHeader, list[Scenario]]:
    from ggbench.cases.gguf_header import read_header
    from ggbench.cases.model_steps import Scenario

    path, dtypes = expand_home(Path(name)), MATRIX_DTYPE.values(given)
    known = KNOWN_MODELS.get(name.lower().replace("_", "-"))
    if known and not path.is_file():
        if None in dtypes:
            raise InputError(f"{name} is built in, so it has no file's types. Try --dtype q4_K.")
        header, dtypes = known.header(name), dtypes or [_KNOWN_DTYPE]
    elif not path.exists() and path.name == name and path.suffix.lower() != ".gguf":
        raise InputError(f"{unknown('model', name, KNOWN_MODELS)} Or name a GGUF file.")
    else:
        header = read_header(path)
    scenarios = []
    lists = TOKENS.values(given), CONTEXT.values(given), KV_DTYPE.values(given), dtypes
    for batch, context, kv_dtype, dtype in product(*lists):
        if at_least_one(TOKENS, {TOKENS.name: batch}) > context:
            raise InputError(f"the context holds the batch too. Raise --context to {batch}.")
        scenarios.append(Scenario(dtype, kv_dtype, batch, context))
    return header, [*dict.fromkeys(scenarios)]
