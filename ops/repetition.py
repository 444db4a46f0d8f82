"""Finds inputs for which a large result repeats, so that a small part of it verifies the rest."""

import itertools
import math
from dataclasses import dataclass

from ggbench.ops.graph import Graph, op_of
from ggbench.ops.tensors import Tensor, permutation

_USUAL_PART = 1 << 18  # elements of the result that the reference computes
_FEWEST_STEPS = 7
_SHORT_PERIOD, _LONGEST_PERIOD = 1 << 12, 1 << 23


@dataclass(frozen=True)
class Repetition:
    """The result is cut into spans, and each span repeats its first `period` blocks."""

    period: int
    span: int
    part_elements: int  # in the first periods of all spans together
    input_periods: dict[Tensor, int]  # after how many elements each of these inputs must repeat


def find_repetition(graph: Graph, most_elements: int) -> Repetition | None:
    """Find an axis along which the result can repeat, so that the reference computes only a part.

    Gives None if no axis leaves a part of at most `most_elements`.
    """

    def weakness_and_cost(repetition: Repetition) -> tuple[bool, int]:
        # Where inputs repeat soon, a wrong index often lands on the right value.
        return max(repetition.input_periods.values()) < _SHORT_PERIOD, repetition.part_elements

    if len(graph.results) > 1:
        return None
    found = (_along(graph.results[0], axis) for axis in range(4))
    affordable = [each for each in found if each and each.part_elements <= most_elements]
    return min(affordable, key=weakness_and_cost, default=None)


def prime_from(least: int, not_dividing: int = 1) -> int:
    return next(
        number
        for number in itertools.count(max(2, least))
        if not_dividing % number and all(number % d for d in range(2, math.isqrt(number) + 1))
    )


def _along(result: Tensor, axis: int) -> Repetition | None:
    if (traced := _trace(result, axis)) is None:
        return None
    strides, granule = traced
    length = result.shape[axis]
    across = result.elements // length
    wanted = min(_USUAL_PART // across, _USUAL_PART // max(strides.values())) // granule
    # A prime that does not divide the axis is no multiple of a tile, or of a thread's share.
    steps = granule * prime_from(max(wanted, _FEWEST_STEPS), not_dividing=length)
    input_periods = {tensor: steps * stride for tensor, stride in strides.items()}
    if 2 * steps > length or max(input_periods.values()) > _LONGEST_PERIOD:
        return None
    stride, block = result.strides[axis], result.dtype.block_elements
    return Repetition(
        steps * stride // block, length * stride // block, steps * across, input_periods
    )


def _trace(result: Tensor, axis: int) -> tuple[dict[Tensor, int], int] | None:
    """Follow an axis back to the inputs.

    Gives each input's stride along it, and the length that tiles and blocks impose on a period.
    """
    strides: dict[Tensor, int] = {}
    granule = 1
    pending, seen = [(result, axis)], set()
    while pending:
        tensor, own_axis = visit = pending.pop()
        if visit in seen:
            continue
        seen.add(visit)
        if own_axis == 0:
            granule = math.lcm(granule, tensor.dtype.block_elements)
        if tensor.op is None:
            stride = tensor.strides[own_axis]
            strides[tensor] = min(stride, strides.get(tensor, stride))
            continue
        if (axes := op_of(tensor).repeats_with(tensor, own_axis)) is None:
            return None
        for source, source_axis in zip(tensor.sources, axes, strict=True):
            if source_axis is None:
                continue
            if source.shape[source_axis] < tensor.shape[own_axis]:  # a tile repeats in any case
                granule = math.lcm(granule, source.shape[source_axis])
            elif source.base:
                pending.append((source.base, permutation(source).index(source_axis)))
            else:
                pending.append((source, source_axis))
    return (strides, granule) if strides else None
