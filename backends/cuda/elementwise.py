"""The kernel for any formula over any strided, tiled operands.

Each thread computes one pack of neighbouring results, which is 16 bytes whatever the shape. An
operand that lines up with the result is loaded in packs too. A thread divides once, by constants,
to find where its pack starts.
"""

from collections.abc import Sequence

from ggbench.backends.cuda.source import (
    KernelSource,
    formula_lines,
    indented,
    stored_type,
    thread_kernel,
    unrolled,
)
from ggbench.ops.elementwise import Elementwise
from ggbench.ops.loops import Loop, loop_nest
from ggbench.ops.tensors import Tensor


def elementwise_kernel(name: str, node: Tensor) -> KernelSource:
    return pack_kernel(name, node, _element_function(f"{name}_element", node))


def pack_kernel(name: str, node: Tensor, element_function: str) -> KernelSource:
    """Generate a kernel with a thread for each pack of the result.

    `element_function` defines NAME_element, from the operands' stored values to the result's.
    """
    loops, operands = loop_nest(node), range(len(node.sources))
    lanes = 16 // node.dtype.itemsize
    packs, rest = divmod(node.elements, lanes)
    body = [f"const index first = thread * {lanes};"]
    if rest:
        values = ", ".join(f"in{k}[{_offset(loops, k)}]" for k in operands)
        body += [
            f"if (thread == {packs}) {{",
            f"    for (index i = first; i < {node.elements}; ++i) {{",
            *indented(indented([*_coordinates(loops, "i"), f"out[i] = {name}_element({values});"])),
            "    }",
            "    return;",
            "}",
        ]
    body += _coordinates(loops, "first")
    for k, source in enumerate(node.sources):
        body.append(f"Pack<{stored_type(source.dtype)}, {lanes}> x{k};")
    body += _loads(node, loops, lanes)
    values = ", ".join(f"x{k}.lanes[lane]" for k in operands)
    body += [
        f"Pack<{stored_type(node.dtype)}, {lanes}> result;",
        *unrolled("lane", lanes, [f"result.lanes[lane] = {name}_element({values});"]),
        "result.store(out + first);",
    ]
    return thread_kernel(name, node, packs + bool(rest), body, element_function)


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
            lines.append(f"x{k}.load(in{k} + first);")
        elif not within_one_row:
            walked.append(f"x{k}.lanes[lane] = in{k}[{_offset(loops, k)}];")
        elif step == 1 and all(outer % lanes == 0 for outer in outer_steps):
            lines.append(f"x{k}.load(in{k} + {_offset(loops, k)});")
        else:
            element = f"in{k}[{_offset(loops, k)} + (index)lane * {step}]"
            lines += unrolled("lane", lanes, [f"x{k}.lanes[lane] = {element};"])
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
