"""Attention over a 16-bit cache, on the matrix units that cards have from Ampere on.

A warp takes a stretch of the cache for one or two tiles of eight rows, 16 tokens at a time. Each
thread has a `line` from 0 to 7 and a `quarter`, which are its place in the units' matrices. The
order of a sum is free, so a thread simply gives the units the 16 bytes that it loaded.
"""

import math

from ggbench.backends.cuda.attention_merge import (
    TOP,
    TOTAL,
    VALUES,
    Partials,
    logit,
    rows_per_cache_head,
)
from ggbench.backends.cuda.source import (
    WARP_THREADS,
    KernelSource,
    device_function,
    float_literal,
    indented,
    kernel,
    load_pack,
    unrolled,
    within_warp,
)
from ggbench.backends.devices import Device
from ggbench.backends.lowering import LOWEST_LOGIT, SHARE_OF_LOGIT
from ggbench.ops.dtypes import DType
from ggbench.ops.tensors import Tensor

_TILE_ROWS, _STEP = 8, 16  # of one product: rows, and tokens
_WARPS, _RESIDENT_BLOCKS = 4, 2
_WARPS_TIMES_SIZE = 1024  # on a multiprocessor, which then waits for 64 KiB
_SHORTEST_STRETCH, _LONGEST_STRETCH = 32, 512  # tokens. The units cut off each sum that they add to
# A share is given to the units as a sum of so many 16-bit numbers, which keeps f32's precision.
_PIECES = {DType.F16: 2, DType.BF16: 3}
_OWN_TOKEN = "n / 2 * 8 + 2 * quarter + n % 2"  # the nth of a thread's four in a step
_SHARE_SCALES = {DType.F16: 2**15, DType.BF16: 1}  # small shares stay above f16's subnormals


class MatrixStretches:
    @staticmethod
    def suit(node: Tensor, card: Device) -> bool:
        _, k, v, *_ = node.sources
        is_16_bit = k.dtype is v.dtype and k.dtype in _PIECES
        # Larger heads would overflow the registers.
        has_whole_tiles = node.shape[0] in (64, 128) and k.strides[0] == v.strides[0] == 1
        return (card.capability or 0) >= 80 and is_16_bit and has_whole_tiles

    def __init__(self, name: str, node: Tensor, card: Device) -> None:
        self.name, self.node, self.dtype = name, node, node.sources[1].dtype
        self.size, self.context, self.kv_heads, _ = node.sources[1].shape
        all_tiles = math.ceil(rows_per_cache_head(node) / _TILE_ROWS)
        self.tiles = min(all_tiles, 2)
        self.passes = math.ceil(all_tiles / self.tiles)
        warps = _WARPS_TIMES_SIZE // self.size * (card.multiprocessors or 1)
        wanted = math.ceil(self.context / max(1, warps // (self.kv_heads * self.passes)))
        self.steps = math.ceil(min(_LONGEST_STRETCH, max(_SHORTEST_STRETCH, wanted)) / _STEP)
        self.partials = Partials(node, math.ceil(self.context / (self.steps * _STEP)))

    def generate(self) -> KernelSource:
        _, k, v, *_ = self.node.sources
        warps, has_next = self.partials.count * self.passes, f"step + 1 < {self.steps}"
        step = [
            f"const index first = start + step * {_STEP};",
            *self._logits(),
            "// Registers are loaded for the next step as soon as this one is done with them.",
            f"if ({has_next}) load_keys(first + {_STEP});",
            *self._each_tile([*self._soften(), *self._weighted_values()]),
            f"if ({has_next}) load_values(first + {_STEP});",
        ]
        body = [
            f"const index warp = (index)blockIdx.x * {_WARPS} + threadIdx.x / {WARP_THREADS};",
            f"if (warp >= {warps}) return;",
            f"const index stretch = warp / {self.passes}, pass = warp % {self.passes};",
            f"const index start = stretch * {self.steps * _STEP};",
            "const int line = threadIdx.x / 4 % 8, quarter = threadIdx.x % 4;",
            f"in1 += (index)blockIdx.y * {k.steps[2]}, in2 += (index)blockIdx.y * {v.steps[2]};",
            *self._loaders(),
            "load_keys(start);",
            "load_values(start);",
            *self._queries(),
            f"float tops[{self.tiles}], totals[{self.tiles}] = {{}};",
            f"float sums[{self.tiles}][{self.size // 64}][4][4] = {{}};",
            *self._each_tile([f"tops[tile] = {float_literal(LOWEST_LOGIT)};"]),
            "#pragma unroll 1",
            f"for (int step = 0; step < {self.steps}; ++step) {{",
            *indented(step),
            "}",
            *self._each_tile(self._store()),
        ]
        share = device_function(f"{self.name}_share", SHARE_OF_LOGIT, 2)
        grid, threads = (math.ceil(warps / _WARPS), self.kv_heads), _WARPS * WARP_THREADS
        scratch = self.partials.scratch_bytes
        return kernel(self.name, self.node, grid, body, share, threads, scratch, _RESIDENT_BLOCKS)

    def _loaders(self) -> list[str]:
        """Define the functions that load a step. The last token stands in for those past it."""
        _, k, v, *masks = self.node.sources
        key_parts, value_parts, last = self.size // 32, self.size // 64, self.context - 1

        def each_token(count: int, place: str, body: list[str]) -> list[str]:
            token = f"const index token = first + {place} < {last} ? first + {place} : {last};"
            return unrolled("n", count, [token, *body])

        key = f"in1 + token * {k.steps[1]} + 32 * part + 8 * quarter"
        value = f"in2 + token * {v.steps[1]} + 64 * part + 8 * line"
        load_key = unrolled("part", key_parts, [f"keys[n][part].load((const u32*)({key}));"])
        load_value = unrolled(
            "part", value_parts, [f"values[n][part].load((const u32*)({value}));"]
        )
        keys = each_token(2, "8 * n + line", load_key)
        for mask in masks:
            bias = f"biases[tile][n] = in3[query * {mask.strides[1]} + token * {mask.strides[0]}];"
            keys += self._each_tile([*self._find_row("line"), *each_token(4, _OWN_TOKEN, [bias])])
        return [
            f"Pack<u32, 4> keys[2][{key_parts}], values[4][{value_parts}];",
            f"u16 biases[{self.tiles}][4] = {{}};",
            "const auto load_keys = [&](const index first) {",
            *indented(keys),
            "};",
            "const auto load_values = [&](const index first) {",
            *indented(each_token(4, _OWN_TOKEN, load_value)),
            "};",
        ]

    def _queries(self) -> list[str]:
        """The units take two tiles of rows at once. With one, the other stays empty."""
        q, parts = self.node.sources[0], self.size // 32
        row = f"(in0 + query * {q.strides[1]} + head * {q.strides[2]})"
        pair = self._pair("widen_f32(x.lanes[2 * n])", "widen_f32(x.lanes[2 * n + 1])")
        each_part = [
            *load_pack("x", q, row, "32 * part + 8 * quarter", 8),
            *unrolled("n", 4, [f"queries[part][n][tile] = {pair};"]),
        ]
        each_tile = [*self._find_row("line"), *unrolled("part", parts, each_part)]
        return [f"u32 queries[{parts}][4][2] = {{}};", *self._each_tile(each_tile)]

    def _logits(self) -> list[str]:
        """In each tile, a thread gets four logits of its line's row."""
        operands = "q[0][0], q[0][1], q[1][0], q[1][1], k[0], k[1]"
        multiply = [
            "const auto q = queries[part] + 2 * half;",
            "const auto k = keys[n][part].lanes + 2 * half;",
            f"add_product_{self.dtype}(dots[n], {operands});",
        ]
        dot, bias = "dots[n / 2][2 * tile + n % 2]", "biases[tile][n]"
        own = logit(self.node, dot, bias, f"first + {_OWN_TOKEN}")
        return [
            f"float dots[2][4] = {{}}, logits[{self.tiles}][4];",
            *unrolled("part", self.size // 32, unrolled("half", 2, unrolled("n", 2, multiply))),
            *self._each_tile(unrolled("n", 4, [f"logits[tile][n] = {own};"])),
        ]

    def _soften(self) -> list[str]:
        """Turn the logits into shares, and scale what came before down to a new largest logit."""
        scale = _SHARE_SCALES[self.dtype]
        share = f"shares[n] = {self.name}_share(logits[tile][n], top) * {scale};"
        return [
            "float top = tops[tile], shares[4], fadings[2];",
            *unrolled("n", 4, ["top = fmaxf(top, logits[tile][n]);"]),
            *within_warp("top", "fmaxf(top, other)", 4),
            f"const float fading = {self.name}_share(tops[tile], top);",
            "tops[tile] = top, totals[tile] *= fading;",
            *unrolled("n", 4, [share, "totals[tile] += shares[n];"]),
            "// A thread's sums are those of two other lines' rows.",
            *unrolled("n", 2, ["fadings[n] = __shfl_sync(~0u, fading, 8 * quarter + 4 * n);"]),
            *self._each_word(unrolled("n", 4, ["sums[tile][part][word][n] *= fadings[n % 2];"])),
        ]

    def _weighted_values(self) -> list[str]:
        split = [
            f"pairs[n] = {self._pair('shares[2 * n]', 'shares[2 * n + 1]')};",
            f"shares[2 * n] -= widen_{self.dtype}(pairs[n] & 0xFFFF);",
            f"shares[2 * n + 1] -= widen_{self.dtype}(pairs[n] >> 16);",
        ]
        # The units want two tokens of one element in a word, and the cache has the reverse.
        turn = [
            "const u32 a = values[n / 2 * 2][part].lanes[word];",
            "const u32 b = values[n / 2 * 2 + 1][part].lanes[word];",
            "v[n] = __byte_perm(a, b, n % 2 ? 0x7632 : 0x5410);",
        ]
        operands = "v[0], v[1], v[2], v[3], pairs[0], pairs[1]"
        multiply = f"add_product_{self.dtype}(sums[tile][part][word], {operands});"
        each_piece = [
            "u32 pairs[2];",
            *unrolled("n", 2, split),
            *self._each_word(["u32 v[4];", *unrolled("n", 4, turn), multiply]),
        ]
        return unrolled("piece", _PIECES[self.dtype], each_piece)

    def _store(self) -> list[str]:
        own = self.partials.of("stretch")
        each_part = [
            "Pack<float, 8> pack;",
            *unrolled("n", 8, ["pack.lanes[n] = sums[tile][part][n / 2][n % 2 * 2 + r];"]),
            f"if (is_own) pack.store({own} + {VALUES} + 64 * part + 8 * line);",
        ]
        values = [*self._find_row("2 * quarter + r"), *unrolled("part", self.size // 64, each_part)]
        return [
            *unrolled("r", 2, values),
            *self._find_row("line"),
            *within_warp("totals[tile]", "totals[tile] + other", 4),
            f"if (is_own && !quarter) {own}[{TOP}] = tops[tile], {own}[{TOTAL}] = totals[tile];",
        ]

    def _find_row(self, within_tile: str) -> list[str]:
        number = f"(pass * {self.tiles} + tile) * {_TILE_ROWS} + {within_tile}"
        return self.partials.find_row(number, "(index)blockIdx.y")

    def _each_tile(self, body: list[str]) -> list[str]:
        return unrolled("tile", self.tiles, body)

    def _each_word(self, body: list[str]) -> list[str]:
        return unrolled("part", self.size // 64, unrolled("word", 4, body))

    def _pair(self, low: str, high: str) -> str:
        return f"narrow_{self.dtype}({low}) | (u32)narrow_{self.dtype}({high}) << 16"
