"""The kernel for any row formula. A team of threads shares a row, and reduces with shuffles.

A row that fits the team's registers is read once. A longer one is read again in each pass. If such
rows are too few to fill the card, several blocks share each, and every pass is a kernel.
"""

import math
from collections.abc import Callable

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
    power_of_two_from,
    row_start,
    store_pack,
    unrolled,
    wanted_threads,
    within_warp,
)
from ggbench.backends.devices import Device
from ggbench.ops.formula import Term, operands_of
from ggbench.ops.rowwise import RowOp
from ggbench.ops.tensors import Tensor

_USUAL_PER_THREAD, _MOST_HELD_PER_THREAD = 16, 32  # elements
_LARGEST_TEAM = 1024
_TURNS_PER_SUBTOTAL = 32  # so that a long sum does not lose its small terms


def row_kernels(name: str, node: Tensor, card: Device) -> list[KernelSource]:
    last = _TeamPasses(name, node, card)
    earlier = range(len(last.formula.reductions) if last.parts > 1 else 0)
    kernels = [_TeamPasses(f"{name}_pass{n}", node, card).up_to(n) for n in earlier]
    return [*kernels, last.generate()]


class _TeamPasses:
    def __init__(self, name: str, node: Tensor, card: Device) -> None:
        assert isinstance(node.op, RowOp)
        self.name, self.node, self.functions = name, node, list[str]()
        self.formula, self.domain = node.op.formula(node), node.op.domain(node)
        self.length, self.rows = self.domain[0], math.prod(self.domain[1:])
        self.lanes = pack_lanes([node, *node.sources], self.length)
        wanted = math.ceil(self.length / _USUAL_PER_THREAD)
        self.holds = self.length <= _LARGEST_TEAM * _MOST_HELD_PER_THREAD
        sharers = min(wanted, wanted_threads(card) // self.rows)
        is_shared = not self.holds and sharers > _LARGEST_TEAM
        holders = math.ceil(self.length / _MOST_HELD_PER_THREAD)
        team = min(_LARGEST_TEAM, power_of_two_from(max(holders, min(wanted, BLOCK_THREADS))))
        self.team = BLOCK_THREADS if is_shared else team
        self.threads = max(self.team, BLOCK_THREADS)
        turns = math.ceil(self.length / (self.team * self.lanes))
        self.turns = math.ceil(turns / (sharers // self.team)) if is_shared else turns
        self.parts = math.ceil(turns / self.turns)
        self.value = self._of_operands("before", self.formula.before)
        self.reads = operands_of(self.formula.before)  # for `value`

    def generate(self) -> KernelSource:
        """Generate the kernel that writes the result."""
        node, count = self.node, len(self.formula.reductions)
        body = [*self._factors(count), f"if (place >= {self.rows}) return;"]
        if (after := self.formula.after) is None:
            body.append(f"if (!member) out[row] = narrow_{node.dtype}(factor{count - 1});")
            return self._kernel(body, parts=1)
        value = self._of_operands("after", after, self.value)
        store = store_pack(node, f"out + row * {self.length} + column", self.lanes, value)
        body += self._each_pack(self.reads | operands_of(after), store)
        return self._kernel(body, self.parts)

    def up_to(self, number: int) -> KernelSource:
        """Generate a kernel that leaves each part's total of one reduction in the scratch."""
        body = [
            *self._factors(number),
            *self._total(number, self._add_elements),
            f"if (!member) {self._partials(number)}[blockIdx.y] = total{number};",
        ]
        return self._kernel(body, self.parts)

    def _kernel(self, body: list[str], parts: int) -> KernelSource:
        node, rows, teams = self.node, self.rows, self.threads // self.team
        start = [
            f"const index place = (index)blockIdx.x * {teams} + threadIdx.x / {self.team};",
            "// A team without a row repeats the last, since shuffles and barriers need everyone.",
            f"const index row = place < {rows} ? place : {rows - 1};",
            f"const int member = threadIdx.x % {self.team};",
            *(f"in{k} += {row_start(s, self.domain)};" for k, s in enumerate(node.sources)),
            *([f"float held[{self.turns}][{self.lanes}];"] if self.holds else []),
        ]
        totals = len(self.formula.reductions) * rows * self.parts if self.parts > 1 else 0
        grid, functions = (math.ceil(rows / teams), parts), "\n".join(self.functions)
        return kernel(self.name, node, grid, start + body, functions, self.threads, 4 * totals)

    def _factors(self, count: int) -> list[str]:
        """Finish the first `count` reductions, each of which gives the elements a new value."""
        lines = []
        for number, reduction in enumerate(self.formula.reductions[:count]):
            lines += self._total(number, self._add_parts if self.parts > 1 else self._add_elements)
            factor = f"factor{number}"
            lines.append(
                f"const float {factor} = {self._call(factor, reduction.factor, f'total{number}')};"
            )
            self.value = self._call(f"update{number}", reduction.update, self.value, factor)
            self.reads = set() if self.holds else self.reads
        return lines

    def _total(self, number: int, add_own: Callable[[int, str], list[str]]) -> list[str]:
        total, is_sum = f"total{number}", self.formula.reductions[number].kind == "sum"
        combined = f"{total} + other" if is_sum else f"fmaxf({total}, other)"
        return [
            f"float {total} = {float_literal(-0.0 if is_sum else -math.inf)};",
            *add_own(number, f"{total} = {combined};"),
            *self._within_team(total, combined),
        ]

    def _add_elements(self, number: int, add: str) -> list[str]:
        reduction, each = self.formula.reductions[number], []
        if self.holds:
            each.append(f"held[turn][lane] = {self.value};")
            self.value = "held[turn][lane]"
        term = self._call(f"term{number}", reduction.term, self.value)
        step = unrolled("lane", self.lanes, [*each, f"const float other = {term};", add])
        if reduction.kind != "sum" or self.holds:
            return self._each_pack(self.reads, step)
        total, earlier = f"total{number}", f"earlier{number}"
        step.append(f"if (turn % {_TURNS_PER_SUBTOTAL} == 0) {earlier} += {total}, {total} = 0;")
        passed = self._each_pack(self.reads, step)
        return [f"float {earlier} = 0;", *passed, f"{total} += {earlier};"]

    def _add_parts(self, number: int, add: str) -> list[str]:
        return [
            f"for (int part = member; part < {self.parts}; part += {self.team}) {{",
            *indented([f"const float other = {self._partials(number)}[part];", add]),
            "}",
        ]

    def _partials(self, number: int) -> str:
        return f"(scratch + ({number * self.rows} + row) * {self.parts})"

    def _within_team(self, total: str, combined: str) -> list[str]:
        lines, warps = within_warp(total, combined, self.team), self.team // WARP_THREADS
        if warps <= 1:
            return lines if self.team > 1 else []
        return [
            *lines,
            f"__shared__ float {total}s[{self.threads // WARP_THREADS}];",
            f"if (member % {WARP_THREADS} == 0) {total}s[threadIdx.x / {WARP_THREADS}] = {total};",
            "__syncthreads();",
            f"{total} = {total}s[threadIdx.x / {self.team} * {warps} + member % {warps}];",
            *within_warp(total, combined, warps),
        ]

    def _each_pack(self, reads: set[int], body: list[str]) -> list[str]:
        turn = f"(index)blockIdx.y * {self.turns} + turn" if self.parts > 1 else "(index)turn"
        lines = [f"const index column = (({turn}) * {self.team} + member) * {self.lanes};"]
        if self.length < self.parts * self.turns * self.team * self.lanes:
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
