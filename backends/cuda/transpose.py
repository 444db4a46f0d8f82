"""The kernel for cont. Where rows do not stay contiguous, tiles turn in shared memory."""

import math

from ggbench.backends.cuda.elementwise import pack_kernel
from ggbench.backends.cuda.source import BLOCK_THREADS, KernelSource, kernel, stored_type, unrolled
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
    inside = f"r0 + r < {read.length} && w0 + w < {written.length}"

    def sweep(along: str, across: str, length: int, lines: list[str]) -> list[str]:
        # A side's other strides are multiples of its length, so that decides its alignment.
        lanes = 16 // node.dtype.itemsize if length * node.dtype.itemsize % 16 == 0 else 1
        start = [
            f"const int slot = (turn * {BLOCK_THREADS} + threadIdx.x) * {lanes};",
            f"const int {along} = slot % {_TILE}, {across} = slot / {_TILE};",
            f"if (!({inside})) continue;",
            f"Pack<{element}, {lanes}> pack;",
        ]
        filled = [line.replace("LANES", str(lanes)) for line in lines]
        return unrolled("turn", _TILE * _TILE // BLOCK_THREADS // lanes, start + filled)

    load = f"pack.load(in0 + r + (index)w * {written.source_stride});"
    store = f"pack.store(out + w + (index)r * {read.result_stride});"
    each_lane = "for (int lane = 0; lane < LANES; ++lane)"
    body += sweep(
        "r", "w", read.length, [load, f"{each_lane} tile[w][r + lane] = pack.lanes[lane];"]
    )
    body.append("__syncthreads();")
    body += sweep(
        "w", "r", written.length, [f"{each_lane} pack.lanes[lane] = tile[w + lane][r];", store]
    )
    return kernel(name, node, blocks, body)
