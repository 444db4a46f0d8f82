"""Lets one build work in another's memory, so that neither is luckier in where its memory lies.

ggml has no function for this, and its structs differ between releases. So each field is found by
the value that it must hold, and nothing is borrowed if that fails.
"""

import ctypes
from typing import TypeAlias

import numpy as np

from ggbench.backends.protocol import Step

Words: TypeAlias = "ctypes.Array[ctypes.c_size_t]"
_TENSOR_WORDS, _MOST_BACKEND_WORDS = 34, 40
_THREADS, _SCRATCH, _SCRATCH_BYTES = 0, 2, 3  # in the context of the processor's backend


def borrow_weights(tensor: int, own: int, lent: int, size_bytes: int) -> bool:
    """Point a tensor from its own address to a lent one, if both hold the same bytes."""
    ours, theirs = ((ctypes.c_uint8 * size_bytes).from_address(start) for start in (own, lent))
    fields = _words(tensor, _TENSOR_WORDS)
    if [*fields].count(own) != 1 or not np.array_equal(ours, theirs):
        return False
    fields[[*fields].index(own)] = lent
    return True


def context_of(backend: int, device: int, threads: int) -> "Words | None":
    """Find the start of a processor backend's context, which follows its device."""
    fields = _words(backend, _MOST_BACKEND_WORDS)
    place = next((n for n in range(len(fields) - 1) if fields[n] == device), None)
    if place is None or not fields[place + 1]:
        return None
    context = _words(fields[place + 1], _SCRATCH_BYTES + 1)
    is_as_known = context[_THREADS] & 0xFFFFFFFF == threads and not any(context[_SCRATCH:])
    return context if is_as_known else None


def borrow_scratch(own: Words, lender: Words) -> Step:
    """Use the lender's scratch, if it has the same size. Give the step that undoes this."""
    address = own[_SCRATCH]
    if own[_SCRATCH_BYTES] == lender[_SCRATCH_BYTES]:
        own[_SCRATCH] = lender[_SCRATCH]
    return lambda: own.__setitem__(_SCRATCH, address)


def _words(address: int, count: int) -> Words:
    return (ctypes.c_size_t * count).from_address(address)
