"""The kernel for a matrix of floats times a few columns. A team of a warp's threads shares rows."""

import math

from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    WARP_THREADS,
    KernelSource,
    indented,
    kernel,
    load_pack,
    pack_lanes,
    unrolled,
    within_warp,
)
from ggbench.ops.tensors import Tensor


def to_batch(node: Tensor) -> list[str]:
    """Moves the three pointers to the product that the variable `batch` names."""
    (weights, x), (rows, columns, across, _) = node.sources, node.shape
    lines = [f"out += batch * {rows * columns};"]
    for axis, number in ((2, f"batch % {across}"), (3, f"batch / {across}")):
        if x.shape[axis] > 1:
            group = x.shape[axis] // weights.shape[axis]
            lines.append(f"in0 += {number} / {group} * {weights.steps[axis]};")
            lines.append(f"in1 += {number} * {x.strides[axis]};")
    return lines


def float_product_kernel(name: str, node: Tensor) -> KernelSource:
    """Generate a product of a float matrix and activations.

    With several columns a team takes four rows, which share the loads of the activations.
    """
    (weights, x), (rows, columns, *_) = node.sources, node.shape
    length, height = weights.shape[0], 1 if columns == 1 else 4
    lanes = pack_lanes([weights], length)
    team = min(WARP_THREADS, 1 << (length // lanes - 1).bit_length())
    tiles, teams = math.ceil(rows / height), BLOCK_THREADS // team
    places = tiles * math.prod(node.shape[2:])
    product = (
        f"fmaf(widen_{weights.dtype}(w.lanes[lane]), widen_f32(x[c].lanes[lane]), total[r][c])"
    )
    each_row = [
        f"const index row = first + r < {rows} ? first + r : {rows - 1};",
        *load_pack("w", weights, f"(in0 + row * {weights.strides[1]})", "column", lanes),
        *unrolled("c", columns, unrolled("lane", lanes, [f"total[r][c] = {product};"])),
    ]
    one_column = load_pack("own", x, f"(in1 + (index)c * {x.strides[1]})", "column", lanes)
    turn = [
        f"Pack<u32, {lanes}> x[{columns}];",
        *unrolled("c", columns, [*one_column, "x[c] = own;"]),
        *unrolled("r", height, each_row),
    ]
    finish = [
        *(within_warp("total[r][c]", "total[r][c] + other", team) if team > 1 else []),
        f"if (!member && place < {places} && first + r < {rows})",
        f"    out[(index)c * {rows} + first + r] = narrow_f32(total[r][c]);",
    ]
    body = [
        f"const index place = (index)blockIdx.x * {teams} + threadIdx.x / {team};",
        "// A team without rows repeats the last, since shuffles need everyone.",
        f"const index tile = place < {places} ? place : {places - 1};",
        f"const index batch = tile / {tiles}, first = tile % {tiles} * {height};",
        f"const int member = threadIdx.x % {team};",
        *to_batch(node),
        f"float total[{height}][{columns}] = {{}};",
        f"#pragma unroll {4 // height}",
        f"for (index column = member * {lanes}; column < {length}; column += {team * lanes}) {{",
        *indented(turn),
        "}",
        *unrolled("r", height, unrolled("c", columns, finish)),
    ]
    return kernel(name, node, (math.ceil(places / teams),), body)
