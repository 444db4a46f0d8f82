"""The kernel for any formula over any strided, tiled operands.

Each thread computes one pack of neighbouring results, so the result and every operand that
lines up with it move in 16-byte accesses whatever the shape. A thread divides once, by
constants, to find where its pack starts.
"""

import math
from collections.abc import Sequence

from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    KernelSource,
    formula_lines,
    indented,
    kernel,
    stored_type,
    unrolled,
    wanted_threads,
)
from ggbench.backends.devices import Device
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.loops import Loop, loop_nest
from ggbench.ops.tensors import Tensor

_TURNS = 1


def elementwise_kernels(name: str, node: Tensor, card: Device) -> list[KernelSource]:
    return [pack_kernel(name, node, _element_function(f"{name}_element", node), card)]


def pack_kernel(name: str, node: Tensor, element_function: str, card: Device) -> KernelSource:
    """Generate a kernel in which each thread computes one pack of the result, or a few.

    `element_function` defines NAME_element, from the operands' stored values to the result's.
    """
    loops, operands = loop_nest(node), range(len(node.sources))
    lanes = 16 // node.dtype.itemsize
    packs, rest = divmod(node.elements, lanes)
    turns = _TURNS
    blocks = max(1, math.ceil(packs / (turns * BLOCK_THREADS)))
    body = [f"const index thread = (index)blockIdx.x * {turns * BLOCK_THREADS} + threadIdx.x;"]
    if rest:
        values = ", ".join(f"in{k}[{_offset(loops, k)}]" for k in operands)
        body += [
            f"if (blockIdx.x == {blocks - 1} && threadIdx.x < {rest}) {{",
            f"    const index i = {packs * lanes} + threadIdx.x;",
            *indented([*_coordinates(loops, "i"), f"out[i] = {name}_element({values});"]),
            "}",
        ]
    for k, source in enumerate(node.sources):
        body.append(f"Pack<{stored_type(source.dtype)}, {lanes}> x{k}[{turns}];")
    find_pack = [
        f"const index pack = thread + turn * {BLOCK_THREADS};",
        f"if (pack >= {packs}) break;",
        f"const index first = pack * {lanes};",
    ]
    values = ", ".join(f"x{k}[turn].lanes[lane]" for k in operands)
    compute = [
        f"Pack<{stored_type(node.dtype)}, {lanes}> result;",
        *unrolled("lane", lanes, [f"result.lanes[lane] = {name}_element({values});"]),
        "result.store(out + first);",
    ]
    load = [*_coordinates(loops, "first"), *_loads(node, loops, lanes)]
    body += [
        *unrolled("turn", turns, find_pack + load),
        *unrolled("turn", turns, find_pack + compute),
    ]
    return kernel(name, node, (blocks,), body, element_function)


def _element_function(name: str, node: Tensor) -> str:
    assert isinstance(node.op, Elementwise)
    parameters = ", ".join(f"{stored_type(s.dtype)} s{k}" for k, s in enumerate(node.sources))
    lines, (value,) = formula_lines(
        [node.op.formula], [f"widen_{s.dtype}(s{k})" for k, s in enumerate(node.sources)]
    )
    head = f"__device__ inline {stored_type(node.dtype)} {name}({parameters}) {{"
    return "\n".join([head, *indented([*lines, f"return narrow_{node.dtype}({value});"]), "}"])


def _loads(node: Tensor, loops: Sequence[Loop], lanes: int) -> list[str]:
    within_one_row = len(loops) == 1 or loops[0].length % lanes == 0
    lines, walked = [], []
    for k, source in enumerate(node.sources):
        step, *outer_steps = (loop.strides[k] for loop in loops)
        if source.lines_up_with(node):
            lines.append(f"x{k}[turn].load(in{k} + first);")
        elif not within_one_row:
            walked.append(f"x{k}[turn].lanes[lane] = in{k}[{_offset(loops, k)}];")
        elif step == 1 and all(outer % lanes == 0 for outer in outer_steps):
            lines.append(f"x{k}[turn].load(in{k} + {_offset(loops, k)});")
        else:
            element = f"in{k}[{_offset(loops, k)} + (index)lane * {step}]"
            lines += unrolled("lane", lanes, [f"x{k}[turn].lanes[lane] = {element};"])
    return lines + (unrolled("lane", lanes, [*walked, _next_element(loops)]) if walked else [])


def _coordinates(loops: Sequence[Loop], flat_index: str) -> list[str]:
    lines, inner_elements = [], 1
    for axis, loop in enumerate(loops):
        wrap = "" if loop is loops[-1] else f" % {loop.length}"
        lines.append(f"[[maybe_unused]] index c{axis} = {flat_index} / {inner_elements}{wrap};")
        inner_elements *= loop.length
    return lines


def _offset(loops: Sequence[Loop], k: int) -> str:
    terms = [f"c{axis} * {loop.strides[k]}" for axis, loop in enumerate(loops) if loop.strides[k]]
    return " + ".join(terms) or "0"


def _next_element(loops: Sequence[Loop]) -> str:
    """Step the coordinates like an odometer, for packs that cross the end of a row."""
    code = f"++c{len(loops) - 1};"
    for axis in reversed(range(len(loops) - 1)):
        code = f"if (++c{axis} == {loops[axis].length}) {{ c{axis} = 0; {code} }}"
    return code
