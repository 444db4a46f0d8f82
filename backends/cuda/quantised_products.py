"""The kernel for a quantised matrix times a few columns, in integers.

A block takes 32 rows, a stretch at a time. It copies their bytes into shared memory in whole
lines, and quantises that stretch of the activations. Then each warp takes an eighth of the
stretch, and each of its threads one row, so all of them read the same activations. Where the rows
are too few to fill the card, several blocks share them, and a second kernel adds their sums.
"""

import math

from ggbench.backends.blocks import FORMATS, GROUP, RUN, Field
from ggbench.backends.cuda.products import float_product_kernel, to_batch
from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    WARP_THREADS,
    KernelSource,
    indented,
    kernel,
    load_pack,
    thread_kernel,
    unrolled,
    wanted_blocks,
    within_warp,
)
from ggbench.backends.devices import Device
from ggbench.ops.tensors import Tensor

_WARPS = BLOCK_THREADS // WARP_THREADS
_STRETCH = 4 * BLOCK_THREADS  # so each thread quantises four activations of a column
_SHARE = _STRETCH // _WARPS


def product_kernels(name: str, node: Tensor, card: Device) -> list[KernelSource]:
    if not node.sources[0].dtype.is_quantised:
        return [float_product_kernel(name, node)]
    stretches = _Stretches(node, card)
    return [stretches.generate(name), *([stretches.add_parts(name)] if stretches.parts > 1 else [])]


class _Stretches:
    def __init__(self, node: Tensor, card: Device) -> None:
        self.node, (self.weights, self.x) = node, node.sources
        self.dtype, self.format = self.weights.dtype, FORMATS[self.weights.dtype]
        self.length, (self.rows, self.columns, *_) = self.x.shape[0], node.shape
        self.size, self.row_bytes = (self.dtype.size_bytes(n) for n in (_STRETCH, self.length))
        self.unit = math.gcd(4, self.row_bytes)  # the bytes of one load
        self.units = self.size // self.unit
        self.loads = math.ceil(WARP_THREADS * self.units / BLOCK_THREADS)
        self.tiles = math.ceil(self.rows / WARP_THREADS)
        self.blocks, turns = self.tiles * math.prod(node.shape[2:]), -(-self.length // _STRETCH)
        self.turns = math.ceil(turns / math.ceil(wanted_blocks(card) / self.blocks))  # of a block
        self.parts = math.ceil(turns / self.turns)
        self.scratch_bytes = self.parts * node.size_bytes if self.parts > 1 else 0

    def generate(self, name: str) -> KernelSource:
        tiles, turns = self.tiles, self.turns
        to_part = f"out = (u32*)scratch + (index)blockIdx.y * {self.node.elements};"
        turn = [
            *self._each_load(["((Unit*)tile[row])[unit] = held[n];"]),
            *unrolled("c", self.columns, self._quantise()),
            "__syncthreads();",
            f"if (turn + 1 < start + {turns}) {{",
            *indented(self._fetch("(turn + 1)")),
            "}",
            *self._multiply(),
            "__syncthreads();",
        ]
        finish = [
            f"if (warp >= {self.columns} || first + member >= {self.rows}) return;",
            "float sum = 0;",
            *unrolled("n", _WARPS, [f"sum += widen_f32(tile[member][n * {_WARPS} + warp]);"]),
            f"out[(index)warp * {self.rows} + first + member] = narrow_f32(sum);",
        ]
        body = [
            f"typedef u{8 * self.unit} Unit;",
            "// An odd number of words, so that a warp's rows lie in different banks.",
            f"__shared__ u32 tile[{WARP_THREADS}][{self.size // 4 | 1}];",
            f"__shared__ Activations activations[{self.columns}][{_STRETCH // GROUP}];",
            f"const index batch = blockIdx.x / {tiles};",
            f"const index first = (index)(blockIdx.x % {tiles}) * {WARP_THREADS};",
            f"const int warp = threadIdx.x / {WARP_THREADS};",
            f"const int member = threadIdx.x % {WARP_THREADS};",
            *([to_part] if self.parts > 1 else []),
            *to_batch(self.node),
            f"float total[{self.columns}] = {{}};",
            f"Unit held[{self.loads}];  // the next stretch, fetched during this one",
            f"const index start = blockIdx.y * {turns};",
            *self._fetch("start"),
            f"for (index turn = start; turn < start + {turns}; ++turn) {{",
            *indented(turn),
            "}",
            *unrolled(
                "c", self.columns, [f"tile[member][warp * {_WARPS} + c] = narrow_f32(total[c]);"]
            ),
            "__syncthreads();",
            *finish,
        ]
        group = "struct alignas(16) Activations { u32 levels[8]; float scale, sums[2]; };"
        grid = self.blocks, self.parts
        return kernel(name, self.node, grid, [group, *body], scratch_bytes=self.scratch_bytes)

    def add_parts(self, name: str) -> KernelSource:
        elements = self.node.elements
        body = [
            "float sum = 0;",
            *unrolled("n", self.parts, [f"sum += scratch[(index)n * {elements} + thread];"]),
            "out[thread] = narrow_f32(sum);",
        ]
        return thread_kernel(f"{name}_sum", self.node, elements, body, "", self.scratch_bytes)

    def _each_load(self, body: list[str]) -> list[str]:
        lines = [
            f"const int number = n * {BLOCK_THREADS} + threadIdx.x;",
            f"const int row = number / {self.units}, unit = number % {self.units};",
            f"if (row >= {WARP_THREADS}) continue;",
        ]
        return unrolled("n", self.loads, lines + body)

    def _fetch(self, turn: str) -> list[str]:
        """Load one turn's weights. What lies outside the matrix reads as 0, and so has scale 0."""
        address = f"in0 + (first + row) * {self.weights.steps[1]} + byte"
        return self._each_load(
            [
                f"const index byte = {turn} * {self.size} + unit * {self.unit};",
                f"const bool is_inside = byte < {self.row_bytes} && first + row < {self.rows};",
                f"held[n] = is_inside ? *(const Unit*)({address}) : 0;",
            ]
        )

    def _quantise(self) -> list[str]:
        """Quantise the activations, with eight threads to a group.

        Peaks are compared as integers, so that a NaN is not lost.
        """
        larger = "narrow_f32({0}) > narrow_f32(peak) ? {0} : peak"
        load = load_pack("own", self.x, f"(in1 + (index)c * {self.x.strides[1]})", "column", 4)
        rounding = [
            "// Beside this number f32 counts in ones, so the adder rounds.",
            "const float level = fmaf(widen_f32(x.lanes[lane]), factor, 12582912.f);",
            "levels |= (narrow_f32(level) & 255) << 8 * lane, sum += level - 12582912.f;",
        ]
        return [
            f"const index column = turn * {_STRETCH} + threadIdx.x * 4;",
            "Pack<u32, 4> x = {};",
            f"if (column < {self.length}) {{",
            *indented([*load, "x = own;"]),
            "}",
            "float peak = 0, sum = 0;",
            *unrolled("lane", 4, [f"peak = {larger.format('fabsf(widen_f32(x.lanes[lane]))')};"]),
            *within_warp("peak", larger.format("other"), GROUP // 4),
            "const float scale = peak / 127, factor = scale ? 1 / scale : 0;",
            "u32 levels = 0;",
            *unrolled("lane", 4, rounding),
            *within_warp("sum", "sum + other", RUN // 4),
            "Activations& group = activations[c][threadIdx.x / 8];",
            "group.levels[member % 8] = levels;",
            "if (member % 4 == 0) group.sums[member / 4 % 2] = sum;",
            "if (member % 8 == 0) group.scale = scale;",
        ]

    def _multiply(self) -> list[str]:
        """Multiply each warp's share. Warps whose shares lie alike in whole words share code."""
        period = next(
            warps
            for warps in (1, 2, 4)
            if warps * _SHARE % self.dtype.block_elements == 0
            and self.dtype.size_bytes(warps * _SHARE) % 4 == 0
        )
        words = self.dtype.size_bytes(period * _SHARE) // 4
        lines = [f"const u32* words = tile[member] + warp / {period} * {words};"]
        for share in range(period):
            groups = (self._group(share * _SHARE + at) for at in range(0, _SHARE, GROUP))
            body = [line for group in groups for line in ("{", *indented(group), "}")]
            lines += [f"if (warp % {period} == {share}) {{", *indented(body), "}"]
        return lines

    def _group(self, position: int) -> list[str]:
        layout, (number, within) = self.format, divmod(position, self.dtype.block_elements)
        block, runs = number * self.dtype.block_bytes, layout.runs[within // RUN :][:2]

        def factor(byte: int, field: Field) -> str:
            whole = f" * {_field(field, block, packed=1)}" if field else ""
            return f"widen_f16({_word(block + byte, 2)}){whole}"

        levels = (_field(run.level, block + at, 4) for run in runs for at in range(0, RUN, 4))
        scales = (factor(layout.scale_byte, run.scale) for run in runs)
        lines = [
            f"const u32 levels[] = {{{', '.join(levels)}}};",
            f"const float scales[] = {{{', '.join(scales)}}};",
        ]
        parts = (f"scales[{n}] * fmaf(x.sums[{n}], -{layout.zero}, dots[{n}])" for n in range(2))
        value = " + ".join(parts)
        if layout.runs_per_scale == 2:
            value = f"scales[0] * fmaf(x.sums[0] + x.sums[1], -{layout.zero}, dots[0] + dots[1])"
        if layout.minimum_byte is not None:
            lines.append(f"const float minimum = {factor(layout.minimum_byte, runs[0].minimum)};")
            value += " - minimum * (x.sums[0] + x.sums[1])"
        group = f"warp * {_SHARE // GROUP} + {position % _SHARE // GROUP}"
        each_column = [
            f"const Activations x = activations[c][{group}];",
            "int dots[2] = {};",
            *unrolled("n", 8, ["dots[n / 4] = dot4(levels[n], x.levels[n], dots[n / 4]);"]),
            f"total[c] = fmaf({value}, x.scale, total[c]);",
        ]
        return lines + unrolled("c", self.columns, each_column)


def _word(byte: int, count: int) -> str:
    """Write an expression with `count` of the row's bytes, from `byte` on, in its low bits."""
    number, shift = divmod(byte, 4)
    above = f" | words[{number + 1}] << {32 - 8 * shift}" if shift + count > 4 else ""
    return f"(words[{number}] >> {8 * shift}{above})"


def _field(field: Field, start: int, packed: int) -> str:
    """Write an expression for the field of one weight, or of `packed` neighbours, a byte each."""
    terms = []
    for bits in field:
        word = _word(start + bits.byte, packed)
        if bits.width == 8:
            return word if packed == 4 else f"(signed char){word}"
        mask = int.from_bytes(bytes([bits.mask] * packed))
        terms.append(f"({word} >> {bits.shift} & {mask:#x}) << {bits.place}")
    return f"({' | '.join(terms)})"
