"""The kernel for cont. Where rows do not stay contiguous, tiles turn in shared memory."""

import math

from ggbench.backends.cuda.elementwise import pack_kernel
from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    KernelSource,
    indented,
    kernel,
    pack_lanes,
    stored_type,
    unrolled,
)
from ggbench.ops.loops import Transposition, transposition
from ggbench.ops.tensors import Tensor

_TILE = 64
_MIN_TILED_LENGTH = 16  # thinner tiles would leave most of a block idle


def cont_kernel(name: str, node: Tensor) -> KernelSource:
    turn, element = transposition(node), stored_type(node.dtype)
    if turn is None or min(turn.written.length, turn.read.length) < _MIN_TILED_LENGTH:
        identity = f"__device__ inline {element} {name}_element({element} x) {{ return x; }}"
        return pack_kernel(name, node, identity)
    return _tiled(name, node, turn)


def _tiled(name: str, node: Tensor, turn: Transposition) -> KernelSource:
    """A block reads a tile along the source's rows (r) and writes it along the result's (w)."""
    read, written, element = turn.read, turn.written, stored_type(node.dtype)
    read_tiles, written_tiles = (math.ceil(axis.length / _TILE) for axis in (read, written))
    body = [
        # One word of padding spreads a column of the tile over the memory banks.
        f"__shared__ {element} tile[{_TILE}][{_TILE + 4 // node.dtype.itemsize}];",
        f"const index r0 = (index)blockIdx.x % {read_tiles} * {_TILE};",
        f"const index w0 = (index)blockIdx.x / {read_tiles} % {written_tiles} * {_TILE};",
        f"in0 += r0 + w0 * {written.source_stride};",
        f"out += w0 + r0 * {read.result_stride};",
    ]
    blocks = read_tiles * written_tiles
    for axis in turn.others:
        position = f"(index)blockIdx.x / {blocks} % {axis.length}"
        body.append(f"in0 += {position} * {axis.source_stride};")
        body.append(f"out += {position} * {axis.result_stride};")
        blocks *= axis.length
    body.append(f"const index r_left = {read.length} - r0, w_left = {written.length} - w0;")

    def sweep(along: str, across: str, length: int, pitch: int, lines: list[str]) -> list[str]:
        """Sweep a tile. A thread keeps its place in a line, so a turn adds a constant to `at`."""
        # A side's other strides are multiples of its length, so that decides its alignment.
        lanes = pack_lanes([node], length)
        per_line, pointer = _TILE // lanes, "in0" if along == "r" else "out"
        step = BLOCK_THREADS // per_line
        turn = [
            f"if (turn * {step} >= {across}_left - first) continue;",
            f"const int {across} = first + turn * {step};",
            f"const auto at = start + (index)turn * {step} * {pitch};",
            f"Pack<{element}, {lanes}> pack;",
            *(line.replace("LANES", str(lanes)) for line in lines),
        ]
        inside = [
            f"const int first = threadIdx.x / {per_line};",
            f"const auto start = {pointer} + {along} + (index)first * {pitch};",
            *unrolled("turn", _TILE // step, turn),
        ]
        place = f"const int {along} = threadIdx.x % {per_line} * {lanes}"
        return [f"if ({place}; {along} < {along}_left) {{", *indented(inside), "}"]

    each_lane = "for (int lane = 0; lane < LANES; ++lane)"
    load = ["pack.load(at);", f"{each_lane} tile[w][r + lane] = pack.lanes[lane];"]
    store = [f"{each_lane} pack.lanes[lane] = tile[w + lane][r];", "pack.store(at);"]
    body += sweep("r", "w", read.length, written.source_stride, load)
    body.append("__syncthreads();")
    body += sweep("w", "r", written.length, read.result_stride, store)
    return kernel(name, node, (blocks,), body)
