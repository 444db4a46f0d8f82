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

_TILE_BYTES, _SECTOR_BYTES = 256, 32
_MIN_TILED_LENGTH = 16  # thinner tiles would leave most of a block idle


def cont_kernel(name: str, node: Tensor) -> KernelSource:
    turn, element = transposition(node), stored_type(node.dtype)
    if turn is None or min(turn.written.length, turn.read.length) < _MIN_TILED_LENGTH:
        identity = f"__device__ inline {element} {name}_element({element} x) {{ return x; }}"
        return pack_kernel(name, node, identity)
    return _SharedTiles(node, turn).generate(name)


class _SharedTiles:
    """A block reads a tile along the source's rows (r) and writes it along the result's (w)."""

    def __init__(self, node: Tensor, turn: Transposition) -> None:
        self.node, self.turn, self.element = node, turn, stored_type(node.dtype)
        shortest = min(turn.read.length, turn.written.length)
        self.side = _TILE_BYTES // node.dtype.itemsize if shortest > 64 else 64
        # Writing part of a sector is slow. So where the result's rows are not aligned, each line of
        # a tile starts at the sector before, and the tile holds that many more elements.
        is_aligned = turn.written.length * node.dtype.itemsize % _SECTOR_BYTES == 0
        self.lead = 0 if is_aligned else _SECTOR_BYTES // node.dtype.itemsize

    def generate(self, name: str) -> KernelSource:
        read, written, side = self.turn.read, self.turn.written, self.side
        read_tiles = math.ceil(read.length / side)
        written_tiles = math.ceil((written.length + self.lead) / side)
        # One word of padding spreads a column of the tile over the memory banks.
        pitch = side + 4 // self.node.dtype.itemsize
        body = [
            f"__shared__ {self.element} tile[{self.lead + side}][{pitch}];",
            f"const index w0 = (index)blockIdx.x % {written_tiles} * {side};",
            f"const index r0 = (index)blockIdx.x / {written_tiles} % {read_tiles} * {side};",
            f"const index r_left = {read.length} - r0;",
            "in0 += r0;",
            f"index corner = w0 + r0 * {read.result_stride};",
        ]
        blocks = read_tiles * written_tiles
        for axis in self.turn.others:
            position = f"(index)blockIdx.x / {blocks} % {axis.length}"
            body.append(f"in0 += {position} * {axis.source_stride};")
            body.append(f"corner += {position} * {axis.result_stride};")
            blocks *= axis.length
        body += [*self._read(), "__syncthreads();", *self._write()]
        return kernel(name, self.node, (blocks,), body)

    def _read(self) -> list[str]:
        """Issue all loads before any is waited for. The nearest line stands in for one outside."""
        written, (lanes, place, step) = self.turn.written, self._places(self.turn.read.length)
        turns, last = math.ceil((self.lead + self.side) / step), written.length - 1
        load = [
            f"const index wanted = w0 - {self.lead} + first + turn * {step};",
            f"const index w = wanted < 0 ? 0 : wanted < {last} ? wanted : {last};",
            f"packs[turn].load(in0 + place + w * {written.source_stride});",
        ]
        keep = [
            f"const int line = first + turn * {step};",
            f"if (line >= {self.lead + self.side}) continue;",
            *unrolled("lane", lanes, ["tile[line][place + lane] = packs[turn].lanes[lane];"]),
        ]
        inside = [
            f"Pack<{self.element}, {lanes}> packs[{turns}];",
            *unrolled("turn", turns, load),
            *unrolled("turn", turns, keep),
        ]
        return [f"if ({place}; place < r_left) {{", *indented(inside), "}"]

    def _write(self) -> list[str]:
        length = self.turn.written.length
        lanes, place, step = self._places(length)
        store = [
            f"const int r = first + turn * {step};",
            "if (r >= r_left) break;",
            f"const index start = corner + (index)r * {self.turn.read.result_stride};",
            f"const int w = place - (start & {max(0, self.lead - 1)});",
            f"Pack<{self.element}, {lanes}> pack;",
            *unrolled("lane", lanes, [f"pack.lanes[lane] = tile[{self.lead} + w + lane][r];"]),
            f"if (w0 + w >= 0 && w0 + w < {length}) pack.store(out + start + w);",
        ]
        return ["{", *indented([f"{place};", *unrolled("turn", self.side // step, store)]), "}"]

    def _places(self, length: int) -> tuple[int, str, int]:
        """Give a pack's lanes, source for a thread's `place` and `first` line, and the step."""
        # A side's other strides are multiples of its length, so that decides its alignment.
        lanes = pack_lanes([self.node], length)
        per_line = self.side // lanes
        place = f"place = threadIdx.x % {per_line} * {lanes}, first = threadIdx.x / {per_line}"
        return lanes, f"const int {place}", BLOCK_THREADS // per_line
