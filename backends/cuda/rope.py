"""The kernel for rope. A thread turns the same pairs of a few heads, which share their angles."""

import math

from ggbench.backends.cuda.source import (
    KernelSource,
    formula_lines,
    indented,
    load_pack,
    pack_lanes,
    row_start,
    store_pack,
    table,
    thread_kernel,
    unrolled,
)
from ggbench.ops.approximations import cosine_and_sine
from ggbench.ops.definitions.rope import Rope
from ggbench.ops.formula import operand
from ggbench.ops.tensors import Tensor

_HEADS_PER_THREAD = 4


def rope_kernel(name: str, node: Tensor) -> KernelSource:
    """Generate rope's kernel, in which each thread has two packs, a and b.

    They come one from each half, so that neighbouring threads read neighbouring packs. Only lone
    elements of the normal mode are neighbours, because they make a pair.
    """
    op, x, (length, heads, tokens, _) = node.op, node.sources[0], node.shape
    assert isinstance(op, Rope)
    lanes, is_neox = pack_lanes([x], length, op.half), op.mode == "neox"
    turning = op.half // lanes
    slots, groups = turning + (length - op.n_dims) // lanes, math.ceil(heads / _HEADS_PER_THREAD)

    def each_head(body: list[str]) -> list[str]:
        start = [
            f"const index head = group * {_HEADS_PER_THREAD} + n, row = token * {heads} + head;",
            f"if (head >= {heads}) break;",
            f"const auto source = in0 + {row_start(x, x.shape)};",
            f"const auto target = out + row * {length};",
        ]
        return unrolled("n", min(heads, _HEADS_PER_THREAD), start + body)

    copy = [
        f"const index column = {op.n_dims} + (slot - {turning}) * {lanes};",
        *load_pack("a", x, "source", "column", lanes),
        "a.store(target + column);",
    ]
    in_halves = is_neox or lanes > 1
    number = (
        "left + pair" if is_neox else f"(2 * pair < {lanes} ? left : right - {lanes}) / 2 + pair"
    )
    factors = ["position", f"widen_f32({name}_frequencies[{number}])"]
    angle, (cosine, sine) = formula_lines(cosine_and_sine(operand(0) * operand(1)), factors)
    first, second = ("pair", f"{lanes} + pair") if is_neox else ("2 * pair", "2 * pair + 1")
    widen = [
        f"v[lane] = widen_{x.dtype}(a.lanes[lane]);",
        f"v[{lanes} + lane] = widen_{x.dtype}(b.lanes[lane]);",
    ]
    turn = [
        f"const float x0 = v[{first}], x1 = v[{second}];",
        f"v[{first}] = fmaf(x0, cosines[pair], -x1 * sines[pair]);",
        f"v[{second}] = fmaf(x1, cosines[pair], x0 * sines[pair]);",
    ]
    body = [
        f"const index slot = thread % {slots}, group = thread / {slots} % {groups};",
        f"const index token = thread / {slots * groups};",
        *(
            [f"if (slot >= {turning}) {{", *indented([*each_head(copy), "return;"]), "}"]
            if slots > turning
            else []
        ),
        f"const index left = slot * {lanes if in_halves else 2};",
        f"const index right = left + {op.half if in_halves else 1};",
        f"const float position = (int)in1[token % {tokens}];",
        f"float cosines[{lanes}], sines[{lanes}], v[{2 * lanes}];",
        *unrolled("pair", lanes, [*angle, f"cosines[pair] = {cosine}, sines[pair] = {sine};"]),
        *each_head(
            [
                *load_pack("a", x, "source", "left", lanes),
                *load_pack("b", x, "source", "right", lanes),
                *unrolled("lane", lanes, widen),
                *unrolled("pair", lanes, turn),
                *store_pack(node, "target + left", lanes, "v[lane]"),
                *store_pack(node, "target + right", lanes, f"v[{lanes} + lane]"),
            ]
        ),
    ]
    threads = slots * groups * node.elements // (length * heads)
    return thread_kernel(name, node, threads, body, table(f"{name}_frequencies", op.frequencies()))
