"""The reference of matrix products and of attention.

A worst case would let a long sum be off by far more than any real kernel is. Rounding errors have
random signs, so these bounds grow with the root of the sum of squares, with a wide margin.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from ggbench.ops.bounds import Expected, bounded, wide
from ggbench.ops.dtypes import Array, DType
from ggbench.ops.reference import Reference
from ggbench.ops.tensors import Tensor, coordinates
from ggbench.ops.tolerance import ROUNDING, Tolerance

_PIECE = 1 << 17  # elements of a matrix at a time
_DEVIATIONS = 6  # of the error that rounding the activations gives
_MOST_ROWS_AHEAD = 2048


class _Columns:
    """Holds activations, one column per line, and how a kernel may round them for these weights."""

    def __init__(
        self, values: Array, radius: Array | None, weights: DType, in_four_bits: bool = False
    ) -> None:
        self.values, self.radius = values, radius
        self.rounding = _rounding_error(values, weights)
        if in_four_bits:
            self.rounding = np.hypot(self.rounding, _four_bit_error(values))
        self.may_be_equal = not weights.is_quantised  # by --fill, and then all round alike
        self.may_flush = weights is DType.BF16  # its dot instruction takes subnormals as zero

    def times(self, rows: Array, radius: Array | None, slack: float = 0) -> tuple[Array, Array]:
        """The products with each of `rows`, a line for each column, and their bounds."""
        length, squares = rows.shape[1], (rows * rows).T
        value, size = self.values @ rows.T, np.sqrt(self.values**2 @ squares)
        # Equal terms round the same way every time, so their errors add up.
        coherence = np.nan_to_num((value / size) ** 2)
        ulps = 8 + 3 * np.sqrt(length) + coherence / 2
        error = (ulps * 2**-24 + slack) * (size + abs(value)) + length * 2**-126
        if self.rounding.any():
            error += _DEVIATIONS * np.sqrt(self.rounding**2 @ squares)
            error += abs(self.rounding @ rows.T) if self.may_be_equal else 0
        if self.radius is not None:
            error += 3 * self.radius @ abs(rows).T  # other values also round otherwise
        if radius is not None:
            error += (abs(self.values) + (0 if self.radius is None else self.radius)) @ radius.T
        is_known = np.isfinite(self.rounding).all(axis=1, keepdims=True)
        if self.may_flush:
            lost = _lost_by_flushing(self.values, rows) + _lost_by_flushing(rows, self.values).T
            error, is_known = error + lost, is_known & np.isfinite(lost)
        return value, np.where(is_known, np.where(np.isfinite(value), error, 0), np.inf)


def _lost_by_flushing(lines: Array, others: Array) -> Array:
    """How much each product of two lines may lose, if the first one's subnormals become zero."""
    magnitudes = abs(lines)
    is_subnormal = (magnitudes < 2**-126) & (magnitudes > 0)
    if not is_subnormal.any():
        return np.zeros((len(lines), len(others)))
    finite = np.where(is_subnormal, magnitudes, 0) @ np.nan_to_num(abs(others), posinf=0).T
    return np.where(is_subnormal @ np.isinf(others).T, np.inf, finite)


def _rounding_error(x: Array, weights: DType) -> Array:
    """The error from a kernel's rounding of activations.

    Kernels round them to the weights' float, or to 8 bits with a scale for each block.
    """
    if not weights.is_quantised:
        return np.where(np.isfinite(x), wide(weights.encoded(x)) - x, 0)
    worst = np.zeros_like(x)
    for length in {32, weights.block_elements}:
        blocks = x.reshape(-1, length)
        step = abs(blocks).max(axis=1, keepdims=True) / 127
        levels = np.round(blocks / np.where(step, step, 1))
        for scale in (step, wide(DType.F16.encoded(step))):
            error = (levels * scale - blocks).reshape(x.shape)
            worst = np.where(abs(error) <= abs(worst), worst, error)
    return worst


def _four_bit_error(x: Array) -> Array:
    """The usual size of FP4's error. It has none where a block holds only 0 and ±6 · 2^n."""
    blocks = abs(x).reshape(-1, 32)
    peak = blocks.max(axis=1, keepdims=True)
    is_exact = (blocks == 0) | ((blocks == peak) & (np.frexp(peak)[0] == 0.75))
    return np.where(is_exact, 0, blocks / 8 + peak / 32).reshape(x.shape)


def _remembered(
    node: Tensor,
    indexes: Array,
    reference: Reference,
    unit: int,
    compute: Callable[[Array, Array], None],
    most_ahead: int = 0,
) -> Expected:
    """Look results up in a cache, which `compute` fills for stretches of `unit` elements.

    Each is computed once. The more were asked for, the more are computed ahead, in one batch.
    """
    if (table := reference.summaries.get(node)) is None:
        table = reference.summaries[node] = np.zeros((3, node.elements // unit, unit))
    known, (wanted, within) = table[2, :, 0], divmod(indexes, unit)
    if len(missing := np.unique(wanted[known[wanted] == 0])):
        ahead = min(most_ahead, np.count_nonzero(known)) if most_ahead else 0
        coming = np.arange(missing[-1], min(missing[-1] + ahead, len(known)))
        compute(missing := np.union1d(missing, coming[known[coming] == 0]), table[:2])
        known[missing] = 1
    value, error = table[:2, wanted, within]
    tolerance = reference.tolerances.get(node)
    expected = bounded(value, value - error, value + error, node.dtype, tolerance)
    unknown = ~np.isfinite(error)
    expected.ends[0][unknown], expected.ends[1][unknown] = np.nan, np.inf
    return expected


def _rectangles(columns: Array, rows: Array, most: int) -> Iterator[Array]:
    """Group the places in both arrays, with a line for each column that meets the same rows.

    A group has at most `most` columns.
    """
    alike = defaultdict(list)
    for places in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(columns)) + 1):
        alike[rows[places].tobytes()].append(places)
    for lines in alike.values():
        yield from (np.stack(lines[at : at + most]) for at in range(0, len(lines), most))


@np.errstate(all="ignore")
def expect_product(node: Tensor, indexes: Array, reference: Reference) -> Expected:
    (weights, x), tolerance = node.sources, reference.tolerances.get(node, Tolerance())
    (_, rows, across, deep), batch = weights.shape, max(1, _PIECE // weights.shape[0])

    def compute(wanted: Array, table: Array) -> None:
        row, _, p, q = coordinates(wanted, node.shape)
        matrix = p // (x.shape[2] // across) + across * (q // (x.shape[3] // deep))
        numbers = row + rows * matrix
        for places in _rectangles(wanted // rows, numbers, batch):
            activations = reference.rows(x, wanted[places[:, 0]] // rows)
            columns = _Columns(*activations, weights.dtype, tolerance.four_bit_activations)
            for start in range(0, places.shape[1], batch):
                some = places[:, start : start + batch]
                found = columns.times(
                    *reference.rows(weights, numbers[some[0]]), tolerance.per_input
                )
                table[:, wanted[some], 0] = found

    return _remembered(node, indexes, reference, 1, compute)


@np.errstate(all="ignore")
def expect_attention(node: Tensor, scale: float, indexes: Array, reference: Reference) -> Expected:
    """Compute attention's expected results. The tolerance's precision is the running sum's."""
    (q, k, v, *masks), tolerance = node.sources, reference.tolerances.get(node, Tolerance())
    (size, heads, queries, _), (_, context, kv_heads, _) = node.shape, k.shape
    unit, batch = (
        tolerance.precision and ROUNDING[tolerance.precision],
        max(1, 2 * _PIECE // context),
    )

    def attend(rows: Array, keys: tuple[Array, Array | None]) -> list[Array]:
        """The share of each value, and how far that may be off."""
        query, head = divmod(rows, heads)
        columns = _Columns(*reference.rows(q, head * queries + query), k.dtype)
        logits, doubt = (part * scale for part in columns.times(*keys, tolerance.per_logit))
        doubt = abs(doubt)
        for bias, radius in (reference.rows(mask, query) for mask in masks):
            logits, doubt = logits + bias, doubt + (0 if radius is None else radius)
        top = logits.max(axis=1, keepdims=True)
        shares = np.exp(logits - top)
        shares /= shares.sum(axis=1, keepdims=True)
        doubt += 2**-21 * (1 + abs(top))
        return [shares, shares * np.expm1(doubt)]

    def compute(wanted: Array, table: Array) -> None:
        owners = wanted % heads // (heads // kv_heads)
        for owner in np.unique(owners):
            cache = owner * context + np.arange(context)
            keys, (values, radius) = reference.rows(k, cache), reference.rows(v, cache)
            own, magnitudes = wanted[owners == owner], abs(values)
            for rows in (own[start : start + batch] for start in range(0, len(own), batch)):
                shares, doubts = attend(rows, keys)
                value, magnitude = shares @ values, shares @ magnitudes
                error = doubts @ magnitudes + abs(value) * doubts.sum(axis=1, keepdims=True)
                error *= 1 + doubts.sum(axis=1, keepdims=True)
                error += ((32 + 2 * np.sqrt(context)) * 2**-24 + tolerance.per_input) * magnitude
                error += context * 2**-126 * magnitudes.max()  # a share may flush to zero
                if unit:  # a share too small to count rounds away, and costs no more than itself
                    steps = (np.minimum(1, shares / unit) ** 2).sum(axis=1, keepdims=True)
                    error += (2 + np.sqrt(steps)) * unit * (magnitude + magnitudes.mean())
                if radius is not None:
                    error += (shares + doubts) @ radius
                table[:, rows] = value, error

    return _remembered(node, indexes, reference, size, compute, _MOST_ROWS_AHEAD)
