"""The error for input that the user can mend."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Our names, with other projects' words for them. The nearest spelling of those is another thing.
_OTHER_WORDS = {
    "norm": "layernorm ln",
    "mul-mat": "gemm gemv linear dot",
    "flash-attn": "attention attn sdpa flashattention",
    "cont": "transpose permute copy cpy contiguous",
    "sum-rows": "sum",
    "silu": "swish",
    "compare": "diff",
    "cuda": "gpu nvidia card",
    "torch": "pytorch",
    "ggml": "llama llamacpp vulkan metal",
    "q8_0": "int8 i8 q8",
    "q4_0": "int4 i4 q4",
}


class InputError(ValueError):
    """Bad input. The message names the cause and a next step, and is shown without a traceback."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option  # the one to change, so that a suite can name its key


@contextmanager
def blaming(option: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.option = error.option or option
        raise


def unknown(kind: str, given: str, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, offering the nearest."""
    names = list(choices)
    nearest = _meant(given[:100].lower(), names)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"unknown {kind} {quoted(given)}.{guess} Choose from: {', '.join(names)}.")


def _meant(word: str, names: list[str]) -> list[str]:
    letters = re.sub("[-_. ]", "", word)
    for ours, others in _OTHER_WORDS.items():
        if letters in others.split():
            # An expression spells an op with underscores, and a device has a number.
            spellings = ours, ours.replace("-", "_")
            return [name for name in names if name.partition(":")[0] in spellings]
    return difflib.get_close_matches(word, names, n=1)


def quoted(text: str) -> str:
    """The user's text for a message: short, and with control characters spelled out."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
