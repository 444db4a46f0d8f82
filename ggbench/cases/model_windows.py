"""Which layers of a model see only the last tokens, as llama.cpp decides it."""

from typing import NamedTuple

from ggbench.cases.gguf_header import ModelHeader

WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


class _Usual(NamedTuple):
    """What holds for an architecture where its file is silent."""

    period: int  # of so many layers, all but the last slide
    tokens: int = 0
    only_with_layers: int | None = None  # its other sizes never slide, whatever their files say


_USUAL = {
    "afmoe": _Usual(4),
    "cohere2": _Usual(4),
    "exaone4": _Usual(4, 4096, only_with_layers=64),
    "gemma2": _Usual(2, 4096),
    "gemma3": _Usual(6),
    "gemma3n": _Usual(5),
    "gpt-oss": _Usual(2),
    "llama4": _Usual(4, 8192),  # its chunks are kept as a window is, and are never longer
    "olmo2": _Usual(4),
    "phi3": _Usual(1),
}


def layer_window(header: ModelHeader, layer: int) -> int | None:
    """The last tokens that a layer sees. 0 if it sees all, and None if that is not known."""
    usual = _USUAL.get(header.architecture)
    layers = header.number("block_count") - header.number("nextn_predict_layers")
    if usual and usual.only_with_layers not in (None, layers):
        return 0
    tokens = usual.tokens if usual and header.value(WINDOW) is None else header.number(WINDOW)
    pattern = header.value(_PATTERN)
    if isinstance(pattern, tuple):
        return tokens if any(pattern[layer : layer + 1]) else 0
    if not usual:  # a period alone does not say whether its first or its last layer sees all
        return None if tokens else 0
    period = usual.period if pattern is None else header.number(_PATTERN)
    return 0 if period and (layer + 1) % period == 0 else tokens
