"""The kernels for attention of a few queries.

The first reads stretches of one head's cache, each once for several rows, and the second merges
them. This module has the first for any cache: a block takes a stretch, and a team of a warp's
threads shares each token.
"""

import math
from dataclasses import replace

from ggbench.backends.blocks import RUN
from ggbench.backends.cuda.attention_matrices import MatrixStretches
from ggbench.backends.cuda.attention_merge import (
    TOP,
    TOTAL,
    VALUES,
    Partials,
    logit,
    rows_per_cache_head,
)
from ggbench.backends.cuda.decoding import decoded_pack
from ggbench.backends.cuda.source import (
    WARP_THREADS,
    KernelSource,
    device_function,
    float_literal,
    indented,
    kernel,
    load_pack,
    power_of_two_from,
    unrolled,
    within_warp,
)
from ggbench.backends.devices import Device
from ggbench.backends.lowering import LOWEST_LOGIT, SHARE_OF_LOGIT
from ggbench.ops.tensors import Tensor

_THREADS, _RESIDENT_BLOCKS, _UNROLLED_TOKENS = 128, 4, 8
_SHORTEST_STRETCH, _LONGEST_STRETCH = 64, 1024  # tokens
_MOST_ROWS, _MOST_SUMS = 8, 64  # in a thread's registers


def attention_kernels(name: str, node: Tensor, card: Device) -> list[KernelSource]:
    kind = MatrixStretches if MatrixStretches.suit(node, card) else _Stretches
    stretches = kind(name, node, card)
    return [stretches.generate(), stretches.partials.merge(f"{name}_merge")]


class _Stretches:
    def __init__(self, name: str, node: Tensor, card: Device) -> None:
        self.name, self.node, self.size = name, node, node.shape[0]
        _, self.context, self.kv_heads, _ = node.sources[1].shape
        self.lanes = 1 if self.size % 8 else RUN if node.sources[1].dtype.is_quantised else 8
        self.team = min(WARP_THREADS, power_of_two_from(self.size // self.lanes))
        self.teams, self.packs = _THREADS // self.team, -(-self.size // (self.team * self.lanes))
        all_rows = rows_per_cache_head(node)
        most_rows = min(_MOST_ROWS, _MOST_SUMS // (self.packs * self.lanes))
        self.passes = math.ceil(all_rows / most_rows)
        self.rows = math.ceil(all_rows / self.passes)
        blocks = _RESIDENT_BLOCKS * (card.multiprocessors or 1)
        wanted = math.ceil(self.context / max(1, blocks // (self.kv_heads * self.passes)))
        limited = min(_LONGEST_STRETCH, max(_SHORTEST_STRETCH, wanted))
        self.stretch = math.ceil(limited / self.teams) * self.teams
        self.partials = Partials(node, math.ceil(self.context / self.stretch))

    def generate(self) -> KernelSource:
        _, k, v, *_ = self.node.sources
        body = [
            f"const int team = threadIdx.x / {self.team}, member = threadIdx.x % {self.team};",
            f"const index first = (index)blockIdx.x * {self.stretch};",
            f"in1 += (index)blockIdx.y * {k.steps[2]}, in2 += (index)blockIdx.y * {v.steps[2]};",
            "float* const shared = dynamic_shared();",
            f"float held[{self.rows}][{self.packs}][{self.lanes}] = {{}};",
            *self._logits(),
            "__syncthreads();",
            *self._soften(),
            "__syncthreads();",
            *self._weighted_values(),
            "__syncthreads();",
            *self._add_teams(),
        ]
        words = max(self.rows * self.stretch, self.teams * self._team_pitch)
        share = device_function(f"{self.name}_share", SHARE_OF_LOGIT, 2)
        grid = self.partials.count, self.kv_heads, self.passes
        scratch = self.partials.scratch_bytes
        made = kernel(self.name, self.node, grid, body, share, _THREADS, scratch, _RESIDENT_BLOCKS)
        return replace(made, shared_bytes=4 * words)

    def _logits(self) -> list[str]:
        q = self.node.sources[0]
        row = f"(in0 + query * {q.strides[1]} + head * {q.strides[2]})"
        hold = unrolled("lane", self.lanes, ["held[r][pack][lane] = widen_f32(x.lanes[lane]);"])
        load_query = self._each_pack([*load_pack("x", q, row, "column", self.lanes), *hold])
        multiply = [
            "float dot = 0;",
            *unrolled(
                "lane", self.lanes, ["dot = fmaf(elements[lane], held[r][pack][lane], dot);"]
            ),
            "dots[r] = pack ? fmaf(scale, dot, dots[r]) : scale * dot;",
        ]
        dots = power_of_two_from(self.rows)
        store = [
            f"const int r = member * {dots} / {self.team} + n;",
            f"if (member % {max(1, self.team // dots)} == 0 && r < {self.rows})",
            f"    shared[r * {self.stretch} + token] = dots[n];",
        ]
        each_token = [
            f"float dots[{dots}] = {{}};",
            *self._each_pack([*self._elements(1), *unrolled("r", self.rows, multiply)]),
            f"spread_sums<{dots}, {self.team}>(dots);",
            *unrolled("n", max(1, dots // self.team), store),
        ]
        queries = unrolled("r", self.rows, [*self._place(), *load_query])
        return [*queries, *self._each_token(each_token)]

    def _soften(self) -> list[str]:
        """Turn the logits into shares, with a warp for each row."""
        per_token, per_query, *_ = self.node.sources[-1].strides
        bias = f"in3[query * {per_query} + (first + token) * {per_token}]"
        each = (
            f"for (int token = threadIdx.x % {WARP_THREADS}; token < {self.stretch}; "
            f"token += {WARP_THREADS}) {{"
        )
        row = [
            *self._place(),
            f"float* const shares = shared + r * {self.stretch};",
            f"float top = {float_literal(LOWEST_LOGIT)}, total = 0;",
            each,
            f"    shares[token] = {logit(self.node, 'shares[token]', bias, 'first + token')};",
            "    top = fmaxf(top, shares[token]);",
            "}",
            *within_warp("top", "fmaxf(top, other)", WARP_THREADS),
            each,
            f"    shares[token] = {self.name}_share(shares[token], top);",
            "    total += shares[token];",
            "}",
            *within_warp("total", "total + other", WARP_THREADS),
            f"if (threadIdx.x % {WARP_THREADS} == 0 && is_own) {{",
            f"    {self.partials.of('blockIdx.x')}[{TOP}] = top;",
            f"    {self.partials.of('blockIdx.x')}[{TOTAL}] = total;",
            "}",
        ]
        warps = _THREADS // WARP_THREADS
        head = f"for (int r = threadIdx.x / {WARP_THREADS}; r < {self.rows}; r += {warps}) {{"
        return [head, *indented(row), "}"]

    def _weighted_values(self) -> list[str]:
        total = "held[r][pack][lane]"
        clear = self._each_pack(unrolled("lane", self.lanes, [f"{total} = 0;"]))
        each_row = [
            f"const float share = scale * shared[r * {self.stretch} + token];",
            *unrolled("lane", self.lanes, [f"{total} = fmaf(elements[lane], share, {total});"]),
        ]
        add = self._each_pack([*self._elements(2), *unrolled("r", self.rows, each_row)])
        return [*unrolled("r", self.rows, clear), *self._each_token(add)]

    def _add_teams(self) -> list[str]:
        words, pitch = self.rows * self.size, self._team_pitch
        # A word after each pack spreads the members over the memory banks.
        place = f"team * {pitch} + padded(r * {self.size} + column) + lane"
        offer = unrolled("lane", self.lanes, [f"shared[{place}] = held[r][pack][lane];"])
        add = [
            f"const int r = n / {self.size};",
            *self._place(),
            "float sum = 0;",
            *unrolled("other", self.teams, [f"sum += shared[other * {pitch} + padded(n)];"]),
            f"if (is_own) {self.partials.of('blockIdx.x')}[{VALUES} + n % {self.size}] = sum;",
        ]
        return [
            f"const auto padded = [](int n) {{ return n + n / {WARP_THREADS}; }};",
            *unrolled("r", self.rows, self._each_pack(offer)),
            "__syncthreads();",
            f"for (int n = threadIdx.x; n < {words}; n += {_THREADS}) {{",
            *indented(add),
            "}",
        ]

    def _place(self) -> list[str]:
        return self.partials.find_row(f"blockIdx.z * {self.rows} + r", "(index)blockIdx.y")

    @property
    def _team_pitch(self) -> int:
        words = self.rows * self.size
        return words + words // WARP_THREADS + 4

    def _each_token(self, body: list[str]) -> list[str]:
        last, inside = self.context - 1, f"(i64)(first + team) + (i64)turn * {self.teams}"
        if self.context % self.stretch:
            inside = f"first + token < {last} ? first + token : {last}"
        return [
            f"#pragma unroll {_UNROLLED_TOKENS}",
            f"for (int turn = 0; turn < {self.stretch // self.teams}; ++turn) {{",
            f"    const int token = turn * {self.teams} + team;",
            "    // The last token stands in for those past the end, which get no share.",
            f"    const i64 inside = {inside};",
            *indented(body),
            "}",
        ]

    def _elements(self, operand: int) -> list[str]:
        """Define the `elements` of a token's pack, and the `scale` that multiplies them."""
        cache = self.node.sources[operand]
        row = f"(in{operand} + inside * {cache.steps[1]})"
        if cache.dtype.is_quantised:
            lines, value = decoded_pack(cache, row, self.lanes)
        else:
            lines = [*load_pack("x", cache, row, "column", self.lanes), "const float scale = 1;"]
            value = f"widen_{cache.dtype}(x.lanes[lane])"
        widen = unrolled("lane", self.lanes, [f"elements[lane] = {value};"])
        return [*lines, f"float elements[{self.lanes}];", *widen]

    def _each_pack(self, body: list[str]) -> list[str]:
        start = [
            f"const int column = (pack * {self.team} + member) * {self.lanes};",
            f"if (column >= {self.size}) continue;",
        ]
        return unrolled("pack", self.packs, [*start, *body])
