"""The kernel for any row formula. A team of threads shares a row, and reduces with shuffles.

A row that fits the team's registers is read once. A longer one is read again in each pass.
"""

import math

from ggbench.backends.cuda.source import (
    BLOCK_THREADS,
    WARP_THREADS,
    KernelSource,
    device_function,
    float_literal,
    indented,
    kernel,
    load_pack,
    pack_lanes,
    row_start,
    store_pack,
    unrolled,
    within_warp,
)
from ggbench.ops.formula import Term, operands_of
from ggbench.ops.rowwise import Reduction, RowOp
from ggbench.ops.tensors import Tensor

_USUAL_PER_THREAD, _MOST_HELD_PER_THREAD = 16, 64  # elements
_TURNS_PER_SUBTOTAL = 32  # so that a long sum does not lose its small terms


def row_kernel(name: str, node: Tensor) -> KernelSource:
    return _TeamPasses(name, node).generate()


class _TeamPasses:
    def __init__(self, name: str, node: Tensor) -> None:
        assert isinstance(node.op, RowOp)
        self.name, self.node, self.functions = name, node, list[str]()
        self.formula, self.domain = node.op.formula(node), node.op.domain(node)
        self.length = self.domain[0]
        self.lanes = pack_lanes([node, *node.sources], self.length)
        wanted = math.ceil(self.length / _USUAL_PER_THREAD)
        self.team = min(BLOCK_THREADS, 1 << (wanted - 1).bit_length())
        self.turns = math.ceil(self.length / (self.team * self.lanes))
        self.holds = self.turns * self.lanes <= _MOST_HELD_PER_THREAD
        self.value = self._of_operands("before", self.formula.before)
        self.reads = operands_of(self.formula.before)  # for `value`

    def generate(self) -> KernelSource:
        node, rows, teams = self.node, math.prod(self.domain[1:]), BLOCK_THREADS // self.team
        body = [
            f"const index place = (index)blockIdx.x * {teams} + threadIdx.x / {self.team};",
            "// A team without a row repeats the last, since shuffles and barriers need everyone.",
            f"const index row = place < {rows} ? place : {rows - 1};",
            f"const int member = threadIdx.x % {self.team};",
            *(f"in{k} += {row_start(s, self.domain)};" for k, s in enumerate(node.sources)),
            *([f"float held[{self.turns}][{self.lanes}];"] if self.holds else []),
        ]
        for number, reduction in enumerate(self.formula.reductions):
            body += self._reduce(number, reduction)
        body.append(f"if (place >= {rows}) return;")
        if (after := self.formula.after) is None:
            factor = f"factor{len(self.formula.reductions) - 1}"
            body.append(f"if (!member) out[row] = narrow_{node.dtype}({factor});")
        else:
            value = self._of_operands("after", after, self.value)
            store = store_pack(node, f"out + row * {self.length} + column", self.lanes, value)
            body += self._each_pack(self.reads | operands_of(after), store)
        return kernel(self.name, node, (math.ceil(rows / teams),), body, "\n".join(self.functions))

    def _reduce(self, number: int, reduction: Reduction) -> list[str]:
        total, is_sum = f"total{number}", reduction.kind == "sum"
        combined = f"{total} + other" if is_sum else f"fmaxf({total}, other)"
        lines, each = [f"float {total} = {float_literal(-0.0 if is_sum else -math.inf)};"], []
        if self.holds:
            each.append(f"held[turn][lane] = {self.value};")
            self.value = "held[turn][lane]"
        term = self._call(f"term{number}", reduction.term, self.value)
        each += [f"const float other = {term};", f"{total} = {combined};"]
        step = unrolled("lane", self.lanes, each)
        if is_sum and not self.holds:
            lines.append(f"float earlier{number} = 0;")
            flush = f"earlier{number} += {total}, {total} = 0;"
            step.append(f"if (turn % {_TURNS_PER_SUBTOTAL} == 0) {flush}")
        lines += self._each_pack(self.reads, step)
        if is_sum and not self.holds:
            lines.append(f"{total} += earlier{number};")
        lines += self._within_team(total, combined)
        factor = self._call(f"factor{number}", reduction.factor, total)
        self.value = self._call(f"update{number}", reduction.update, self.value, f"factor{number}")
        self.reads = set() if self.holds else self.reads
        return [*lines, f"const float factor{number} = {factor};"]

    def _within_team(self, total: str, combined: str) -> list[str]:
        lines, warps = within_warp(total, combined, self.team), self.team // WARP_THREADS
        if warps <= 1:
            return lines if self.team > 1 else []
        first = f"threadIdx.x / {self.team} * {warps}"
        join = [f"const float other = {total}s[{first} + 1 + warp];", f"{total} = {combined};"]
        return [
            *lines,
            f"__shared__ float {total}s[{BLOCK_THREADS // WARP_THREADS}];",
            f"if (member % {WARP_THREADS} == 0) {total}s[threadIdx.x / {WARP_THREADS}] = {total};",
            "__syncthreads();",
            f"{total} = {total}s[{first}];",
            *unrolled("warp", warps - 1, join),
        ]

    def _each_pack(self, reads: set[int], body: list[str]) -> list[str]:
        lines = [f"const index column = ((index)turn * {self.team} + member) * {self.lanes};"]
        if self.length % (self.team * self.lanes):
            lines.append(f"if (column >= {self.length}) continue;")
        for k, source in enumerate(self.node.sources):
            lines += load_pack(f"x{k}", source, f"in{k}", "column", self.lanes) * (k in reads)
        if self.holds:
            return unrolled("turn", self.turns, lines + body)
        head = f"for (index turn = 0; turn < {self.turns}; ++turn) {{"
        return ["#pragma unroll 4", head, *indented(lines + body), "}"]

    def _of_operands(self, role: str, formula: Term, *value: str) -> str:
        operands = (
            f"widen_{source.dtype}(x{k}.lanes[lane])" if k in operands_of(formula) else "0"
            for k, source in enumerate(self.node.sources)
        )
        return self._call(role, formula, *operands, *value)

    def _call(self, role: str, formula: Term, *arguments: str) -> str:
        self.functions.append(device_function(f"{self.name}_{role}", formula, len(arguments)))
        return f"{self.name}_{role}({', '.join(arguments)})"
