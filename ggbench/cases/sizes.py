"""The shape that `--size` stands for.

ggml shares rows among its threads, and a row op or a product of one row is hardly that op. So a
count of elements is laid out like the op's default shape. The machine, the backend and the dtype
have no say in it, or equal commands would not measure equal work.
"""

import math
from collections.abc import Iterator

from ggbench.ops.tensors import Shape, as_shape

_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 256  # of the quantised types, in elements
_FEWEST_ROWS = 16
_LARGEST_FACTOR = 1 << 16  # that is searched for, which finds every divisor of a size up to 4G


def shapes_of_size(size: int, default: Shape, is_elementwise: bool) -> Iterator[Shape]:
    """The shapes of exactly `size` elements, best first. One row is always among them."""
    if default[1] == 1:
        yield as_shape([size])
        return
    # A small element-wise case stays one row: threads gain nothing there, and each row has a cost.
    wanted = min(default[0], size if is_elementwise else size / _FEWEST_ROWS)
    block = math.gcd(size, default[0], _LARGEST_BLOCK)
    block = block if block >= _SMALLEST_BLOCK else 1
    lengths = [n for n in _divisors(size) if n >= min(size, _SMALLEST_BLOCK)]
    for length in sorted(lengths, key=lambda n: (n % block != 0, _distance(n, wanted))):
        rows = size // length
        if default[2] == 1:
            yield as_shape([length, rows])
        else:
            height = min(_divisors(rows), key=lambda n: _distance(n, default[1]))
            yield as_shape([length, height, rows // height])


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, min(math.isqrt(number), _LARGEST_FACTOR) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _distance(length: int, wanted: float) -> float:
    return max(length / wanted, wanted / length)
