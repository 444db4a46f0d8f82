"""A dry run: the cases, and for a chain its kernels and where each tensor lies."""

from dataclasses import dataclass, field

from ggbench.ops.fusion import Fused
from ggbench.ops.graph import op_of
from ggbench.ops.planner import Plan
from ggbench.ops.tensors import Tensor, format_shape
from ggbench.reports import names
from ggbench.reports.layout import Block, Column, Heading, Statements, Table
from ggbench.reports.report import RunReport
from ggbench.reports.tables import case_tables, notes
from ggbench.units import format_mib, plural


@dataclass(frozen=True)
class PlanReport(RunReport):
    plans: list[Plan] = field(default_factory=list)

    def blocks(self, for_sharing: bool) -> list[Block]:
        blocks = [*case_tables(self.rows), Statements(notes(self.rows, self.rows))]
        for name, plan in zip(names.case_names(self.rows), self.plans, strict=True):
            if len(plan.graph.nodes) > 1 or isinstance(plan.graph.nodes[0].op, Fused):
                kernels = plural(len(plan.graph.nodes), "kernel")
                blocks += [Heading(f"Plan of {name}: {kernels}"), _plan_table(plan)]
        return [*blocks, Statements(["A dry run: nothing was measured."])]


def _plan_table(plan: Plan) -> Table:
    labels: dict[Tensor, str] = {}
    rows = []

    def add_row(kernel: str, tensor: Tensor, value: str, stored: Tensor | None) -> None:
        place = [format_mib(plan.offset(stored)), format_mib(stored.size_bytes)] if stored else []
        shape = format_shape(tensor.shape)
        rows.append([kernel, value, tensor.dtype.value, shape, *(place or ["registers", ""])])

    for tensor in plan.graph.inputs:
        labels[tensor] = tensor.name or f"{tensor.constant:g}"
        add_row("input", tensor, labels[tensor], tensor)
    steps = 0
    for number, node in enumerate(plan.graph.nodes, 1):
        members = node.op.members if isinstance(node.op, Fused) else (node,)
        outside = dict.fromkeys(s for member in members for s in member.sources if s not in members)
        labels |= {
            old: labels[new] for old, new in zip(outside, dict.fromkeys(node.sources), strict=True)
        }
        for member in members:
            labels[member] = labels[node] = f"t{(steps := steps + 1)}"
            call = f"{op_of(member).name}({', '.join(labels[s] for s in member.sources)})"
            add_row(
                str(number),
                member,
                f"{labels[member]} = {call}",
                node if member is members[-1] else None,
            )
    columns = [Column(name) for name in ("kernel", "value", "dtype", "shape")]
    return Table([*columns, Column("offset", "MiB", True), Column("size", "MiB", True)], rows)
